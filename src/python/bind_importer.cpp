// Converts Python's description of a graph into calls of the importer.
#include "python/bind_importer.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "aten/lowering.h"
#include "python/numbers.h"
#include "python/session.h"

namespace kiln::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;
using aten::Importer;
using Kind = Argument::Kind;

// Keeps its context alive, so that Python may hold it for as long as it likes.
struct Size {
  std::shared_ptr<sym::Context> context;
  Expr expr;
};

// It outlives the importer and its graph.
struct Sites {
  std::shared_ptr<const std::vector<aten::Site>> all;
};

Expr to_expr(sym::Context& context, nb::handle value) {
  return nb::isinstance<nb::int_>(value) ? context.constant(nb::cast<int64_t>(value))
                                         : nb::cast<const Size&>(value).expr;
}

Exprs to_exprs(sym::Context& context, nb::handle values) {
  Exprs result;
  for (const nb::handle value : values) result.push_back(to_expr(context, value));
  return result;
}

Argument to_argument(sym::Context& context, nb::handle value) {
  if (nb::isinstance<Argument>(value)) return nb::cast<Argument>(value);
  if (auto plain = plain_argument(context, value)) return std::move(*plain);
  if (!nb::isinstance<nb::list>(value))
    return {.kind = Kind::kInt, .expr = to_expr(context, value)};
  Argument list{.kind = Kind::kList};
  for (const nb::handle item : value) list.items.push_back(to_argument(context, item));
  return list;
}

// A type is (dtype, CUDA index, sizes, strides, offset), or the size that a number binds.
aten::TensorType to_type(sym::Context& context, nb::handle value) {
  if (!nb::isinstance<nb::tuple>(value)) return {.number = to_expr(context, value)};
  return {nb::cast<DType>(value[0]),
          {nb::cast<int>(value[1])},
          {to_exprs(context, value[2]), to_exprs(context, value[3]), to_expr(context, value[4])}};
}

Argument tensor_argument(int handle) { return {.kind = Kind::kTensor, .number = handle}; }

nb::list add_call(Importer& self, std::string name, int function, const nb::list& arguments,
                  const nb::list& results, bool has_effect, bool mutates, bool shares_memory,
                  bool may_lower) {
  sym::Context& context = self.graph().context();
  aten::ResultTypes types;
  for (const nb::handle type : results) {
    types.push_back(type.is_none() ? std::nullopt : std::optional(to_type(context, type)));
  }
  Call call{std::move(name), function, to_argument(context, arguments).items, has_effect, mutates};
  nb::list handles;
  for (const int handle : self.add_call(std::move(call), types, shares_memory, may_lower)) {
    handles.append(handle < 0 ? nb::none() : nb::cast(tensor_argument(handle)));
  }
  return handles;
}

// `resident_threads` is by CUDA index.
void make_importer(Importer* self, const Session& session, DType default_float, bool deterministic,
                   bool allows_tf32, bool convolves_in_tf32, bool saturates_float8,
                   const std::map<int, int64_t>& resident_threads, int lowered_sites) {
  std::map<Device, aten::Generator> generators;
  for (const auto& [index, threads] : resident_threads) generators[{index}] = {index, threads};
  const auto rules_for = [targets = session.compiler.targets()](Device device) {
    return targets.serving(device).rules(device);
  };
  new (self) Importer({default_float, deterministic, allows_tf32, convolves_in_tf32,
                       saturates_float8, rules_for, std::move(generators), lowered_sites});
}

// Each member has PyTorch's name for the type, so Python needs no list of its own.
void bind_dtype(nb::module_& module) {
  nb::enum_<DType> dtype(module, "DType");
  for (size_t row = 0; row < kDTypes.size(); ++row)
    dtype.value(std::string(kDTypes[row].torch_name).c_str(), static_cast<DType>(row));
  dtype.def_prop_ro("dlpack", [](DType self) {
    return std::pair(static_cast<int>(traits(self).encoding), bits_in(self));
  });
}

void bind_size(nb::module_& module) {
  nb::class_<Size> size(module, "Size", "A symbolic integer.");
  using Binary = Expr (*)(Expr, Expr);
  for (const auto& [name, combine] : {std::pair<const char*, Binary>{"add", sym::operator+},
                                      {"mul", sym::operator*},
                                      {"floor_div", sym::operator/},
                                      {"mod", sym::operator%},
                                      {"min", sym::min},
                                      {"max", sym::max}}) {
    size.def(name, [f = combine](const Size& a, const Size& b) {
      return Size{a.context, f(a.expr, b.expr)};
    });
  }
  size.def("__str__", [](const Size& self) { return cat(self.expr); });
  size.def("as_float",
           [](const Size& bits) { return Argument{.kind = Kind::kFloat, .expr = bits.expr}; });
  size.def("as_bool",
           [](const Size& value) { return Argument{.kind = Kind::kBool, .expr = value.expr}; });
}

}  // namespace

void bind_importer(nb::module_& module) {
  bind_dtype(module);
  bind_size(module);
  nb::class_<Argument>(module, "Argument",
                       "A tensor, or another argument that is not a plain Python value.")
      .def_static("constant",
                  [](int number) { return Argument{.kind = Kind::kObject, .number = number}; });
  nb::class_<Sites>(module, "Sites")
      .def("__len__", [](const Sites& self) { return self.all->size(); })
      .def("__getitem__", [](const Sites& self, size_t number) {
        const auto& [op, operands, place, refusal] = self.all->at(number);
        return nb::make_tuple(op, operands, place, refusal);
      });
  nb::class_<Importer>(module, "Importer")
      .def("__init__", make_importer, "compiler"_a, "default_float"_a, "deterministic"_a,
           "allows_tf32"_a, "convolves_in_tf32"_a, "saturates_float8"_a, "resident_threads"_a,
           "lowered_sites"_a)
      .def("constant_size",
           [](Importer& self, int64_t value) {
             return Size{self.graph().shared_context(), self.graph().context().constant(value)};
           })
      .def("new_size",
           [](Importer& self, int64_t lo, int64_t hi, int64_t hint) {
             return Size{self.graph().shared_context(),
                         self.graph().context().new_size(lo, hi, hint)};
           })
      .def("add_input",
           [](Importer& self, nb::handle type, bool stable) {
             return tensor_argument(self.add_input(to_type(self.graph().context(), type), stable));
           })
      .def("add_call", add_call, "name"_a, "function"_a, "arguments"_a, "results"_a,
           "has_effect"_a = false, "mutates"_a = false, "shares_memory"_a = false,
           "may_lower"_a = false)
      .def("finish",
           [](Importer& self, const nb::list& results) {
             self.finish(to_argument(self.graph().context(), results).items);
           })
      .def_prop_ro("is_all_on_host",
                   [](Importer& self) {
                     return std::ranges::all_of(self.graph().nodes(), [](const auto& node) {
                       return node->device.is_host();
                     });
                   })
      .def("set_place", &Importer::set_place)
      .def_prop_ro("sites", [](const Importer& self) { return Sites{self.sites()}; })
      .def_prop_ro("unfinished_site", [](Importer& self) { return self.graph().origin().site; });
  module.def("lowered_ops", [] { return aten::registry().names(); });
}

}  // namespace kiln::python
