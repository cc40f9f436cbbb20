#include "runtime/scratch_pool.h"

#include <sys/mman.h>

#include "base/error.h"

namespace kiln {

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
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    fail(Fault::kEnvironment, "out of memory: cannot allocate ", bytes, " bytes of scratch");
  }
  madvise(memory, bytes, MADV_HUGEPAGE);
  return {static_cast<char*>(memory), Unmap{bytes}};
}

void ScratchPool::give_back(Block block) {
  const std::scoped_lock lock(mutex_);
  idle_.push_back(std::move(block));
}

}  // namespace kiln
