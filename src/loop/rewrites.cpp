#include "loop/rewrites.h"

#include <algorithm>

#include "loop/axes.h"

namespace kiln::loop {
namespace {

bool implies(const Kernel& kernel, int mask, int condition) {
  if (mask == kNone || mask == condition) return mask == condition;
  const Instruction& own = kernel.body[mask];
  return own.applies(ir::Op::kAnd) && (implies(kernel, own.arguments[0], condition) ||
                                       implies(kernel, own.arguments[1], condition));
}

bool pads_with_zero(const Kernel& kernel, const Instruction& own) {
  if (!own.applies(ir::Op::kWhere)) return false;
  const Instruction& fill = kernel.body[own.arguments[2]];
  return fill.code == Code::kConstant && fill.scalar.bits == 0;
}

bool is_zero_unless(const Kernel& kernel, int value, int condition) {
  const Instruction& own = kernel.body[value];
  if (own.applies(ir::Op::kCast)) return is_zero_unless(kernel, own.arguments[0], condition);
  if (pads_with_zero(kernel, own)) return is_zero_unless(kernel, own.arguments[1], condition);
  return own.code == Code::kLoad && implies(kernel, own.mask, condition);
}

// The x of sum(exp(x - max(x))), or kNone.
int exponent_of(const Kernel& kernel, const Instruction& sum) {
  const auto reduces = [](const Instruction& own, ir::Reducer reducer) {
    return own.code == Code::kReduce && own.reducer == reducer;
  };
  if (!reduces(sum, ir::Reducer::kSum)) return kNone;
  const Instruction& power = kernel.body[sum.arguments[0]];
  if (!power.applies(ir::Op::kExp)) return kNone;
  const Instruction& shifted = kernel.body[power.arguments[0]];
  if (!shifted.applies(ir::Op::kSub)) return kNone;
  const Instruction& largest = kernel.body[shifted.arguments[1]];
  const int x = shifted.arguments[0];
  return reduces(largest, ir::Reducer::kMax) && largest.arguments[0] == x ? x : kNone;
}

}  // namespace

Kernel unmask_ends(Kernel kernel) {
  constexpr int64_t kMostPadding = 7;
  constexpr int64_t kShortestAxis = 128;
  for (Instruction& load : kernel.body) {
    if (load.code != Code::kLoad || load.mask == kNone) continue;
    const Instruction& mask = kernel.body[load.mask];
    if (mask.code == Code::kCondition && mask.expr->lo >= -kMostPadding &&
        mask.expr->hi >= kShortestAxis && sym::is_nonnegative(load.expr) &&
        sym::is_nonnegative(span_of(*load.buffer) - 1 - load.expr))
      load.mask = kNone;
  }
  return kernel;
}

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

Kernel set_unread_aside(Kernel kernel, const std::function<bool(const ir::Node*)>& is_read) {
  constexpr int64_t kFewestBytes = 4 << 20;
  const auto is_large = [](const Instruction& own) {
    return own.code == Code::kStore && !own.buffer->is_external() &&
           element_count(own.buffer)->hint * bytes_of(own.dtype) >= kFewestBytes;
  };
  const auto is_wanted = [&](const Instruction& own) {
    return is_large(own) && is_read(own.buffer);
  };
  if (std::ranges::none_of(kernel.body, is_wanted)) return kernel;
  for (Instruction& own : kernel.body) own.is_set_aside = is_large(own) && !is_read(own.buffer);
  return kernel;
}

Kernel sum_exponentials_at_once(const Kernel& kernel) {
  if (!rows_run_along_memory(kernel)) return kernel;
  return rewrite(kernel, [&](Builder& out, Transplant& into, const Instruction& own) {
    const int x = exponent_of(kernel, own);
    return x == kNone ? kNone : out.reduce(ir::Reducer::kExponentials, into.copy(x));
  });
}

}  // namespace kiln::loop
