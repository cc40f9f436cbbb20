#include "loop/finish.h"

#include "loop/rewrites.h"

namespace kiln::loop {

std::vector<Kernel> finish(Kernel kernel, bool may_split, const TargetTraits& target,
                           const NewBuffer& new_buffer) {
  if (target.pads_by_masks && !kernel.is_product()) kernel = unmask_ends(std::move(kernel));
  if (target.pads_by_masks) kernel = pad_by_masks(std::move(kernel));
  const int64_t parts = may_split && kernel.has(Code::kReduce)
                            ? parts_per_row(target, kernel.row_count()->hint,
                                            kernel.row_length()->hint, RowOrder(kernel))
                            : 1;
  const bool may_sweep_once = target.prefers_one_sweep != nullptr && kernel.row_length()->lo > 0;
  const auto choose_sweeps = [&](const Kernel& own) {
    return may_sweep_once && target.prefers_one_sweep(own) ? sum_exponentials_at_once(own)
                                                           : expand_deviations(own);
  };
  if (parts == 1) return {choose_sweeps(kernel)};
  auto [partial, combined] = split_rows(kernel, parts, new_buffer);
  return {choose_sweeps(partial), std::move(combined)};
}

Kernel finish_carrying(const Kernel& kernel,
                       const std::function<bool(const ir::Node*)>& is_needed) {
  return expand_deviations(rewrite(kernel, [&](Builder&, Transplant& into, const Instruction& own) {
    const bool is_idle = own.code == Code::kStore && !own.is_carried && !is_needed(own.buffer);
    return is_idle ? into.copy(own.arguments[0]) : kNone;
  }));
}

}  // namespace kiln::loop
