// The ways to run a matrix product that targets share.
#pragma once

#include "select/heavy_op.h"

namespace kiln::select {

// Whether it is a product of floats with a vector, which is a reduction like any other.
bool has_vector(const HeavyOp& op);
// Whether the target would decode one of the matrices: see ir/decoding.h.
bool has_decoded_factor(const HeavyOp& op);

// These two spell out the whole op, the first with the product primitive.
Term as_product(const HeavyOp& op);
Term as_reduction(const HeavyOp& op);

// Scales the product of the two matrices and adds the addend, if the op has one.
Term with_addend(const HeavyOp& op, Term product);

// Makes a call that writes the product into a contiguous result of this shape, which may be padded.
Term by_library(const HeavyOp& op, Call call, const Shape& shape);

}  // namespace kiln::select
