#include "runtime/scratch_pool.h"

#include <sys/mman.h>

#include "base/error.h"

namespace kiln {

void ask_for_huge_pages(void* memory, size_t bytes) {
  constexpr size_t kHugePage = 2 << 20;
  const size_t before = -reinterpret_cast<uintptr_t>(memory) % kHugePage;
  if (bytes >= before + kHugePage)
    madvise(static_cast<char*>(memory) + before, (bytes - before) / kHugePage * kHugePage,
            MADV_HUGEPAGE);
}

void ScratchPool::Unmap::operator()(char* memory) const { munmap(memory, bytes); }

ScratchPool::Block ScratchPool::take(size_t bytes) {
  {
    const std::scoped_lock lock(mutex_);
    if (!idle_.empty()) {
      Block block = std::move(idle_.back());
      idle_.pop_back();
      if (block.get_deleter().bytes >= bytes) return block;
    }
  }
  return map(bytes);
}

ScratchPool::Block ScratchPool::map(size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    fail(Fault::kEnvironment, "out of memory: cannot allocate ", bytes, " bytes");
  }
  madvise(memory, bytes, MADV_HUGEPAGE);
  return {static_cast<char*>(memory), Unmap{bytes}};
}

void ScratchPool::give_back(Block block) {
  const std::scoped_lock lock(mutex_);
  idle_.push_back(std::move(block));
}

}  // namespace kiln
