// Windows for pooling and its like. A small window is written out position by position, so that it
// fuses like any pointwise op; a large one is a reduction.
#pragma once

#include "aten/lowering.h"

namespace kiln::aten {

// A view's map, and the conditions under which it is inside its source.
struct Reach {
  Exprs map;
  Exprs conditions;
};

// For each result element, a place in the source for every position of a window.
class Taps {
 public:
  // Given the result's indices and a position in the window.
  using Locate = std::function<Reach(const Exprs& index, const Exprs& position)>;

  Taps(const Args& a, Shape result, const Shape& window, const Locate& locate);

  Term sum(Term x) const;
  // The maximum, and its position in the plane of the last `rank` dimensions.
  Results pick_maximum(Term x, int rank) const;
  // The sum of `x` over the taps at which `picked` holds the result element's position in its
  // plane.
  Term sum_where_picked(Term x, Term picked, int rank) const;

 private:
  Term fold(Reducer reducer, const std::function<Term(const Reach&)>& value) const;
  Term read(Term x, const Reach& reach, ir::Scalar outside = {}) const;
  Expr plane_position(const Exprs& index, const Shape& shape, int rank) const;
  DType position_type(const Shape& shape, int rank) const;

  const Args& a_;
  Shape result_;
  Shape shape_;  // the result's, followed by the window's if that is not written out
  std::vector<Reach> reaches_;
};

}  // namespace kiln::aten
