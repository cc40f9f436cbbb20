// Turns all that can be reached from some objects into tokens.
#pragma once

#include <optional>

#include "python/guards/stamps.h"

namespace kiln::python::guards {

class Walk {
 public:
  // Of arguments: it stops at modules of torch.nn, and makes no stamps.
  explicit Walk(Types& types) : types_(types) {}
  // Of state. It leaves out attributes whose names are in the set `ignored`, and notes where its
  // tokens first differ from `expected`, until stop_comparing.
  Walk(Types& types, nb::handle ignored, const Tokens* expected);

  void visit(PyObject* object);
  // Its items, as far as its form gives it any.
  void visit_inside(PyObject* object, Form form);
  void visit_entry(PyObject* dict, PyObject* name);
  // The identities of all of a class's attributes.
  void visit_class(PyObject* type);

  void stop_comparing() { expected_ = nullptr; }

  const Tokens& tokens() const { return tokens_; }
  // A hash of the tokens but for numbers and sizes.
  uint64_t family() const { return family_; }
  // The position of an object among `objects`, or -1.
  int position_of(PyObject* object) const;
  Stamps& stamps() { return *stamps_; }
  int traverse(visitproc visit, void* arg) const;

  // Those that have an identity, in the order that they were first reached.
  nb::list objects;
  // What the tokens hold the addresses of.
  nb::list anchors;
  // The modules of torch.nn that it stopped at.
  nb::list roots;
  // The keys that lead to the first difference, each with whether it names an attribute.
  nb::object difference = nb::none();
  // The names of attributes that hold a great deal.
  nb::object heavy_names;
  // Whether it met a tensor that is not plain memory.
  bool has_unusual_tensor = false;

 private:
  struct Key {
    PyObject* name;  // null for an item of a sequence
    Py_ssize_t index;
    bool is_attribute;
  };

  void emit(int64_t token, bool shapes_family = true);
  void emit_identity(PyObject* object);
  PyObject* keep(nb::handle object);
  bool visit_value(PyObject* object);
  bool is_first_visit(PyObject* object);
  void visit_child(PyObject* child, Key key);

  void visit_sequence(PyObject* sequence, bool is_list);
  void visit_dict(PyObject* dict, const Rule* owner);
  void visit_tensor(PyObject* tensor);
  void visit_function(PyObject* function);
  bool is_ignored(PyObject* name, const Rule* owner) const;

  Types& types_;
  nb::handle ignored_;
  const Tokens* expected_ = nullptr;
  std::optional<Stamps> stamps_;
  Tokens tokens_;
  uint64_t family_ = 0;
  size_t weight_ = 0;
  std::vector<Key> path_;
  nb::object kept_;
  std::unordered_map<PyObject*, int> positions_;  // once there are many objects
};

}  // namespace kiln::python::guards
