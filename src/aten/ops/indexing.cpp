// Gathers and scatters: reads and writes at positions that come from a tensor.
#include <algorithm>

#include "aten/compose.h"

namespace kiln::aten {
namespace {

using ir::Indirect;

// A gather's result or a scatter's updates: their shape, and where each element is in the source.
struct Selection {
  Shape shape;
  Exprs map;
  std::vector<Indirect> indirect;

  Term read(Term source) const { return gather(source, shape, map, indirect); }

  Term write(const Args& a, Term base, Term updates, bool accumulates) const {
    updates = broadcast(cast(updates, base->dtype), shape);
    if (accumulates) return scatter_add(a, base, updates, map, indirect);
    if (a.targets_gpu() && a.settings().deterministic)
      throw Unsupported{"deterministic algorithms are on"};
    return scatter(base, updates, map, indirect, false);
  }
};

// `index` has the source's rank, and gives each element's position along `dim`.
Selection by_element(const Args& a, Term source, int dim, Term index) {
  if (index->rank() != source->rank()) throw Unsupported{"the index is an empty placeholder"};
  Selection selection{index->shape, a.indices(index->shape), {{index, source->shape[dim]}}};
  selection.map[dim] = indirect_variable(selection.indirect, 0);
  return selection;
}

// NumPy's advanced indexing: the indices broadcast together, and take the place of the dimensions
// that they index if those are neighbours, or else go first. Null stands for a whole dimension.
Selection by_indices(const Args& a, Term source, std::vector<Term> indices) {
  indices.resize(source->rank());
  std::vector<int> indexed;
  Shape joint;
  for (int dim = 0; dim < source->rank(); ++dim) {
    if (indices[dim] == nullptr) continue;
    indexed.push_back(dim);
    joint = ir::broadcast_shape(joint, indices[dim]->shape);
  }
  if (indexed.empty()) throw Unsupported{"there is no index"};
  const int first =
      indexed.back() - indexed.front() + 1 == std::ssize(indexed) ? indexed.front() : 0;
  Selection selection;
  for (int dim = 0; dim < source->rank(); ++dim) {
    if (indices[dim] == nullptr) selection.shape.push_back(source->shape[dim]);
  }
  const size_t trailing = selection.shape.size() - first;
  selection.shape.insert(selection.shape.begin() + first, joint.begin(), joint.end());
  Exprs whole = a.indices(selection.shape);
  whole.erase(whole.begin() + first, whole.begin() + first + std::ssize(joint));
  auto next_whole = whole.begin();
  for (int dim = 0; dim < source->rank(); ++dim) {
    if (indices[dim] == nullptr) {
      selection.map.push_back(*next_whole++);
      continue;
    }
    Shape padded = indices[dim]->shape;
    padded.resize(padded.size() + trailing, a.number(1));
    selection.indirect.push_back({reshape(indices[dim], std::move(padded)), source->shape[dim]});
    selection.map.push_back(
        indirect_variable(selection.indirect, static_cast<int>(selection.indirect.size()) - 1));
  }
  return selection;
}

Selection along_dim(const Args& a, Term source, int dim, Term index) {
  std::vector<Term> indices(dim + 1);
  indices[dim] = index;
  return by_indices(a, source, std::move(indices));
}

bool is_mask(Term index) {
  return index != nullptr && (index->dtype == DType::kBool || index->dtype == DType::kU8);
}

Selection by_signed_indices(const Args& a, Term source) {
  std::vector<Term> indices = a.tensors(1);
  if (std::ranges::any_of(indices, is_mask))
    throw Unsupported{"a mask selects a number of elements that depends on data"};
  for (size_t dim = 0; dim < indices.size(); ++dim) {
    if (indices[dim] != nullptr) indices[dim] = wrap_index(indices[dim], source->shape[dim]);
  }
  return by_indices(a, source, std::move(indices));
}

Term index_put(const Args& a) {
  const Term base = a.tensor(0);
  Term updates = a.tensor(2);
  const std::vector<Term> indices = a.tensors(1);
  if (!indices.empty() && is_mask(indices.back()) && element_count(updates).is(1) &&
      std::ranges::count_if(indices, [](Term index) { return index == nullptr; }) + 1 ==
          std::ssize(indices)) {
    Shape shape = indices.back()->shape;
    shape.resize(base->rank() + 1 - indices.size(), a.number(1));
    const Term mask = reshape(cast(indices.back(), DType::kBool), std::move(shape));
    updates = reshape(cast(updates, base->dtype), {});
    return where(mask, a.flag(3) ? cast(widen(base) + widen(updates), base->dtype) : updates, base);
  }
  const Selection selection = by_signed_indices(a, base);
  while (updates->shape.size() > selection.shape.size()) {
    updates = reshape(updates, {updates->shape.begin() + 1, updates->shape.end()});
  }
  return selection.write(a, base, updates, a.flag(3));
}

Term scatter_elements(const Args& a, bool accumulates) {
  const Term base = at_least_1d(a.tensor(0));
  const Term index = at_least_1d(a.tensor(2));
  if (element_count(index).is(0)) return base;
  Term updates = a.value(3, a.dtype());
  // The source may be larger than the index.
  if (updates->rank() > 0) updates = view(updates, index->shape, a.indices(index->shape));
  return by_element(a, base, a.dim(1, base->rank()), index).write(a, base, updates, accumulates);
}

Term scatter_slices(const Args& a, Term index, Term updates, bool accumulates) {
  const Term base = at_least_1d(a.tensor(0));
  const Selection selection = along_dim(a, base, a.dim(1, base->rank()), at_least_1d(index));
  if (updates->rank() > 0) updates = reshape(updates, selection.shape);
  return selection.write(a, base, updates, accumulates);
}

Term embedding_backward(const Args& a) {
  const Term index = a.tensor(1);
  Term gradient = widen(a.tensor(0));
  if (a.flag(4)) throw Unsupported{"it scales gradients by frequency"};
  if (!a.equals(3, -1)) {
    Shape column = index->shape;
    column.push_back(a.number(1));
    gradient = where(eq(reshape(index, std::move(column)), a.size(3)), 0, gradient);
  }
  const Term table = a.constant(gradient->dtype, 0, a.shape());
  return along_dim(a, table, 0, index).write(a, table, gradient, true);
}

}  // namespace

void add_indexing(Registry& ops) {
  ops.add("embedding", [](const Args& a) {
    return along_dim(a, a.tensor(0), 0, a.tensor(1)).read(a.tensor(0));
  });
  ops.add("embedding_dense_backward", embedding_backward);
  ops.add("index.Tensor _unsafe_index.Tensor",
          [](const Args& a) { return by_signed_indices(a, a.tensor(0)).read(a.tensor(0)); });
  ops.add("index_select", [](const Args& a) {
    const Term x = at_least_1d(a.tensor(0));
    return along_dim(a, x, a.dim(1, x->rank()), a.tensor(2)).read(x);
  });
  ops.add("gather", [](const Args& a) {
    const Term x = at_least_1d(a.tensor(0));
    return by_element(a, x, a.dim(1, x->rank()), at_least_1d(a.tensor(2))).read(x);
  });
  ops.add("take", [](const Args& a) {
    const Term flat = reshape(a.tensor(0), {element_count(a.tensor(0))});
    return along_dim(a, flat, 0, wrap_index(a.tensor(1), flat->shape[0])).read(flat);
  });

  ops.add("index_put _unsafe_index_put", index_put);
  ops.add("scatter.src scatter.value", [](const Args& a) { return scatter_elements(a, false); });
  ops.add("scatter_add", [](const Args& a) { return scatter_elements(a, true); });
  ops.add("index_copy",
          [](const Args& a) { return scatter_slices(a, a.tensor(2), a.tensor(3), false); });
  ops.add("index_add", [](const Args& a) {
    return scatter_slices(a, a.tensor(2),
                          a.equals(4, 1) ? a.tensor(3) : a.operand(3) * a.parameter(4), true);
  });
  ops.add("index_fill.int_Scalar index_fill.int_Tensor", [](const Args& a) {
    const Term base = at_least_1d(a.tensor(0));
    const Term index = wrap_index(a.tensor(2), base->shape[a.dim(1, base->rank())]);
    return scatter_slices(a, index, a.value(3, a.dtype()), false);
  });
}

}  // namespace kiln::aten
