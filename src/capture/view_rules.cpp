// The sizes, strides and offsets of views, as ATen works them out.
#include <algorithm>
#include <utility>

#include "capture/shape_rules.h"

namespace kiln::capture {
namespace {

Geometry with_dims(const Geometry& x, const std::vector<int>& dims) {
  Geometry result{{{}, {}, x.offset}};
  for (const int dim : dims) {
    result.sizes.push_back(x.sizes[dim]);
    result.strides.push_back(x.strides[dim]);
  }
  return result;
}

Geometry transposed(Geometry x, int first, int second) {
  if (x.rank() < 2) return x;
  std::swap(x.sizes[first], x.sizes[second]);
  std::swap(x.strides[first], x.strides[second]);
  return x;
}

Shape inferred_sizes(ShapeArgs& a, Shape sizes, Expr count) {
  const auto is_unknown = [&](Expr size) { return !a.decide(at_most(a.number(0), size)); };
  if (const auto unknown = std::ranges::find_if(sizes, is_unknown); unknown != sizes.end()) {
    a.pin(std::exchange(*unknown, a.number(1)));
    *unknown = sym::exact_div(count, a.product(sizes)).value_or(count / a.product(sizes));
  }
  a.same(a.product(sizes), count);
  for (Expr& size : sizes) {
    if (size->hint < 2) size = a.pin(size);
  }
  return sizes;
}

// Each run of dimensions without gaps is cut anew.
Geometry reshaped(ShapeArgs& a) {
  const Geometry& x = a.geometry(0);
  const Shape sizes = inferred_sizes(a, a.list(1), x.count());
  Geometry result{{sizes, contiguous_strides(sizes), x.offset}};
  if (x.is_empty() || x.count().is(1)) return result;
  int next = result.rank() - 1;
  Expr stride;
  Expr old_count = a.number(1);
  Expr new_count = a.number(1);
  for (int dim = x.rank() - 1; dim >= 0; --dim) {
    if (x.sizes[dim].is(1)) continue;
    if (old_count.is(1)) stride = x.strides[dim];
    a.same(x.strides[dim], stride * old_count);
    old_count = old_count * x.sizes[dim];
    for (; next >= 0 && (new_count * sizes[next])->hint <= old_count->hint; --next) {
      result.strides[next] = stride * new_count;
      new_count = new_count * sizes[next];
    }
    int outer = dim - 1;
    while (outer >= 0 && x.sizes[outer].is(1)) --outer;
    if (outer >= 0 && x.strides[outer] == stride * old_count) continue;
    if (new_count->hint != old_count->hint) continue;
    a.same(new_count, old_count);
    old_count = new_count = a.number(1);
  }
  return result;
}

Geometry expanded(ShapeArgs& a) {
  const Geometry& x = a.geometry(0);
  Geometry result{{a.list(1), {}, x.offset}};
  result.strides.resize(result.rank(), a.number(0));
  for (int dim = 0, own = result.rank() - x.rank(); dim < x.rank(); ++dim, ++own) {
    Expr& size = result.sizes[own];
    if (size->hint == -1) {
      a.pin(std::exchange(size, x.sizes[dim]));
    } else if (!x.sizes[dim].is(1)) {
      a.same(size, x.sizes[dim]);
      size = x.sizes[dim];
    }
    if (size->hint == x.sizes[dim]->hint) result.strides[own] = x.strides[dim];
  }
  return result;
}

Geometry part_of(Geometry x, int dim, Expr start, Expr length) {
  x.offset = x.offset + start * x.strides[dim];
  x.sizes[dim] = length;
  return x;
}

Geometry at_position(const Geometry& x, int dim, Expr position) {
  return {{replaced(x.sizes, dim), replaced(x.strides, dim), x.offset + position * x.strides[dim]}};
}

Views parts_of(ShapeArgs& a, const Exprs& lengths) {
  const Geometry& x = a.geometry(0);
  const int dim = a.dim(2, x.rank());
  Views parts;
  Expr start = a.number(0);
  for (const Expr length : lengths) {
    parts.push_back(part_of(x, dim, start, length));
    start = start + length;
  }
  a.same(start, x.sizes[dim]);
  return parts;
}

Views split(ShapeArgs& a) {
  if (a.at(1).kind == Argument::Kind::kList) return parts_of(a, a.list(1));
  const Expr each = a.size(1);
  Exprs lengths(a.result_count(), each);
  lengths.back() =
      a.sizes(0)[a.dim(2, a.rank(0))] - each * static_cast<int64_t>(lengths.size() - 1);
  // How many parts there are is no error of the call's, so data must not decide it.
  if (a.is_open(at_most(a.number(1), lengths.back()))) a.pin(lengths.back());
  if (!a.decide(at_most(lengths.back(), each))) throw NoRule();
  return parts_of(a, lengths);
}

Geometry squeezed(ShapeArgs& a) {
  const Geometry& x = a.geometry(0);
  const std::vector<int64_t> chosen = a.integers(1);
  std::vector<int> kept;
  for (int dim = 0; dim < x.rank(); ++dim) {
    const bool is_chosen = !a.has(1) || std::ranges::count(chosen, dim) != 0 ||
                           std::ranges::count(chosen, dim - x.rank()) != 0;
    if (!is_chosen || !a.decide(equal(x.sizes[dim], a.number(1)))) kept.push_back(dim);
  }
  return with_dims(x, kept);
}

Geometry unsqueezed(ShapeArgs& a) {
  Geometry x = a.geometry(0);
  const int dim = a.dim(1, x.rank() + 1);
  x.strides.insert(x.strides.begin() + dim,
                   dim < x.rank() ? x.sizes[dim] * x.strides[dim] : a.number(1));
  x.sizes.insert(x.sizes.begin() + dim, a.number(1));
  return x;
}

Geometry diagonal(ShapeArgs& a) {
  const Geometry& x = a.geometry(0);
  const int64_t shift = a.integer(1);
  const int rows = a.dim(2, x.rank());
  const int columns = a.dim(3, x.rank());
  std::vector<int> others;
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (dim != rows && dim != columns) others.push_back(dim);
  }
  const Expr height = x.sizes[rows] + std::min<int64_t>(shift, 0);
  const Expr width = x.sizes[columns] - std::max<int64_t>(shift, 0);
  Geometry result = with_dims(x, others);
  result.sizes.push_back(a.decide(at_most(height, width)) ? height : width);
  result.strides.push_back(x.strides[rows] + x.strides[columns]);
  result.offset = x.offset + x.strides[shift < 0 ? rows : columns] * std::abs(shift);
  return result;
}

Geometry unfolded(ShapeArgs& a) {
  Geometry x = a.geometry(0);
  const int dim = a.dim(1, x.rank());
  const int64_t width = a.integer(2);
  a.require(at_most(a.number(width), x.sizes[dim]));
  x.sizes.push_back(a.number(width));
  x.strides.push_back(x.strides[dim]);
  x.sizes[dim] = (x.sizes[dim] - width) / a.integer(3) + 1;
  x.strides[dim] = x.strides[dim] * a.integer(3);
  return x;
}

Geometry strided(ShapeArgs& a) {
  Geometry result{{a.list(1), a.list(2), a.has(3) ? a.size(3) : a.geometry(0).offset}};
  for (const Expr stride : result.strides) a.require(at_most(a.number(0), stride));
  return result;
}

Geometry as_real(ShapeArgs& a) {
  Geometry x = a.geometry(0);
  for (Expr& stride : x.strides) stride = stride * 2;
  x.offset = x.offset * 2;
  x.sizes.push_back(a.number(2));
  x.strides.push_back(a.number(1));
  return x;
}

Geometry as_complex(ShapeArgs& a) {
  Geometry x = a.geometry(0);
  const auto halve = [&](Expr& e) {
    a.same(e % 2, a.number(0));
    e = e / 2;
  };
  a.pin(x.sizes.back());
  x.sizes.pop_back();
  x.strides.pop_back();
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (!x.sizes[dim].is(1)) halve(x.strides[dim]);
  }
  halve(x.offset);
  return x;
}

Rules<ViewRule> make_rules() {
  Rules<ViewRule> rules;
  rules.add("alias detach lift_fresh _conj _neg_view", [](ShapeArgs& a) { return a.geometry(0); });
  rules.add("view _unsafe_view _reshape_alias", [](ShapeArgs& a) {
    // A view as another type of the same width.
    if (a.at(1).kind != Argument::Kind::kList) return a.geometry(0);
    a.let_vary(2);
    return reshaped(a);
  });
  rules.add("expand", expanded);
  rules.add("t", [](ShapeArgs& a) { return transposed(a.geometry(0), 0, 1); });
  rules.add("transpose", [](ShapeArgs& a) {
    return transposed(a.geometry(0), a.dim(1, a.rank(0)), a.dim(2, a.rank(0)));
  });
  rules.add("permute", [](ShapeArgs& a) {
    std::vector<int> dims;
    for (const int64_t dim : a.integers(1))
      dims.push_back(static_cast<int>(dim < 0 ? dim + a.rank(0) : dim));
    return with_dims(a.geometry(0), dims);
  });
  rules.add("slice", [](ShapeArgs& a) {
    const int dim = a.dim(1, a.rank(0));
    const auto [length, start] = slice_of(a, a.sizes(0)[dim], 2, 3, 4);
    Geometry part = part_of(a.geometry(0), dim, start, length);
    part.strides[dim] = part.strides[dim] * a.integer(4);
    return part;
  });
  rules.add("select", [](ShapeArgs& a) {
    const int dim = a.dim(1, a.rank(0));
    return at_position(a.geometry(0), dim, selected(a, a.sizes(0)[dim], 2));
  });
  rules.add("unbind", [](ShapeArgs& a) {
    const int dim = a.dim(1, a.rank(0));
    Views parts;
    for (int64_t k = 0; k < a.pin(a.sizes(0)[dim])->value; ++k)
      parts.push_back(at_position(a.geometry(0), dim, a.number(k)));
    return parts;
  });
  rules.add("split split_with_sizes unsafe_split unsafe_split_with_sizes", split);
  rules.add("squeeze", squeezed);
  rules.add("unsqueeze", unsqueezed);
  rules.add("diagonal", diagonal);
  rules.add("unfold", unfolded);
  rules.add("as_strided", strided);
  rules.add("view_as_real", as_real);
  rules.add("view_as_complex", as_complex);
  return rules;
}

}  // namespace

const Rules<ViewRule>& view_rules() {
  static const Rules<ViewRule> rules = make_rules();
  return rules;
}

}  // namespace kiln::capture
