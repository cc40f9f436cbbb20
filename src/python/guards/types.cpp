#include "python/guards/types.h"

#include <nanobind/stl/vector.h>

#include "python/tensors.h"

namespace kiln::python::guards {

Types::Types(const nb::object& rules, const Fields& fields)
    : api_(exchange_api(rules.attr("DLPACK_API"))),
      fields_(fields),
      requires_grad_(nb::steal(PyUnicode_InternFromString("requires_grad"))) {
  kept_.append(rules.attr("rule_for"));
  rule_for_ = kept_[0];
}

const Rule& Types::rule(PyTypeObject* type) {
  if (const auto found = rules_.find(type); found != rules_.end()) return found->second;
  const nb::handle object(reinterpret_cast<PyObject*>(type));
  const nb::object rule = rule_for_(object);
  kept_.append(object);
  kept_.append(rule);
  const auto or_null = [&](int k) { return rule[k].is_none() ? nullptr : rule[k].ptr(); };
  return rules_[type] = {static_cast<Form>(nb::cast<int>(rule[0])),
                         nb::cast<bool>(rule[1]),
                         nb::cast<bool>(rule[2]),
                         nb::cast<bool>(rule[3]),
                         or_null(4),
                         or_null(5),
                         nb::cast<std::vector<int>>(rule[6])};
}

bool Types::describe(PyObject* tensor, Tokens& tokens) const {
  const auto info = try_to_describe(api_, tensor);
  if (!info) return false;
  const bool requires_grad = nb::getattr(tensor, requires_grad_).is(Py_True);
  const bool is_conjugate = info->type.code == dlpack::TypeCode::kComplex &&
                            nb::handle(tensor).attr("is_conj")().is(Py_True);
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
