// Lets Python's collector see the references that a bound object holds.
#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

// `Holder` has a method `traverse`, like a type's tp_traverse.
template <typename Holder>
nanobind::type_slots collectable() {
  const traverseproc function = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    return nanobind::inst_ready(self) ? nanobind::inst_ptr<Holder>(self)->traverse(visit, arg) : 0;
  };
  static const PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(function)}, {}};
  return nanobind::type_slots(slots);
}

}  // namespace kiln::python
