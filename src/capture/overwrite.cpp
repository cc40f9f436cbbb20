// A large slice is chosen element by element, which fuses. Anything else is a scatter, and a run of
// those works in place.
#include "capture/overwrite.h"

#include <algorithm>

namespace kiln::capture {
namespace {

constexpr int64_t kSmallestChosenShare = 8;

// For each element of a base, its index in a part, and what is not negative where it has one.
struct Inverse {
  Exprs map;
  Exprs inside;
};

std::optional<Inverse> invert(const Exprs& map, const Shape& base, const Shape& part,
                              sym::Context& context) {
  const Exprs outer = ir::dim_variables(context, base);
  const Exprs inner = ir::dim_variables(context, part);
  Inverse inverse{Exprs(part.size(), context.constant(0))};
  const Exprs origin = inverse.map;
  std::vector<bool> is_placed(part.size());
  for (size_t dim = 0; dim < map.size(); ++dim) {
    const Expr start = substitute(map[dim], sym::Role::kDim, origin);
    const Expr distance = outer[dim] - start;
    inverse.inside.push_back(distance);
    if (map[dim] == start) {
      inverse.inside.push_back(-distance);
      continue;
    }
    const size_t k =
        std::ranges::find_if(inner, [&](Expr i) { return !i.constant() && map[dim].uses(i); }) -
        inner.begin();
    const int64_t step = (substitute(map[dim], inner[k], context.constant(1)) - start)->hint;
    if (is_placed[k] || step <= 0 || map[dim] != inner[k] * step + start) return std::nullopt;
    is_placed[k] = true;
    inverse.map[k] = distance / step;
    inverse.inside.push_back((part[k] - 1) * step - distance);
    inverse.inside.push_back(-(distance % step));
  }
  return inverse;
}

}  // namespace

ir::Term overwritten(ir::Term base, ir::Term part, const Exprs& map) {
  if (element_count(part)->hint * kSmallestChosenShare >= element_count(base)->hint) {
    if (const auto inverse = invert(map, base->shape, part->shape, context_of(base))) {
      const ir::Term spread = view(part, base->shape, inverse->map, inverse->inside);
      if (base->prim == ir::Prim::kConstant && base->scalar.bits == 0) return spread;
      const ir::Term everywhere =
          ir::constant(*base->graph, DType::kBool, base->device, {1}, part->shape);
      return where(view(everywhere, base->shape, inverse->map, inverse->inside), spread, base);
    }
  }
  return scatter(base, part, map, {});
}

}  // namespace kiln::capture
