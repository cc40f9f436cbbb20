// On a GPU, a convolution of one tap is a matrix product of channels-last images. cuDNN would make
// the same product, but allocate its result, which a CUDA graph must then copy out.
#pragma once

#include "aten/lowering.h"

namespace kiln::aten {

// `first` is the position of the stride.
bool is_pointwise(const Args& a, Term image, Term weight, size_t first);

// Each from the other two, as in Convolution.
Term pointwise_features(const Args& a, Term image, Term weight);
Term pointwise_image(const Args& a, Term features, Term weight);
Term pointwise_weight(const Args& a, Term features, Term image);

}  // namespace kiln::aten
