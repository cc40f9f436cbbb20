// How the guards look into the objects of each type. Python supplies the rules.
#pragma once

#include <nanobind/nanobind.h>

#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "python/guards/fields.h"

namespace kiln::python::guards {

namespace nb = nanobind;

// What stands for some objects: two are alike to a function exactly if their tokens are equal.
using Tokens = std::vector<int64_t>;

enum class Form : uint8_t {
  kPlain,  // only what the rule's other fields say
  kTuple,
  kList,
  kDict,
  kTensor,
  kFunction,
  kCell,
  kClass,
  kWeakReference,
  kModule,  // of torch.nn, which counts as state even where it is an argument
};

// See kiln._guards.rules.Rule. Its objects belong to Types.
struct Rule {
  Form form;
  bool by_identity;
  bool is_value;
  bool has_attributes;
  bool is_reported;
  bool contents_are_order;
  bool has_python_class;
  int dict_word;  // where its objects point to their attributes, if that is positive
  PyObject* skipped;
  PyObject* contents;
  PyObject* changes_with;
  std::vector<int> fields;
};

class Types {
 public:
  // `rules` is the module kiln._guards.rules.
  Types(const nb::object& rules, const Fields& fields);

  const Rule& rule(PyTypeObject* type);
  bool is_written_in_python(PyObject* type);
  // A function that gives a tuple of facts about a tensor that `describe` cannot.
  PyObject* unusual_facts() const { return unusual_facts_.ptr(); }
  const Fields& fields() const { return fields_; }
  // Adds all of a tensor that a call can depend on but its data: one token for its kind, and then
  // its geometry. Returns false if it is not plain memory.
  bool describe(PyObject* tensor, Tokens& tokens) const;
  // An attribute of a tensor, or what its method gives. No subclass's code runs for that.
  nb::object ask(PyObject* tensor, nb::handle name, bool is_method = false) const;
  bool is_negated(PyObject* tensor) const { return ask(tensor, is_neg_, true).is(Py_True); }
  const dlpack::ExchangeApi& api() const { return api_; }
  int traverse(visitproc visit, void* arg) const { return visit(kept_.ptr(), arg); }

  // The lists and deques that calls are expected only to add to, so that their items do not count.
  // These addresses are hints: each recording proves that of whatever lies there.
  std::unordered_set<PyObject*> logs;
  // No walk looks into attributes with these names. See kiln._guards.set_aside.
  nb::set set_aside;

 private:
  nb::handle keep(nb::handle object);

  nb::list kept_;  // holds every reference, so that the garbage collector can see them
  nb::handle rule_for_;
  nb::handle is_written_in_python_;
  nb::handle unusual_facts_;
  nb::handle plain_tensors_;
  nb::handle ask_subclass_;
  const dlpack::ExchangeApi& api_;
  Fields fields_;
  nb::object requires_grad_;
  nb::object is_neg_;
  std::unordered_map<PyTypeObject*, Rule> rules_;
  std::unordered_map<PyObject*, bool> are_written_in_python_;
};

}  // namespace kiln::python::guards
