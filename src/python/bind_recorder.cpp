// Describes the tensors and arguments of eager's ops to the recorder.
#include "python/bind_recorder.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <unordered_set>

#include "base/digest.h"
#include "capture/import.h"
#include "capture/recorder.h"
#include "python/numbers.h"
#include "python/symbolic_numbers.h"
#include "python/tensors.h"

namespace kiln::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;
using capture::Refusal;
using capture::Sighting;
using Kind = Argument::Kind;

bool is_sequence(nb::handle value) {
  return nb::isinstance<nb::list>(value) || nb::isinstance<nb::tuple>(value);
}

// What the recorder needs to know of an op, whatever its arguments.
struct OpTraits {
  std::string name;
  bool has_effect;
  bool shares_memory;
  bool may_lower;
  bool checks_sizes;
  bool is_optional;
  bool has_sizes_from_data;
  bool is_pointwise;
  bool waits;
};

class PythonRecorder {
 public:
  // `services` is the module kiln._programs.host.
  explicit PythonRecorder(const nb::object& services)
      : api_(exchange_api(services.attr("DLPACK_API"))),
        tensor_type_(services.attr("TENSOR_TYPES")[0]),
        parameter_type_(services.attr("TENSOR_TYPES")[1]),
        dispatches_itself_(services.attr("dispatches_itself")),
        symbolic_types_(services.attr("SYMBOLIC_TYPES")),
        storage_address_(services.attr("storage_address")),
        free_weak_reference_(services.attr("free_weak_reference")) {}
  PythonRecorder(const PythonRecorder&) = delete;
  PythonRecorder& operator=(const PythonRecorder&) = delete;
  ~PythonRecorder() {
    const nb::error_scope pending;  // It may be dropped while an exception is on its way.
    for (const int64_t address : pinned_)
      Py_XDECREF(PyObject_CallFunction(free_weak_reference_.ptr(), "L", address));
  }

  // Whether the results are only windows on storages that are known.
  bool are_views(nb::handle arguments, nb::handle results) {
    for_each_tensor(arguments, [&](nb::handle tensor) { core.meet(see(tensor)); });
    bool all = true;
    for_each_tensor(results, [&](nb::handle tensor) { all = all && core.covers(see(tensor)); });
    return all;
  }

  bool add(const OpTraits& op, nb::handle function, nb::handle arguments, nb::handle results,
           nb::handle targets, nb::handle oracle) {
    capture::Operation operation = operation_of(op, arguments);
    if (!oracle.is_none()) operation.oracle = [&] { return shapes_from(oracle()); };
    operation.call.function = constant(function);
    if (nb::isinstance<nb::int_>(results) || nb::isinstance<nb::float_>(results)) {
      operation.outcome = plain_argument(core.symbols().context(), results);
    } else if (!results.is_none()) {
      add_results(results, operation);
    }
    for (const nb::handle target : targets) operation.targets.push_back(see(target));
    const bool checks = core.add(operation);
    note_shapes(results, operation);
    if (const auto& outcome = operation.outcome; outcome && !outcome->expr.constant())
      shaped.append(nb::make_tuple(nb::none(), Number{following, outcome->kind, outcome->expr}));
    return checks;
  }

  void add_view(const OpTraits& op, nb::handle arguments, nb::handle results) {
    capture::Operation operation = operation_of(op, arguments);
    add_results(results, operation);
    core.add_view(operation);
    note_shapes(results, operation);
  }

  void finish_forward(const nb::list& results, const nb::list& numbers) {
    std::vector<Argument> arguments;
    for (const nb::handle node : numbers)
      arguments.push_back(argument_for(nb::cast<Number&>(node)));
    core.finish_forward(see_all(results), std::move(arguments));
  }

  Sighting see(nb::handle given) {
    const nb::handle shell = shell_of(given);
    const nb::object tensor = shell ? nb::object(shell[0]) : nb::borrow(given);
    Sighting sighting = describe(tensor);
    if (shell) {
      sighting.geometry = nb::cast<const SymbolicGeometry&>(shell[1]).geometry.map(
          [&](Expr e) { return core.symbols().known(e); });
    }
    const nb::int_ id(reinterpret_cast<uintptr_t>(tensor.ptr()));
    if (PyObject* is_stable = PyDict_GetItem(unmet.ptr(), id.ptr())) {
      core.add_input(sighting, is_stable == Py_True);
      inputs.append(tensor);
      PyDict_DelItem(unmet.ptr(), id.ptr());
    }
    return sighting;
  }

  std::vector<Sighting> see_all(const nb::list& tensors) {
    std::vector<Sighting> sightings;
    for (const nb::handle tensor : tensors) sightings.push_back(see(tensor));
    return sightings;
  }

  capture::Recorder core;
  // The ids of the tensors that become inputs when they are first seen, and whether each is stable.
  nb::dict unmet;
  nb::list inputs;
  nb::list constants;
  std::shared_ptr<Following> following = std::make_shared<Following>(core.trace());
  // By the id of each tensor whose sizes are symbolic: its plain twin, and its geometry.
  nb::dict shells;
  // The results that are to become such tensors, each with its geometry; or None and a number.
  nb::list shaped;

 private:
  nb::handle shell_of(nb::handle tensor) const {
    if (shells.empty()) return {};
    return PyDict_GetItem(shells.ptr(), nb::int_(reinterpret_cast<uintptr_t>(tensor.ptr())).ptr());
  }

  capture::Operation operation_of(const OpTraits& op, nb::handle arguments) {
    capture::Operation operation{
        .call = {.name = op.name, .has_effect = op.has_effect, .waits = op.waits},
        .shares_memory = op.shares_memory,
        .may_lower = op.may_lower,
        .is_optional = op.is_optional,
        .checks_sizes = op.checks_sizes,
        .has_sizes_from_data = op.has_sizes_from_data,
        .is_pointwise = op.is_pointwise};
    for (const nb::handle argument : arguments)
      operation.call.arguments.push_back(convert(argument, operation.operands));
    return operation;
  }

  std::vector<Shape> shapes_from(nb::handle lists) {
    std::vector<Shape> shapes;
    std::vector<Sighting> no_tensors;
    for (const nb::handle list : lists) {
      Shape& shape = shapes.emplace_back();
      for (const Argument& size : convert(list, no_tensors).items) shape.push_back(size.expr);
    }
    return shapes;
  }

  void note_shapes(nb::handle results, const capture::Operation& operation) {
    if (following->thread == 0) return;
    auto next = operation.results.begin();
    for_each_tensor(results, [&](nb::handle tensor) {
      while (!*next) ++next;
      const capture::Geometry& geometry = (*next++)->geometry;
      if (!geometry.is_constant() || shell_of(tensor))
        shaped.append(nb::make_tuple(tensor, SymbolicGeometry{following, geometry}));
    });
  }

  Argument argument_for(const Number& number) const {
    const bool is_followed = number.following == following && number.kind != Kind::kBool;
    return {.kind = number.kind,
            .expr = is_followed ? core.symbols().known(number.whole)
                                : core.symbols().context().constant(number.pin())};
  }

  bool is_symbolic(nb::handle value) const {
    return PyObject_IsSubclass(value.type().ptr(), symbolic_types_.ptr()) == 1;
  }

  bool is_tensor(nb::handle value) const {
    return PyType_IsSubtype(Py_TYPE(value.ptr()),
                            reinterpret_cast<PyTypeObject*>(tensor_type_.ptr())) != 0;
  }

  template <typename Visitor>
  void for_each_tensor(nb::handle value, const Visitor& visitor) const {
    if (is_tensor(value)) return visitor(value);
    if (!is_sequence(value)) return;
    for (const nb::handle item : value) for_each_tensor(item, visitor);
  }

  Sighting describe(nb::handle tensor) {
    if (!tensor.type().is(tensor_type_) && !tensor.type().is(parameter_type_) &&
        dispatches_itself_(tensor).is(Py_True))
      throw Refusal(cat("it uses the tensor subclass ", nb::type_name(tensor.type()).c_str()));
    const auto raw = try_to_describe(api_, tensor.ptr());
    if (!raw || tensor.attr("is_neg")().is(Py_True))
      throw Refusal("it uses a tensor that is not plain memory on a CPU or an NVIDIA GPU");
    const TensorInfo info = tensor_info(*raw);
    const auto address = nb::cast<int64_t>(storage_address_(tensor));
    // A weak reference keeps the address from being reused, and lets the memory go.
    if (pinned_.insert(address).second) tensor.attr("untyped_storage")().attr("_weak_ref")();
    const bool is_conjugate =
        raw->type.code == dlpack::TypeCode::kComplex && tensor.attr("is_conj")().is(Py_True);
    const int64_t excess = info.device.is_cuda() ? reinterpret_cast<intptr_t>(info.data) % 16 : 0;
    sym::Context& context = core.symbols().context();
    return {address,
            static_cast<int>(raw->type.code) << 9 | raw->type.bits << 1 | (is_conjugate ? 1 : 0),
            info.dtype,
            info.device,
            {{context.constants(info.sizes), context.constants(info.strides),
              context.constant(nb::cast<int64_t>(tensor.attr("storage_offset")()))}},
            excess * 8 / raw->type.bits};
  }

  int constant(nb::handle value) {
    const auto [entry, is_new] = numbers_.try_emplace(value.ptr(), constants.size());
    if (is_new) constants.append(value);
    return entry->second;
  }

  Argument convert(nb::handle value, std::vector<Sighting>& operands) {
    if (auto plain = plain_argument(core.symbols().context(), value)) return std::move(*plain);
    if (is_tensor(value)) {
      operands.push_back(see(value));
      return {.kind = Kind::kTensor, .number = static_cast<int>(operands.size()) - 1};
    }
    if (following->thread != 0 && is_symbolic(value))
      return argument_for(nb::cast<const Number&>(value.attr("node")));
    if (!is_sequence(value)) return {.kind = Kind::kObject, .number = constant(value)};
    Argument list{.kind = Kind::kList};
    for (const nb::handle item : value) list.items.push_back(convert(item, operands));
    return list;
  }

  void add_results(nb::handle value, capture::Operation& operation) {
    if (is_sequence(value)) {
      for (const nb::handle item : value) add_results(item, operation);
    } else if (is_tensor(value)) {
      const nb::handle shell = shell_of(value);
      operation.results.emplace_back(describe(shell ? nb::object(shell[0]) : nb::borrow(value)));
    } else if (value.is_none() || operation.call.name.starts_with("aten._scaled_dot_product")) {
      // The numbers that attention returns only repeat its operands' sizes.
      operation.results.emplace_back();
    } else {
      throw Refusal(cat(operation.call.name, " returns a Python object that Kiln cannot check"));
    }
  }

  const dlpack::ExchangeApi& api_;
  nb::object tensor_type_;
  nb::object parameter_type_;
  nb::object dispatches_itself_;
  nb::object symbolic_types_;
  nb::object storage_address_;
  nb::object free_weak_reference_;
  std::unordered_set<int64_t> pinned_;
  std::unordered_map<PyObject*, int> numbers_;
};

// Gives the feeds and the domain.
nb::tuple import_traces(
    aten::Importer& importer,
    const std::vector<std::tuple<std::shared_ptr<capture::Trace>, int, int, bool>>& traces,
    bool is_for_package) {
  std::vector<capture::Recorded> recorded;
  recorded.reserve(traces.size());
  for (const auto& [trace, first_constant, first_place, skips_backward] : traces)
    recorded.push_back({trace, first_constant, first_place, skips_backward});
  capture::Imported imported = capture::import_traces(recorded, importer, is_for_package);
  return nb::make_tuple(std::move(imported.feeds), std::move(imported.domain));
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Refusal& refusal) {
    const nb::object type = nb::module_::import_("kiln._base.errors").attr("Refusal");
    PyErr_SetObject(type.ptr(), type(refusal.what(), refusal.untraced()).ptr());
  }
}

}  // namespace

void bind_recorder(nb::module_& module) {
  using capture::Feed;
  using capture::Provenance;
  nb::register_exception_translator(translate);
  nb::enum_<Provenance>(module, "Provenance")
      .value("INPUT", Provenance::kInput)
      .value("LITERAL", Provenance::kLiteral)
      .value("TANGENT", Provenance::kTangent)
      .value("NUMBER", Provenance::kNumber);
  bind_symbolic_numbers(module);
  nb::class_<Feed>(module, "Feed")
      .def_ro("provenance", &Feed::provenance)
      .def_ro("trace", &Feed::trace)
      .def_ro("number", &Feed::number)
      .def_ro("span", &Feed::span)
      .def_ro("is_written", &Feed::is_written)
      .def_ro("reaches_outside", &Feed::reaches_outside);
  nb::class_<OpTraits>(module, "OpTraits")
      .def(nb::init<std::string, bool, bool, bool, bool, bool, bool, bool, bool>(), "name"_a,
           "has_effect"_a = false, "shares_memory"_a = false, "may_lower"_a = true,
           "checks_sizes"_a = false, "is_optional"_a = false, "has_sizes_from_data"_a = false,
           "is_pointwise"_a = false, "waits"_a = false);
  nb::class_<capture::Trace>(module, "Trace")
      .def("domain", [](const capture::Trace& self) { return self.symbols.domain(); })
      .def("digest", [](const capture::Trace& self, size_t phases) {
        return digest(print(self, std::min(phases, self.phases.size())));
      });
  nb::class_<PythonRecorder>(module, "Recorder")
      .def(nb::init<const nb::object&>())
      .def_ro("unmet", &PythonRecorder::unmet)
      .def_ro("inputs", &PythonRecorder::inputs)
      .def_ro("constants", &PythonRecorder::constants)
      .def_prop_ro("trace", [](PythonRecorder& self) { return self.core.trace(); })
      .def_prop_ro("untraced_count",
                   [](PythonRecorder& self) { return self.core.untraced_count(); })
      .def("set_place", [](PythonRecorder& self, int place) { self.core.set_place(place); })
      .def_ro("following", &PythonRecorder::following)
      .def_ro("shells", &PythonRecorder::shells)
      .def_ro("shaped", &PythonRecorder::shaped)
      .def("follow_symbols", [](PythonRecorder& self, bool numbers,
                                bool sizes) { self.core.follow_symbols(numbers, sizes); })
      .def("add_view", &PythonRecorder::add_view)
      .def("are_views", &PythonRecorder::are_views)
      .def("add", &PythonRecorder::add, "op"_a, "function"_a, "arguments"_a, "results"_a.none(),
           "targets"_a, "oracle"_a.none() = nb::none())
      .def("add_outsider",
           [](PythonRecorder& self, nb::handle tensor, Provenance provenance, int number) {
             self.core.add_outsider(self.see(tensor), provenance, number);
           })
      .def("add_gradient", [](PythonRecorder& self, int number,
                              nb::handle part) { self.core.add_gradient(number, self.see(part)); })
      .def("finish_backward", [](PythonRecorder& self) { return self.core.finish_backward(); })
      .def("input_under", [](PythonRecorder& self,
                             nb::handle tensor) { return self.core.input_under(self.see(tensor)); })
      .def("inputs_behind",
           [](PythonRecorder& self, const nb::list& tensors) {
             return self.core.inputs_behind(self.see_all(tensors));
           })
      .def("finish_forward", &PythonRecorder::finish_forward);
  module.def("import_traces", import_traces, "importer"_a, "traces"_a, "is_for_package"_a = false);
}

}  // namespace kiln::python
