// Reads the files that new weights come in. The runtime links no library that could do so.
#pragma once

#include "standalone/tensor.h"

namespace kiln::standalone {

struct NamedTensors {
  std::vector<std::string> names;
  std::vector<Tensor> tensors;
};

// The tensors borrow `bytes`, and may lie on any boundary.
NamedTensors parse_safetensors(std::string_view bytes);

}  // namespace kiln::standalone
