// How the guards look into the objects of each type. Python supplies the rules.
#pragma once

#include <nanobind/nanobind.h>

#include <unordered_map>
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
  kNamespace,  // a class or a module, whose entries are watched by name
  kModule,     // of torch.nn, which counts as state even where it is an argument
};

// Its objects belong to Types.
struct Rule {
  Form form;
  bool by_identity;  // only the very same object is alike
  bool is_value;     // nothing depends on which of two equal ones it is
  bool has_attributes;
  PyObject* skipped;        // a set of attributes that no call reads; or null
  PyObject* contents;       // gives a tuple of whatever else an object holds; or null
  std::vector<int> fields;  // if given, the contents change only with these words of the object
};

class Types {
 public:
  // `rules` is the module kiln._guards.rules.
  Types(const nb::object& rules, const Fields& fields);

  const Rule& rule(PyTypeObject* type);
  const Fields& fields() const { return fields_; }
  // Adds all of a tensor that a call can depend on but its data: one token for its kind, and then
  // its geometry. Returns false if it is not plain memory.
  bool describe(PyObject* tensor, Tokens& tokens) const;
  const dlpack::ExchangeApi& api() const { return api_; }
  // Holds every reference, so that the garbage collector can see them.
  const nb::list& kept() const { return kept_; }

 private:
  nb::list kept_;
  nb::handle rule_for_;
  const dlpack::ExchangeApi& api_;
  Fields fields_;
  nb::object requires_grad_;
  std::unordered_map<PyTypeObject*, Rule> rules_;
};

}  // namespace kiln::python::guards
