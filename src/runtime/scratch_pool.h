// Scratch memory for the CPU. It is kept between calls, since fresh pages cost more to fault in
// than most kernels take to fill them. Programs share it, and each running call has its own block.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

namespace kiln {

class ScratchPool {
 public:
  struct Unmap {
    size_t bytes;
    void operator()(char* memory) const;
  };
  using Block = std::unique_ptr<char, Unmap>;

  Block take(size_t bytes);
  void give_back(Block block);

 private:
  std::mutex mutex_;
  std::vector<Block> idle_;
};

}  // namespace kiln
