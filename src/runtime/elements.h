// Reads single elements of tensors, on any device.
#pragma once

#include "runtime/host.h"

namespace kiln {

// Gives the tensor's first element, as Host::number_bits would give the Python number. It waits
// for the work that a GPU has been given.
int64_t read_element(Host& host, const TensorInfo& tensor);

}  // namespace kiln
