#include "python/guards/types.h"

#include <nanobind/stl/vector.h>

#include "python/tensors.h"

namespace kiln::python::guards {

Types::Types(const nb::object& rules, const Fields& fields)
    : rule_for_(keep(rules.attr("rule_for"))),
      is_written_in_python_(keep(rules.attr("is_written_in_python"))),
      unusual_facts_(keep(rules.attr("unusual_facts"))),
      plain_tensors_(keep(rules.attr("PLAIN_TENSORS"))),
      ask_subclass_(keep(rules.attr("ask_subclass"))),
      api_(exchange_api(rules.attr("DLPACK_API"))),
      fields_(fields),
      requires_grad_(nb::steal(PyUnicode_InternFromString("requires_grad"))),
      is_neg_(nb::steal(PyUnicode_InternFromString("is_neg"))) {}

nb::handle Types::keep(nb::handle object) {
  kept_.append(object);
  return object;
}

const Rule& Types::rule(PyTypeObject* type) {
  if (const auto found = rules_.find(type); found != rules_.end()) return found->second;
  const nb::handle object = keep(reinterpret_cast<PyObject*>(type));
  const nb::handle rule = keep(rule_for_(object));
  const auto flag = [&](const char* name) { return nb::cast<bool>(rule.attr(name)); };
  const auto or_null = [&](const char* name) {
    const nb::object value = rule.attr(name);
    return value.is_none() ? nullptr : value.ptr();
  };
  Rule made{static_cast<Form>(nb::cast<int>(rule.attr("form"))),
            flag("by_identity"),
            flag("is_value"),
            flag("has_attributes"),
            flag("is_reported"),
            flag("contents_are_order"),
            is_written_in_python(object.ptr()),
            nb::cast<int>(object.attr("__dictoffset__")) / static_cast<int>(sizeof(intptr_t)),
            or_null("skipped"),
            or_null("contents"),
            or_null("changes_with"),
            nb::cast<std::vector<int>>(rule.attr("fields"))};
  return rules_.try_emplace(type, std::move(made)).first->second;
}

bool Types::is_written_in_python(PyObject* type) {
  if (const auto found = are_written_in_python_.find(type); found != are_written_in_python_.end())
    return found->second;
  const bool answer = is_written_in_python_(keep(type)).is(Py_True);
  return are_written_in_python_[type] = answer;
}

nb::object Types::ask(PyObject* tensor, nb::handle name, bool is_method) const {
  auto* type = reinterpret_cast<PyObject*>(Py_TYPE(tensor));
  PyObject* plain = plain_tensors_.ptr();
  if (type != PyTuple_GetItem(plain, 0) && type != PyTuple_GetItem(plain, 1))
    return ask_subclass_(nb::handle(tensor), name);
  const nb::object found = nb::getattr(tensor, name);
  return is_method ? found() : found;
}

bool Types::describe(PyObject* tensor, Tokens& tokens) const {
  const auto info = try_to_describe(api_, tensor);
  if (!info) return false;
  const bool requires_grad = ask(tensor, requires_grad_).is(Py_True);
  const bool is_conjugate = info->type.code == dlpack::TypeCode::kComplex &&
                            ask(tensor, nb::str("is_conj"), true).is(Py_True);
  const bool is_cuda = info->device_type == dlpack::kCuda;
  int64_t kind = is_cuda ? info->device_index + 1 : 0;
  for (const int byte : {static_cast<int>(info->type.code), int{info->type.bits}, info->rank,
                         (requires_grad ? 1 : 0) + (is_conjugate ? 2 : 0)})
    kind = kind << 8 | byte;
  tokens.push_back(kind);
  tokens.push_back(is_cuda ? static_cast<int64_t>(
                                 (reinterpret_cast<uintptr_t>(info->data) + info->byte_offset) % 16)
                           : 0);
  for (int dim = 0; dim < info->rank; ++dim) {
    tokens.push_back(info->sizes[dim]);
    tokens.push_back(info->strides[dim]);
  }
  return true;
}

}  // namespace kiln::python::guards
