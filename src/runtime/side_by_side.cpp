#include "runtime/side_by_side.h"

#include <algorithm>

namespace kiln {
namespace {

// Each holds its own workspace.
constexpr int kMostAtOnce = 3;
constexpr double kMostMultiplyAdds = 1.5e9;

bool is_small_product(const Program& program, const Step& step) {
  const auto* call = std::get_if<Call>(&step.action);
  if (call == nullptr || call->name != builtin::kProduct) return false;
  const Argument& left = call->arguments.at(0);
  const Shape& sizes =
      left.layout ? left.layout->sizes : program.buffers[step.operands[left.number]].sizes;
  double multiply_adds = sizes.empty() ? 0 : static_cast<double>(sizes.back()->hint);
  for (const Expr size : program.buffers[step.results.at(0)].sizes)
    multiply_adds *= static_cast<double>(size->hint);
  return multiply_adds <= kMostMultiplyAdds;
}

// A product writes only its result and its workspace, both of which are new.
bool reads_result(const Step& later, const Step& earlier) {
  return std::ranges::count(later.operands, earlier.results[0]) != 0;
}

}  // namespace

int end_of_side_by_side(const Program& program, int first, int limit) {
  int end = first;
  for (; end < std::min(limit, first + kMostAtOnce); ++end) {
    const Step& step = program.steps[end];
    if (!is_small_product(program, step) ||
        std::ranges::any_of(std::span(program.steps).subspan(first, end - first),
                            [&](const Step& earlier) { return reads_result(step, earlier); }))
      break;
  }
  return std::max(end, first + 1);
}

}  // namespace kiln
