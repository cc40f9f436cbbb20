// Scratch memory for the CPU. It is kept between calls, since fresh pages cost more to fault in
// than most kernels take to fill them. Programs share it, and each running call has its own block.
#pragma once

#include <memory>
#include <vector>

#include "base/fork.h"

namespace kiln {

// For the whole ones within this memory, which then takes one fault where it would take 512.
void ask_for_huge_pages(void* memory, size_t bytes);

class ScratchPool {
 public:
  struct Unmap {
    size_t bytes;
    void operator()(char* memory) const;
  };
  using Block = std::unique_ptr<char, Unmap>;

  // New memory, in huge pages where the system has them.
  static Block map(size_t bytes);
  Block take(size_t bytes);
  void give_back(Block block);

 private:
  ForkSafeMutex mutex_;
  std::vector<Block> idle_;
};

}  // namespace kiln
