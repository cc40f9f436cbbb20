#include "targets/cuda/target.h"

#include "loop/preludes.h"
#include "runtime/cuda_driver.h"
#include "select/sorting.h"
#include "targets/cuda/generate.h"
#include "targets/cuda/nvrtc.h"
#include "targets/cuda/select/select.h"
#include "targets/cuda/tuning.h"

namespace kiln::preludes {
extern const std::string_view device;
extern const std::string_view tiles;
extern const std::string_view heads;
extern const std::string_view ranks;
}  // namespace kiln::preludes

namespace kiln::cuda {
namespace {

constexpr int kFirstWithTensorCores = 80;
constexpr int64_t kLongestSortedRow = 1 << 18;

// PyTorch sorts faster, and breaks ties in a way of its own. So Kiln's kernel serves only where it
// spares a package the need for libtorch.
select::Results sort(const select::HeavyOp& op) {
  if (!op.purpose().is_for_package)
    throw Unsupported{"PyTorch sorts faster, and breaks ties in a way of its own"};
  if (aten::at_least_1d(op.tensor(ir::Role::kInput))->shape[op.integer(0)]->hint >
      kLongestSortedRow)
    throw Unsupported{"its rows are too long for one block of threads"};
  return sort_by_rows(op, [&](Argument keys, const select::TensorType& type) {
    return op.call_kernel({std::move(keys), op.flag_argument(op.integer(1) != 0)}, {type})[0];
  });
}

class CudaTarget : public Target {
 public:
  bool serves(Device device) const override { return device.is_cuda(); }

  DeviceRules rules(Device device) const override {
    DeviceRules own{.checks_integer_division = false,
                    .scatters_atomically = true,
                    .prefers_32_bit_indices = true};
    // The emulator's results are held to eager's on the host.
    if (device.is_host()) return own;
    own.keeps_numbers_unrounded = own.divides_by_reciprocal = own.fuses_scaled_sums = true;
    own.widens_to_float64 = own.samples_nan_at_infinity = false;
    return own;
  }

  TargetTraits traits(Device device, const MachineOptions& machine) const override {
    const CudaDevice& gpu = CudaDevice::get(device);
    TargetTraits own = traits_of(device, gpu.multiprocessors(), gpu.compute_capability());
    if (machine.gpu_architecture != 0) own.architecture = machine.gpu_architecture;
    // A package's weights are folded on this GPU, so both must have tensor cores.
    own.has_matrix_units &= own.architecture >= kFirstWithTensorCores;
    return own;
  }

  Results choose(const HeavyOp& op) const override {
    switch (op.kind()) {
      case ir::Heavy::kMatrixProduct:
        return choose_matrix_product(op);
      case ir::Heavy::kConvolution:
        return choose_convolution(op);
      case ir::Heavy::kConvolutionBackward:
        return choose_convolution_backward(op);
      case ir::Heavy::kAttention:
        return choose_attention(op);
      case ir::Heavy::kAttentionBackward:
        return choose_attention_backward(op);
      case ir::Heavy::kSort:
        return sort(op);
      default:
        throw Unsupported{"a GPU has no kernel for it"};
    }
  }

  void refine_choices(ir::Graph& graph) const override { speed_up_spelled_attention(graph); }

  Generated generate(const loop::Schedule& schedule, size_t first,
                     const TargetTraits& traits) const override {
    return cuda::generate(schedule, first, traits);
  }

  std::optional<loop::Source> copier() const override {
    return loop::Source{
        .kind = "copy",
        .definition = "(u8* to, const u8* from, i64 bytes) { copy_bytes(to, from, bytes); }\n",
        .width = 256};
  }

  std::string family(const loop::Source& /*source*/, int architecture) const override {
    return cat("sm", architecture);
  }

  std::string prelude(int /*width*/, bool has_products) const override {
    return cat(preludes::device, preludes::scalar,
               has_products ? cat(preludes::tiles, preludes::heads, preludes::ranks) : "");
  }

  std::string function(const std::string& name, const loop::Source& source) const override {
    return cat("\nextern \"C\" __global__ void __launch_bounds__(", source.width,
               source.limits_registers ? cat(", ", kThreadsAt128Registers / source.width) : "",
               ") ", name, source.definition);
  }

  std::string_view source_extension() const override { return ".cu"; }
  std::string identify_toolchain() const override { return identify_nvrtc(); }
  std::string build(const Unit& unit) const override {
    return compile_cuda(unit.source, unit.architecture);
  }

 protected:
  TargetTraits traits_of(Device device, int multiprocessors, int architecture) const {
    return {.rules = rules(device),
            .processors = multiprocessors,
            .architecture = architecture,
            .has_matrix_units = architecture >= kFirstWithTensorCores,
            .launch_cost = 5e5 * multiprocessors,
            .computes_factors = true,
            .picks_while_reducing = true,
            .pads_by_masks = true,
            .parts_per_row = parts_per_row,
            .column_sum_parts = column_sum_parts,
            .prefers_one_sweep = prefers_one_sweep,
            .is_light = is_light,
            .assumes_aligned_buffers = true,
            .captures_segments = true};
  }
};

class EmulatedTarget final : public CudaTarget {
 public:
  EmulatedTarget(std::function<std::string(const Unit&)> emulator, int multiprocessors)
      : emulator_(std::move(emulator)), multiprocessors_(multiprocessors) {}

  bool serves(Device /*device*/) const override { return true; }

  TargetTraits traits(Device device, const MachineOptions& /*machine*/) const override {
    constexpr int kHopper = 90;
    return traits_of(device, multiprocessors_, kHopper);
  }

  std::string identify_toolchain() const override { return "emulator"; }
  std::string build(const Unit& unit) const override { return emulator_(unit); }

 private:
  std::function<std::string(const Unit&)> emulator_;
  int multiprocessors_;
};

}  // namespace

std::shared_ptr<const Target> make_target() { return std::make_shared<CudaTarget>(); }

std::shared_ptr<const Target> make_emulated_target(std::function<std::string(const Unit&)> emulator,
                                                   int multiprocessors) {
  return std::make_shared<EmulatedTarget>(std::move(emulator), multiprocessors);
}

}  // namespace kiln::cuda
