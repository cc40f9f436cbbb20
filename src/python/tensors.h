// Looks at PyTorch's tensors through DLPack. Callers hold the interpreter's lock.
#pragma once

#include <nanobind/nanobind.h>

#include "python/dlpack.h"
#include "runtime/host.h"

namespace kiln::python {

// From the capsule that torch.Tensor offers.
const dlpack::ExchangeApi& exchange_api(nanobind::handle capsule);

dlpack::Type dlpack_type(DType dtype);
TensorInfo tensor_info(const dlpack::Tensor& tensor);

// Nothing for a tensor that is not strided memory on a CPU or a CUDA device.
std::optional<dlpack::Tensor> try_to_describe(const dlpack::ExchangeApi& api, PyObject* tensor);

}  // namespace kiln::python
