#include "kernel/padding.h"

#include <algorithm>

namespace kiln::kernel {
namespace {

bool applies(const Instruction& instruction, ir::Op op) {
  return instruction.code == Code::kApply && instruction.op == op;
}

bool implies(const Kernel& kernel, int mask, int condition) {
  if (mask == kNone || mask == condition) return mask == condition;
  const Instruction& own = kernel.body[mask];
  return applies(own, ir::Op::kAnd) && (implies(kernel, own.arguments[0], condition) ||
                                        implies(kernel, own.arguments[1], condition));
}

bool pads_with_zero(const Kernel& kernel, const Instruction& own) {
  if (!applies(own, ir::Op::kWhere)) return false;
  const Instruction& fill = kernel.body[own.arguments[2]];
  return fill.code == Code::kConstant && fill.scalar.bits == 0;
}

bool is_zero_unless(const Kernel& kernel, int value, int condition) {
  const Instruction& own = kernel.body[value];
  if (applies(own, ir::Op::kCast)) return is_zero_unless(kernel, own.arguments[0], condition);
  if (pads_with_zero(kernel, own)) return is_zero_unless(kernel, own.arguments[1], condition);
  return own.code == Code::kLoad && implies(kernel, own.mask, condition);
}

}  // namespace

Kernel pad_by_masks(Kernel kernel) {
  const auto is_needless = [&](const Instruction& own) {
    return pads_with_zero(kernel, own) &&
           is_zero_unless(kernel, own.arguments[1], own.arguments[0]);
  };
  if (std::ranges::none_of(kernel.body, is_needless)) return kernel;
  return rewrite(kernel, [&](Builder&, Transplant& into, const Instruction& own) {
    return is_needless(own) ? into.copy(own.arguments[1]) : kNone;
  });
}

}  // namespace kiln::kernel
