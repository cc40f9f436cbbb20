// Sorting and topk, which are heavy ops, and searches in what is sorted.
#include "aten/compose.h"

namespace kiln::aten {
namespace {

// The argument after the dimension says whether the largest come first.
ir::Node describe(const Args& a, size_t dim_at, std::optional<Ranking> ranking,
                  bool is_stable = false) {
  const int dim = a.dim(dim_at, a.tensor(0)->rank());
  return a.heavy(Heavy::kSort, {{Role::kInput, 0}},
                 {a.number(dim), a.number(a.flag(dim_at + 1) ? 1 : 0),
                  a.number(ranking ? static_cast<int>(*ranking) : ir::kUnknownRanking),
                  a.number(is_stable ? 1 : 0)});
}

// Takes the very steps of eager's bisection, and so agrees with it on any sequence, NaNs included.
Term search(const Args& a, size_t in, size_t sought, bool goes_right) {
  // Each step is a gather, so a longer search is left to PyTorch's loop.
  constexpr int kMostSteps = 16;
  const DType dtype = a.common_type({in, sought});
  const Term sequence = widen(a.value(in, dtype));
  const Term values = broadcast(widen(a.value(sought, dtype)), a.shape());
  const Expr length = sequence->shape.back();
  const auto steps = static_cast<int>(std::bit_width(static_cast<uint64_t>(length->hi)));
  if (length->lo == 0 || steps > kMostSteps) throw Unsupported{"it may be empty, or very long"};
  Term begin = a.constant(DType::kI64, 0, a.shape());
  Term end = a.index_value(DType::kI64, length, a.shape());
  for (int step = 0; step < steps; ++step) {
    const Term middle = ir::apply(Op::kShiftRight, {begin + end, 1});
    const std::vector<ir::Indirect> indirect{{minimum(middle, length - 1), length}};
    Exprs map = a.indices(a.shape());
    map.resize(sequence->rank());
    map.back() = indirect_variable(indirect, 0);
    const Term found = gather(sequence, a.shape(), std::move(map), indirect);
    const Term is_after = lt(begin, end) & ~(goes_right ? gt(found, values) : ge(found, values));
    begin = where(is_after, middle + 1, begin);
    end = where(is_after, end, middle);
  }
  return begin;
}

Term search_sorted(const Args& a) {
  if (a.has(5)) throw Unsupported{"it is given an order"};
  return search(a, 0, 1, a.flag(3) || a.text(4) == "right");
}

}  // namespace

void add_sorting(Registry& ops) {
  ops.add_heavy("sort", [](const Args& a) { return describe(a, 1, a.settings().unstable_sort); });
  ops.add_heavy("sort.stable", [](const Args& a) {
    return describe(a, 2, a.flag(1) ? Ranking::kStable : a.settings().unstable_sort, a.flag(1));
  });
  ops.add_heavy("topk", [](const Args& a) {
    return describe(a, 2, a.flag(4) ? Ranking::kFirst : Ranking::kFirstInAnyOrder);
  });
  ops.add("searchsorted.Tensor searchsorted.Scalar", search_sorted);
  ops.add("bucketize.Tensor bucketize.Scalar",
          [](const Args& a) { return search(a, 1, 0, a.flag(3)); });
  ops.add_library("sort sort.stable topk");
}

}  // namespace kiln::aten
