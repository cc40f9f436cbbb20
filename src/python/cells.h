#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

// Gives null for an empty cell. That raises ValueError, which Python 3.13 would print if a lookup
// with a default met it.
inline nanobind::object content_of_cell(nanobind::handle cell) {
  PyObject* content = PyObject_GetAttrString(cell.ptr(), "cell_contents");
  if (content == nullptr) PyErr_Clear();
  return nanobind::steal(content);
}

}  // namespace kiln::python
