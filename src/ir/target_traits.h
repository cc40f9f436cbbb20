// All that the shared stages know about a target. Each folder of src/targets fills these in.
#pragma once

#include <map>
#include <span>

#include "base/dtype.h"

namespace kiln {

namespace loop {
struct Kernel;
}

// What lowerings must know of a device. These hold for every model, so no driver is asked.
struct DeviceRules {
  // Results must match eager's, whose kernels differ by device. The defaults are the host's.

  // A number, or a 0-d tensor on the host, reaches any 16-bit arithmetic as a float32. Otherwise
  // only the second operand of a product or a quotient does.
  bool keeps_numbers_unrounded = false;
  bool divides_by_reciprocal = false;   // where the divisor is a number
  bool fuses_scaled_sums = false;       // addcmul and addcdiv end in a fused multiply-add
  bool widens_to_float64 = true;        // in variances, running sums and arange
  bool samples_nan_at_infinity = true;  // in grid_sample's two-dimensional kernel
  bool checks_integer_division = true;

  // These describe Kiln's own kernels.

  // Updates that may collide are made at once and in any order, rather than one after another.
  bool scatters_atomically = false;
  // Sizes that vary are then bounded so that 32 bits can index every tensor.
  bool prefers_32_bit_indices = false;
  // A product with decoded weights has another kernel above each of these numbers of rows, so a
  // program serves only its example's side of them.
  std::span<const int64_t> decoded_row_limits;
};

struct TargetTraits {
  DeviceRules rules;

  // These describe the machine.

  int processors = 1;             // that work is shared among: threads, or multiprocessors
  int vector_bytes = 16;          // the widest register or access
  int architecture = 0;           // the target's own number for its instruction set
  bool has_matrix_units = false;  // tensor cores, or a CPU's dot products of bfloat16
  // Hopper's products for four warps at once may be used. No other GPU runs such code.
  bool has_warpgroups = false;
  bool has_matrix_tiles = false;           // a CPU's AMX
  bool may_have_fewer_processors = false;  // as where a package runs

  // These steer the passes.

  // How many simple instructions on elements take as long as starting one more kernel.
  double launch_cost = 0;
  // The same for moving a byte between two kernels.
  double byte_cost = 0;
  // A product reads an operand in panels of this many rows, unless it is zero.
  int64_t panel_width = 0;
  // A product that fetches each element of a factor once can compute the element as it does.
  bool computes_factors = false;
  // A product computes a decoded factor as it goes, however often it reads it: see ir/decoding.h.
  bool decodes_factors = false;
  // The kernel that sums a row can pick from it, as a loss does, while it is in the cache.
  bool picks_while_reducing = false;

  // These steer fusion. A null function turns its rewrite off.

  // In ordering the axes, a store made once a row counts for this share of another store.
  double row_store_weight = 1;
  // A masked load is cheap, and so stands for padding with zeros.
  bool pads_by_masks = false;
  // Into how many parts to cut each of these rows; less than 2 keeps them whole.
  int64_t (*parts_per_row)(int64_t processors, int64_t rows, int64_t length,
                           bool along_memory) = nullptr;
  // How many parts should share a kernel's rows if it also adds up `sums` columns for each element
  // of a row, or 0 if it should not: see loop/column_sums.h.
  int64_t (*column_sum_parts)(int64_t processors, int64_t rows, int64_t length,
                              int64_t sums) = nullptr;
  // The same for a product that adds up its result's columns.
  int64_t (*product_sum_parts)(const loop::Kernel& product, const TargetTraits& target,
                               int64_t sums) = nullptr;
  // Whether a softmax's or a variance's two sweeps are better made as one.
  bool (*prefers_one_sweep)(const loop::Kernel& kernel) = nullptr;
  // Whether a kernel takes little longer to run than to start, and so may share a launch.
  bool (*is_light)(const loop::Kernel& kernel) = nullptr;

  // These steer the plan.

  bool assumes_aligned_buffers = false;
  // A segment of steps may be captured and replayed, so scratch memory must not outlive one.
  bool captures_segments = false;
};

using TraitsByDevice = std::map<Device, TargetTraits>;

}  // namespace kiln
