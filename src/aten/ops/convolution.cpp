// Convolutions and their gradients, which are heavy ops.
#include "aten/lowering.h"

namespace kiln::aten {
namespace {

// `first` is the position of the stride. In both ops the weight is two arguments before it.
ir::Node describe(const Args& a, Heavy kind, const std::vector<ir::OperandRole>& roles,
                  size_t first) {
  const size_t rank = a.tensor(first - 2)->rank() - 2;
  Exprs parameters{a.size(first + 5), a.number(a.flag(first + 3) ? 1 : 0)};
  for (size_t i = first; i < first + 3; ++i) {
    const Exprs sizes = a.sizes(i, rank);
    if (sizes.size() != rank) throw Unsupported{"its lists do not fit its weight's rank"};
    parameters.insert(parameters.end(), sizes.begin(), sizes.end());
  }
  return a.heavy(kind, roles, std::move(parameters), a.settings().convolves_in_tf32);
}

}  // namespace

void add_convolution(Registry& ops) {
  ops.add_heavy("convolution", [](const Args& a) {
    return describe(a, Heavy::kConvolution,
                    {{Role::kInput, 0}, {Role::kWeight, 1}, {Role::kBias, 2}}, 3);
  });
  ops.add_heavy("convolution_backward", [](const Args& a) {
    return describe(a, Heavy::kConvolutionBackward,
                    {{Role::kGradient, 0}, {Role::kInput, 1}, {Role::kWeight, 2}}, 4);
  });
  ops.add_library("convolution convolution_backward");
}

}  // namespace kiln::aten
