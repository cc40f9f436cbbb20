// Frozen weights carry a mark that any request for a writable address removes, and DLPack makes
// that request. So these are read through PyTorch's stable C interface. Callers hold the
// interpreter's lock.
#pragma once

#include <nanobind/nanobind.h>

#include "python/dlpack.h"

namespace kiln::python {

bool is_watched(PyObject* tensor);
// Returns false for a tensor that is not watched, or no longer what it was.
bool describe_watched(PyObject* tensor, dlpack::Tensor& info);

void bind_watched_tensors(nanobind::module_& module);

}  // namespace kiln::python
