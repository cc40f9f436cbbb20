// Changes that last for one call. Python code can be interrupted between any two instructions, even
// inside `finally`, so making and undoing them is left to native code.
#include "python/scopes.h"

#include <vector>

#include "python/cells.h"

namespace kiln::python {
namespace {

namespace nb = nanobind;

// `changes` are pairs of native callables, which make one and undo it.
nb::object call_within(const nb::iterable& changes, nb::handle function, const nb::tuple& given,
                       const nb::dict& named) {
  std::vector<nb::object> undoers;
  const auto undo = [&] {
    for (; !undoers.empty(); undoers.pop_back()) {
      if (!nb::steal(PyObject_CallNoArgs(undoers.back().ptr())))
        PyErr_WriteUnraisable(function.ptr());
    }
  };
  try {
    for (const nb::handle change : changes) {
      change[0]();
      undoers.push_back(change[1]);
    }
    nb::object result = nb::steal(PyObject_Call(function.ptr(), given.ptr(), named.ptr()));
    if (!result) throw nb::python_error();
    undo();
    return result;
  } catch (...) {
    undo();
    throw;
  }
}

// Attributes that a class has for as long as any thread needs them.
class Patch {
 public:
  Patch(nb::type_object type, nb::dict attributes)
      : type_(std::move(type)), attributes_(std::move(attributes)) {}

  void apply() {
    if (users_++ != 0) return;
    originals_ = nb::cast<nb::dict>(type_.attr("__dict__").attr("copy")());
    for (const auto& [name, value] : attributes_) nb::setattr(type_, name, value);
  }

  void undo() {
    if (--users_ != 0) return;
    for (const auto& [name, value] : attributes_)
      originals_.contains(name) ? nb::setattr(type_, name, originals_[name])
                                : nb::delattr(type_, name);
  }

 private:
  nb::type_object type_;
  nb::dict attributes_;
  nb::dict originals_;
  int users_ = 0;
};

// Values that are put in dicts, lists, classes and cells for a while.
class Edits {
 public:
  // A cell's key is ignored.
  void put(nb::object holder, nb::object key, nb::object value) {
    Edit edit{std::move(holder), std::move(key), {}, std::move(value)};
    edit.old = edit.get();
    edit.set(edit.value);
    edits_.push_back(std::move(edit));
  }

  // Leaves alone what has been overwritten since.
  void undo() {
    for (; !edits_.empty(); edits_.pop_back()) {
      const Edit& edit = edits_.back();
      if (edit.get().is(edit.value)) edit.set(edit.old);
    }
  }

 private:
  struct Edit {
    nb::object holder;
    nb::object key;
    nb::object old;  // null if there was nothing
    nb::object value;

    nb::object get() const {
      if (PyDict_Check(holder.ptr())) return nb::borrow(PyDict_GetItem(holder.ptr(), key.ptr()));
      if (nb::isinstance<nb::type_object>(holder)) return nb::getattr(holder, key, nb::handle());
      if (!PyList_Check(holder.ptr())) return content_of_cell(holder);
      const auto index = nb::cast<Py_ssize_t>(key);
      return nb::borrow(index < PyList_Size(holder.ptr()) ? PyList_GetItem(holder.ptr(), index)
                                                          : nullptr);
    }

    void set(nb::handle to) const {
      if (PyDict_Check(holder.ptr())) {
        to ? PyDict_SetItem(holder.ptr(), key.ptr(), to.ptr())
           : PyDict_DelItem(holder.ptr(), key.ptr());
      } else if (PyList_Check(holder.ptr())) {
        PyList_SetItem(holder.ptr(), nb::cast<Py_ssize_t>(key), to.inc_ref().ptr());
      } else if (nb::isinstance<nb::type_object>(holder)) {
        nb::setattr(holder, key, to);
      } else {
        nb::setattr(holder, "cell_contents", to);
      }
    }
  };

  std::vector<Edit> edits_;
};

}  // namespace

void bind_scopes(nb::module_& module) {
  module.def("call_within", call_within);
  nb::class_<Edits>(module, "Edits")
      .def(nb::init<>())
      .def("put", &Edits::put)
      .def("undo", &Edits::undo);
  nb::class_<Patch>(module, "Patch")
      .def(nb::init<nb::type_object, nb::dict>())
      .def("apply", &Patch::apply)
      .def("undo", &Patch::undo);
}

}  // namespace kiln::python
