// How attention with few queries is shared out: see prelude/few_queries.cu.
#pragma once

#include "ir/target_traits.h"
#include "loop/source.h"
#include "targets/cuda/attention/call.h"

namespace kiln::cuda {

struct FewQueries {
  explicit FewQueries(const AttentionCall& call);

  // As many as fill the device. With one, the first kernel gives the result itself.
  int64_t most_parts(const TargetTraits& target) const;
  // For the keys that a call has.
  Expr parts(int64_t most) const;
  int64_t floats_of_a_part() const;

  int64_t width;
  Expr members;  // the heads of queries that share keys
  Expr blocks_of_a_part;
  Expr rounds;
};

loop::Source write_attention_in_parts(const ir::Node& call);
// The call takes each query's parts, and their number.
loop::Source write_join_parts(const ir::Node& call);

}  // namespace kiln::cuda
