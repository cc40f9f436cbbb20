// Ops that return views, and the ops that put a view's values back into its base.
#include <algorithm>

#include "aten/compose.h"

namespace kiln::aten {
namespace {

// A position that may count from the end.
Expr from_front(Expr position, Expr size) {
  if (sym::is_nonnegative(position)) return position;
  if (sym::is_less(position, size * 0)) return position + size;
  return position - sym::max(sym::min(position, size * 0), size * 0 - 1) * size;
}

Expr slice_start(const Args& a, size_t i, Expr size) {
  if (!a.has(i)) return a.number(0);
  // Far beyond any size, a bound would overflow in index arithmetic.
  if (a.size(i)->hi < INT64_MIN / 4) return a.number(0);
  if (a.size(i)->lo > INT64_MAX / 4) return size;
  return sym::min(sym::max(from_front(a.size(i), size), a.number(0)), size);
}

// A selected position must be in range. Eager has checked that unless it comes from data.
Expr selected(const Args& a, size_t i, Expr size) {
  const Expr position = from_front(a.size(i), size);
  const bool is_checked =
      a.size(i).constant() || (sym::is_nonnegative(position) && sym::is_less(position, size));
  if (!is_checked || (!size.constant() && size->lo == 0))
    throw Unsupported{"the position may be out of range"};
  return position;
}

Term transpose(Term x, int first, int second) {
  if (x->rank() < 2) return x;
  std::vector<int> order = dim_range(0, x->rank());
  std::swap(order[first], order[second]);
  return permute(x, order);
}

Results split(const Args& a, size_t dim_position) {
  const Term x = a.tensor(0);
  const int dim = a.dim(dim_position, x->rank());
  Results parts;
  Expr start = a.number(0);
  for (size_t k = 0; k < a.result_count(); ++k) {
    const bool drops_dim = std::ssize(a.shape(k)) < x->rank();
    const Expr length = drops_dim ? a.number(1) : a.shape(k)[dim];
    parts.push_back(slice(x, dim, start, length));
    start = start + length;
  }
  return parts;
}

Term unfold(const Args& a) {
  const Term x = a.tensor(0);
  if (x->rank() == 0) return broadcast(x, a.shape());
  Exprs map = a.indices(a.shape());
  const int dim = a.dim(1, x->rank());
  map[dim] = map[dim] * a.size(3) + map.back();
  map.pop_back();
  return view(x, a.shape(), std::move(map));
}

// Where the elements of a diagonal lie in the whole; the diagonal is the last of `index`.
Exprs diagonal_map(const Exprs& index, int64_t offset, int rows, int columns) {
  Exprs map;
  auto next = index.begin();
  for (int dim = 0; dim <= std::ssize(index); ++dim) {
    const bool is_diagonal = dim == rows || dim == columns;
    map.push_back(is_diagonal ? index.back() + std::max<int64_t>(dim == rows ? -offset : offset, 0)
                              : *next++);
  }
  return map;
}

// `base` with the diagonal replaced; offset and dimensions are the arguments from `first` on.
Term put_diagonal(const Args& a, Term base, Term diagonal, size_t first) {
  const int64_t offset = a.integer(first);
  const int rows = a.dim(first + 1, base->rank());
  const int columns = a.dim(first + 2, base->rank());
  const Exprs index = a.indices(base->shape);
  Exprs map;
  for (int dim = 0; dim < base->rank(); ++dim) {
    if (dim != rows && dim != columns) map.push_back(index[dim]);
  }
  map.push_back(index[offset >= 0 ? rows : columns]);
  const Expr distance = index[columns] - index[rows] - offset;
  const Term spread =
      view(cast(diagonal, base->dtype), base->shape, std::move(map), {distance, -distance});
  return where(eq(a.index_value(DType::kI64, distance, base->shape), 0), spread, base);
}

// `base` with every `step`th element along `dim` replaced, from `start` on.
Term put_slice(const Args& a, Term base, Term part, int dim, Expr start, int64_t step) {
  Exprs map = a.indices(base->shape);
  const Expr distance = map[dim] - start;
  const Exprs inside{distance, (part->shape[dim] - 1) * step - distance, -(distance % step)};
  map[dim] = distance / step;
  const Term spread = view(cast(part, base->dtype), base->shape, map, inside);
  if (base->prim == ir::Prim::kConstant && base->scalar.bits == 0) return spread;
  const Term covered = view(a.constant(DType::kBool, 1, part->shape), base->shape, map, inside);
  return where(covered, spread, base);
}

Term put_slice(const Args& a, Term base, Term part) {
  const int dim = a.dim(2, base->rank());
  return put_slice(a, base, part, dim, slice_start(a, 3, base->shape[dim]), a.integer(5));
}

Term put_selected(const Args& a, Term base, Term part) {
  const int dim = a.dim(2, base->rank());
  Shape shape = base->shape;
  shape[dim] = a.number(1);
  return put_slice(a, base, reshape(part, shape), dim, selected(a, 3, base->shape[dim]), 1);
}

Term as_strided(const Args& a) {
  const Term storage = a.importer().storage(a.at(0).number, a.has(3));
  const Layout& own = a.importer().layout(a.at(0).number);
  if (!a.has(3) && !own.offset.is(0)) throw Unsupported{"its operand starts inside its storage"};
  const Expr position =
      dot(a.context(), a.indices(a.shape()), a.sizes(2)) + (a.has(3) ? a.size(3) : own.offset);
  if (!sym::is_nonnegative(position) || !sym::is_less(position, storage->shape[0])) {
    throw Unsupported{"it may reach past its operand"};
  }
  return view(storage, a.shape(), {position});
}

// The inverse of as_strided, where no two elements of the view share a place.
Term put_strided(const Args& a) {
  const Layout& own = a.importer().layout(a.at(0).number);
  const Term part = cast(a.tensor(1), a.dtype());
  const Expr position =
      dot(a.context(), a.indices(part->shape), a.sizes(3)) + (a.has(4) ? a.size(4) : own.offset);
  // This refuses a base whose storage is more than itself, or starts elsewhere.
  const Term storage = a.importer().storage(a.at(0).number, true);
  if (storage->shape[0] != element_count(a.tensor(0)) || !is_dense(own.sizes, own.strides) ||
      !is_non_overlapping(part->shape, a.sizes(3)) || !sym::is_nonnegative(position) ||
      !sym::is_less(position, storage->shape[0])) {
    throw Unsupported{"it may overlap itself or reach past its operand"};
  }
  return view(scatter(storage, part, {position}, {}), a.shape(),
              {dot(a.context(), a.indices(a.shape()), own.strides)});
}

Term zeros(const Args& a) { return a.constant(a.dtype(), 0, a.shape()); }

// Registers view ops, and the twins that copy: `select.int` and `select_copy.int`.
void add_with_copies(Registry& ops, std::initializer_list<std::string_view> names,
                     const std::function<Results(const Args&)>& build) {
  for (const std::string_view name : names) {
    const size_t dot = std::min(name.find('.'), name.size());
    ops.add_view(name, build);
    ops.add(cat(name.substr(0, dot), "_copy", name.substr(dot)), build);
  }
}

}  // namespace

void add_views(Registry& ops) {
  const auto same_order = [](const Args& a) { return reshape(a.tensor(0), a.shape()); };
  add_with_copies(
      ops, {"alias", "detach", "view", "squeeze", "squeeze.dim", "squeeze.dims", "unsqueeze"},
      same_order);
  ops.add_view("_unsafe_view lift_fresh", same_order);
  add_with_copies(ops, {"expand"}, [](const Args& a) { return broadcast(a.tensor(0), a.shape()); });
  add_with_copies(ops, {"permute"}, [](const Args& a) {
    return permute(a.tensor(0), a.dims(1, a.tensor(0)->rank()));
  });
  add_with_copies(ops, {"t"}, [](const Args& a) { return transpose(a.tensor(0), 0, 1); });
  add_with_copies(ops, {"transpose.int"}, [](const Args& a) {
    const Term x = a.tensor(0);
    return transpose(x, a.dim(1, x->rank()), a.dim(2, x->rank()));
  });
  add_with_copies(ops, {"slice.Tensor"}, [](const Args& a) {
    const Term x = a.tensor(0);
    const int dim = a.dim(1, x->rank());
    return slice(x, dim, slice_start(a, 2, x->shape[dim]), a.shape()[dim], a.integer(4));
  });
  add_with_copies(ops, {"select.int"}, [](const Args& a) {
    const Term x = a.tensor(0);
    const int dim = a.dim(1, x->rank());
    return slice(x, dim, selected(a, 2, x->shape[dim]), a.number(1));
  });
  add_with_copies(ops, {"split.Tensor", "split_with_sizes"},
                  [](const Args& a) { return split(a, 2); });
  ops.add_view("unsafe_split.Tensor unsafe_split_with_sizes",
               [](const Args& a) { return split(a, 2); });
  add_with_copies(ops, {"unbind.int"}, [](const Args& a) { return split(a, 1); });
  add_with_copies(ops, {"unfold"}, unfold);
  add_with_copies(ops, {"as_strided"}, as_strided);
  add_with_copies(ops, {"diagonal"}, [](const Args& a) {
    const Term x = a.tensor(0);
    return view(
        x, a.shape(),
        diagonal_map(a.indices(a.shape()), a.integer(1), a.dim(2, x->rank()), a.dim(3, x->rank())));
  });

  ops.add("as_strided_scatter", put_strided);
  ops.add("slice_scatter", [](const Args& a) { return put_slice(a, a.tensor(0), a.tensor(1)); });
  ops.add("slice_backward", [](const Args& a) { return put_slice(a, zeros(a), a.tensor(0)); });
  ops.add("select_scatter",
          [](const Args& a) { return put_selected(a, a.tensor(0), a.tensor(1)); });
  ops.add("select_backward", [](const Args& a) { return put_selected(a, zeros(a), a.tensor(0)); });
  ops.add("diagonal_scatter",
          [](const Args& a) { return put_diagonal(a, a.tensor(0), a.tensor(1), 2); });
  ops.add("diagonal_backward",
          [](const Args& a) { return put_diagonal(a, zeros(a), a.tensor(0), 2); });
  ops.add("diag_embed", [](const Args& a) { return put_diagonal(a, zeros(a), a.tensor(0), 1); });
}

}  // namespace kiln::aten
