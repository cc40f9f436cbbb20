// Convolutions as products of tensor IR, in any number of dimensions. Results are channels-last.
#pragma once

#include "select/heavy_op.h"

namespace kiln::select {

// The image is [N, C, ...], the weight [F, C / groups, ...] and the features [N, F, ...].
struct Convolution {
  Shape image;
  Shape weight;
  Shape features;
  std::vector<int64_t> stride;
  std::vector<int64_t> padding;
  std::vector<int64_t> dilation;
  int64_t groups;
  bool allows_tf32 = false;

  // Each is computed from the other two, in float32. The last two are the gradients of the first.
  Term to_features(Term from_image, Term from_weight) const;
  Term to_image(Term from_features, Term from_weight) const;
  Term to_weight(Term from_features, Term from_image) const;
};

}  // namespace kiln::select
