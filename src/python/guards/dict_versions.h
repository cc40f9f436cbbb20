// Tells whether a dict has been written to, without looking at its items.
#pragma once

#include <Python.h>

#include <cstdint>

namespace kiln::python::guards {

// A word that changes with each write to the dict, and lives as long as the dict. Null if the
// interpreter offers none.
const intptr_t* dict_version(PyObject* dict);

}  // namespace kiln::python::guards
