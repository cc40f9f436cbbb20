#include "select/sorting.h"

#include "runtime/ranking.h"
#include "targets/cuda/select/select.h"

namespace kiln::cuda {

// A block takes a row. For long ones PyTorch is faster, and only a package does without it.
Results choose_sort(const HeavyOp& op) {
  constexpr int64_t kLongestQuickRow = 1024;
  constexpr int64_t kInEagersNetwork = 32;
  constexpr int64_t kLongestRow = 1 << 18;
  const Expr length = aten::at_least_1d(op.tensor(Role::kInput))->shape[op.integer(0)];
  if (op.purpose().is_for_package ? length->hint > kLongestRow : length->hi > kLongestQuickRow)
    throw Unsupported{"its rows are too long for one block of threads"};
  const bool orders = op.integer(2) != static_cast<int>(Ranking::kFirstInAnyOrder);
  const bool is_short = op.integer(3) == 0 &&
                        (op.shape().empty() || op.shape()[op.integer(0)]->hi <= kInEagersNetwork);
  if (!op.purpose().is_for_package && is_float(op.dtype()) && orders && !is_short)
    throw Unsupported{"PyTorch sorts so many floats by their bits, and so puts some NaNs first"};
  return sort_by_rows(op, [&](Argument keys, const select::TensorType& type) {
    const bool is_top = !orders || op.integer(2) == static_cast<int>(Ranking::kFirst);
    return op.call_kernel(
        {std::move(keys), op.flag_argument(op.integer(1) != 0), op.flag_argument(orders),
         op.flag_argument(op.integer(3) != 0), op.flag_argument(is_top)},
        {type})[0];
  });
}

}  // namespace kiln::cuda
