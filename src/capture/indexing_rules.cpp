// The sizes of what ops give that pick, place, join or pad elements.
#include <algorithm>

#include "capture/shape_rules.h"

namespace kiln::capture {
namespace {

using Kind = Argument::Kind;

Shape joined(ShapeArgs& a) {
  const int rank = a.example(0).rank();
  const int dim = a.dim(1, rank);
  Shape result;
  for (const Argument& item : a.at(0).items) {
    const Geometry& part = a.geometry(item);
    // An empty vector may be joined to anything.
    if (part.rank() != rank) continue;
    if (result.empty()) result = replaced(part.sizes, dim, {a.number(0)});
    a.same(replaced(part.sizes, dim), replaced(result, dim));
    result[dim] = result[dim] + part.sizes[dim];
  }
  return result;
}

Shape stacked(ShapeArgs& a) {
  Shape result = a.operands()[0].sizes;
  for (const Geometry& part : a.operands()) a.same(part.sizes, result);
  result.insert(result.begin() + a.dim(1, a.example(0).rank()), a.number(std::ssize(a.operands())));
  return result;
}

// What the indices in argument 1 pick from argument 0. The count of a mask's elements is null.
Shape indexed(ShapeArgs& a) {
  const Shape& sizes = a.sizes(0);
  Shape picked;
  Shape rest;
  bool has_mask = false;
  size_t dim = 0;
  std::optional<size_t> place;
  for (const Argument& item : a.at(1).items) {
    if (item.kind == Kind::kNone) {
      rest.push_back(sizes[dim++]);
      continue;
    }
    // Indices that do not stand together put their dimensions first.
    place = place && *place != rest.size() ? 0 : place.value_or(rest.size());
    const Shape& own = a.geometry(item).sizes;
    if (a.is_mask(item)) {
      a.same(own, std::span(sizes).subspan(dim, own.size()));
      dim += own.size();
      has_mask = true;
    } else {
      picked = a.broadcast(picked, own);
      ++dim;
    }
  }
  if (has_mask && !picked.empty()) throw NoRule();
  if (has_mask) picked = {Expr()};
  rest.insert(rest.end(), sizes.begin() + static_cast<ptrdiff_t>(dim), sizes.end());
  rest.insert(rest.begin() + static_cast<ptrdiff_t>(place.value_or(0)), picked.begin(),
              picked.end());
  return rest;
}

Shape put_at_indices(ShapeArgs& a) {
  const Shape places = indexed(a);
  const Shape& values = a.sizes(2);
  for (size_t k = 1; k <= std::min(places.size(), values.size()); ++k) {
    const Expr place = places[places.size() - k];
    if (place && !values[values.size() - k].is(1)) a.same(values[values.size() - k], place);
  }
  return a.sizes(0);
}

// An index may be smaller than what it reads or writes, except along `dim`, where it is free.
void lies_within(ShapeArgs& a, const Shape& index, const Shape& whole, int dim) {
  for (int k = 0; k < std::ssize(index) && index.size() == whole.size(); ++k) {
    if (k != dim) a.require(at_most(index[k], whole[k]));
  }
}

Shape scattered(ShapeArgs& a) {
  lies_within(a, a.sizes(2), a.sizes(0), a.dim(1, std::max(a.rank(0), 1)));
  if (a.is_tensor(3)) lies_within(a, a.sizes(2), a.sizes(3), -1);
  a.let_vary(3);
  return a.sizes(0);
}

Shape picked_along(ShapeArgs& a) {
  return replaced(a.sizes(0), a.dim(1, a.rank(0)), {a.geometry(2).count()});
}

Shape padded(ShapeArgs& a, Shape sizes, size_t position) {
  const Exprs pads = a.list(position);
  for (size_t k = 0; k < pads.size(); ++k) {
    // Padding by less than nothing cuts off.
    a.decide(at_most(a.number(0), pads[k]));
    Expr& size = sizes[sizes.size() - 1 - k / 2];
    size = size + pads[k];
    a.require(at_most(a.number(0), size));
  }
  return sizes;
}

// Its border is taken from inside, and so must be narrower.
Shape mirrored(ShapeArgs& a, size_t first) {
  const Shape& sizes = a.sizes(first);
  const std::vector<int64_t> pads = a.integers(first + 1);
  for (size_t k = 0; k < pads.size(); ++k)
    a.decide(less(a.number(std::abs(pads[k])), sizes[sizes.size() - 1 - k / 2]));
  return padded(a, sizes, first + 1);
}

// The part is argument `part`, and the dimension and bounds are the arguments from 2 on.
Shape put_slice(ShapeArgs& a, Shape whole, size_t part) {
  const int dim = a.dim(2, static_cast<int>(whole.size()));
  a.same(a.sizes(part), replaced(whole, dim, {slice_of(a, whole[dim], 3, 4, 5).first}));
  return whole;
}

Shape put_selected(ShapeArgs& a, Shape whole, size_t part) {
  const int dim = a.dim(2, static_cast<int>(whole.size()));
  selected(a, whole[dim], 3);
  a.same(a.sizes(part), replaced(whole, dim));
  return whole;
}

Shape repeated(ShapeArgs& a) {
  Shape result = a.list(1);
  const Shape& sizes = a.sizes(0);
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    Expr& size = result[result.size() - sizes.size() + dim];
    if (size->hint < 2) size = a.pin(size);
    size = size * sizes[dim];
  }
  return result;
}

Shape shuffled(ShapeArgs& a, bool spreads) {
  Shape sizes = a.sizes(0);
  const int64_t factor = a.integer(1);
  const size_t channels = sizes.size() - 3;
  const auto divide = [&](Expr& size, int64_t by) {
    a.same(size % by, a.number(0));
    size = size / by;
  };
  if (spreads) divide(sizes[channels], factor * factor);
  if (!spreads) sizes[channels] = sizes[channels] * (factor * factor);
  for (Expr& size : std::span(sizes).last(2)) {
    if (spreads) size = size * factor;
    if (!spreads) divide(size, factor);
  }
  return sizes;
}

// Each of eager's kernels leaves some of the results after the first empty.
Shapes bagged(ShapeArgs& a) {
  if (a.rank(1) != 1) throw NoRule();
  if (a.has(6)) a.same(a.sizes(6), a.sizes(1));
  const Expr offsets = a.sizes(2)[0];
  const Expr bags = a.flag(7) ? offsets - 1 : offsets;
  Shapes results{{bags, a.sizes(0)[1]}};
  for (size_t k = 1; k < a.result_count(); ++k) {
    Shape& sizes = results.emplace_back(a.example(k).sizes);
    if (a.example(k).is_empty() || sizes.empty()) continue;
    sizes[0] = k == 1 ? a.sizes(1)[0] : sizes[0]->hint == bags->hint ? bags : offsets;
    if (sizes.size() == 2) sizes[1] = a.sizes(0)[1];
  }
  return results;
}

Shapes counted(ShapeArgs& a) {
  a.let_all_vary();
  return replaced(a.example(0).sizes, 0, {Expr()});
}

// The distinct elements, and then the inverse and the counts if they are asked for.
Shapes distinct(ShapeArgs& a) {
  if (a.example(0).rank() != 1 || a.geometry(0).is_empty()) throw NoRule();
  const auto unless_empty = [&](size_t k, const Shape& sizes) {
    return a.example(k).is_empty() ? a.example(k).sizes : sizes;
  };
  return {Shape{Expr()}, unless_empty(1, a.sizes(0)), unless_empty(2, {Expr()})};
}

}  // namespace

void add_indexing_rules(Rules<SizeRule>& rules) {
  rules.add("cat", joined);
  rules.add("stack", stacked);
  rules.add("repeat", repeated);
  rules.add("index _unsafe_index", indexed);
  rules.add("index_put _unsafe_index_put _index_put_impl", put_at_indices);
  rules.add("nonzero masked_select bincount repeat_interleave", counted);
  rules.add("_unique2 unique_consecutive", distinct);
  rules.add("gather", [](ShapeArgs& a) {
    lies_within(a, a.sizes(2), a.sizes(0), a.dim(1, std::max(a.rank(0), 1)));
    return a.sizes(2);
  });
  rules.add("scatter scatter_add scatter_reduce", scattered);
  rules.add("index_select", picked_along);
  rules.add("index_add index_copy index_reduce", [](ShapeArgs& a) {
    a.same(a.sizes(3), picked_along(a));
    return a.sizes(0);
  });
  rules.add("index_fill", [](ShapeArgs& a) { return a.sizes(0); });
  rules.add("take", [](ShapeArgs& a) { return a.sizes(1); });
  rules.add("isin", [](ShapeArgs& a) { return a.is_tensor(0) ? a.sizes(0) : Shape(); });
  rules.add("bucketize", [](ShapeArgs& a) { return a.is_tensor(0) ? a.sizes(0) : Shape(); });
  rules.add("searchsorted", [](ShapeArgs& a) {
    if (!a.is_tensor(1)) return Shape();
    if (a.rank(0) > 1)
      a.same(replaced(a.sizes(0), a.rank(0) - 1), replaced(a.sizes(1), a.rank(1) - 1));
    return a.sizes(1);
  });
  rules.add("masked_scatter", [](ShapeArgs& a) { return a.broadcast(a.sizes(0), a.sizes(1)); });
  rules.add("embedding", [](ShapeArgs& a) {
    Shape result = a.sizes(1);
    result.push_back(a.sizes(0).back());
    return result;
  });
  rules.add("embedding_dense_backward", [](ShapeArgs& a) {
    a.same(a.sizes(1), replaced(a.sizes(0), a.rank(0) - 1));
    return Shape{a.size(2), a.sizes(0).back()};
  });
  rules.add("_embedding_bag _embedding_bag_forward_only", bagged);
  rules.add("_embedding_bag_backward",
            [](ShapeArgs& a) { return Shape{a.size(6), a.sizes(0)[1]}; });
  rules.add("_embedding_bag_per_sample_weights_backward", [](ShapeArgs& a) { return a.sizes(2); });
  rules.add("slice_scatter", [](ShapeArgs& a) { return put_slice(a, a.sizes(0), 1); });
  rules.add("slice_backward", [](ShapeArgs& a) { return put_slice(a, a.list(1), 0); });
  rules.add("select_scatter", [](ShapeArgs& a) { return put_selected(a, a.sizes(0), 1); });
  rules.add("select_backward", [](ShapeArgs& a) { return put_selected(a, a.list(1), 0); });
  rules.add("unfold_backward diagonal_backward", [](ShapeArgs& a) { return a.list(1); });
  rules.add("constant_pad_nd", [](ShapeArgs& a) { return padded(a, a.sizes(0), 1); });
  for (const char* kind : {"reflection", "replication"}) {
    for (const char* dims : {"1d", "2d", "3d"}) {
      const std::string name = std::string(kind) + "_pad" + dims;
      rules.add(name, [](ShapeArgs& a) { return mirrored(a, 0); });
      rules.add(name + "_backward", [](ShapeArgs& a) {
        a.same(a.sizes(0), mirrored(a, 1));
        return a.sizes(1);
      });
    }
  }
  rules.add("pixel_shuffle", [](ShapeArgs& a) { return shuffled(a, true); });
  rules.add("pixel_unshuffle", [](ShapeArgs& a) { return shuffled(a, false); });
}

}  // namespace kiln::capture
