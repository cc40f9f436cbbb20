// What the compiler needs to know about the processor that a device's kernels run on.
#pragma once

#include <map>

#include "base/dtype.h"

namespace kiln {

// The most taps in a window's row that a kernel unrolls. With more, it runs out of registers.
inline constexpr int64_t kWidestWindow = 9;

struct Target {
  bool is_gpu = false;
  int processors = 1;     // threads on a CPU, multiprocessors on a GPU
  int vector_bytes = 16;  // the widest register of a CPU, or access of a GPU
  int vector_registers = 16;
  // A GPU's compute capability, such as 90. For a CPU, a level, or 0 for this very machine.
  int architecture = 0;

  // How many simple instructions on elements take as long as starting one more kernel.
  double launch_cost() const { return is_gpu ? 5e5 * processors : 2e4; }
  // Whether a kernel may start before the one ahead of it has ended.
  bool can_start_early() const { return is_gpu && architecture >= 90; }
  // The floats across a CPU's tile of sums: see cpu/prelude/product.c.
  int64_t panel_width() const { return int64_t{vector_bytes} / 4 * vector_registers / 8; }
};

using Targets = std::map<Device, Target>;

}  // namespace kiln
