// Where a tensor's elements lie in its storage, and how two such tensors relate.
#pragma once

#include <optional>

#include "capture/symbols.h"

namespace kiln::capture {

// Questions that are answered with a plain number or a bool are about the recorded call.
struct Geometry : Layout {
  int rank() const { return static_cast<int>(sizes.size()); }
  sym::Context& context() const { return offset.context(); }
  bool is_constant() const;
  bool is_empty() const;
  Expr count() const { return element_count(context(), sizes); }
  // One past the position of the last element.
  Expr end() const;
  // May also say yes for dimensions that only interleave.
  bool may_overlap_itself() const;
  bool is_dense() const { return !may_overlap_itself() && (end() - offset)->hint == count()->hint; }
  // The dimensions that have neighbours, outermost first.
  std::vector<int> spread_dims() const;
  // The same sizes in the same memory order, with no gaps and no offset.
  Geometry packed() const;
  // With each expression replaced.
  Geometry map(const std::function<Expr(Expr)>& replacement) const;
  // As it is in the recorded call.
  Geometry example() const;
};

// The geometry of `example` with these sizes, whose strides follow from them as far as it has no
// gaps. `other_stride` is asked for the rest, by dimension, and is given the least that leaves the
// dimensions inside room.
Geometry with_sizes(const Geometry& example, Shape sizes,
                    const std::function<Expr(int dim, Expr least)>& other_stride);

// Whether `locate` can find each element of `window` in `base`. It always can within a dense one.
bool contains(const Geometry& base, const Geometry& window);
// The index in `base` of each element of `window`, over the window's dimension variables. It tells
// `assume` what that relies on.
Exprs locate(const Geometry& base, const Geometry& window,
             const std::function<void(const Condition&)>& assume);

}  // namespace kiln::capture
