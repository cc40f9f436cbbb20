// Sorting and topk, which are heavy ops.
#include "aten/lowering.h"

namespace kiln::aten {
namespace {

// The argument after the dimension says whether the largest come first.
ir::Node describe(const Args& a, size_t dim_at, bool is_stable) {
  const int dim = a.dim(dim_at, a.tensor(0)->rank());
  return a.heavy(
      Heavy::kSort, {{Role::kInput, 0}},
      {a.number(dim), a.number(a.flag(dim_at + 1) ? 1 : 0), a.number(is_stable ? 1 : 0)});
}

}  // namespace

void add_sorting(Registry& ops) {
  ops.add_heavy("sort", [](const Args& a) { return describe(a, 1, false); });
  ops.add_heavy("sort.stable", [](const Args& a) { return describe(a, 2, a.flag(1)); });
  ops.add_heavy("topk", [](const Args& a) { return describe(a, 2, false); });
  ops.add_library("sort sort.stable topk");
}

}  // namespace kiln::aten
