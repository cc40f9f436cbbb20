#pragma once

#include <functional>

#include "select/heavy_op.h"

namespace kiln::select {

// It is given contiguous rows of keys, and makes the first positions of each in a result of `type`.
using RankRows = std::function<Term(Argument keys, const TensorType& type)>;

// Gives the results of a sort along any dimension, from the positions that `rank_rows` finds.
Results sort_by_rows(const HeavyOp& op, const RankRows& rank_rows);

}  // namespace kiln::select
