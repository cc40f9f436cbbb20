#include "python/bind_program.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <ranges>

#include "base/error.h"
#include "plan/plan.h"
#include "python/compiled.h"

namespace kiln::python {
namespace {

namespace nb = nanobind;

const std::string& name_of(const Step& step) {
  return std::visit([](const auto& action) -> const std::string& { return action.name; },
                    step.action);
}

// Empty if that is not known.
std::string locate(const Compiled& compiled, int step, std::string_view message) {
  if (step < 0 || !compiled.locate) return "";
  return nb::cast<std::string>(compiled.locate(compiled.facts.notes.steps.at(step).sites, message));
}

// While PyTorch's profiler is on, each kernel runs inside a range with its name.
class ProfilerRanges {
 public:
  explicit ProfilerRanges(const Compiled& compiled) : compiled_(compiled) {}

  void operator()(int step) {
    if (range_) std::exchange(range_, {}).attr("__exit__")(nb::none(), nb::none(), nb::none());
    if (step < 0) return;
    const auto* launch = std::get_if<Launch>(&compiled_.program().steps[step].action);
    if (launch == nullptr) return;
    range_ = compiled_.profiler_range(launch->name);
    range_.attr("__enter__")();
  }

 private:
  const Compiled& compiled_;
  nb::object range_;
};

Executor::Outcome run_and_locate(Compiled& compiled, std::vector<HostValue> values,
                                 Executor::Progress progress) {
  try {
    return compiled.executor->run(std::move(values), progress);
  } catch (const Error& error) {
    const std::string place = locate(compiled, progress.step, error.what());
    throw Error(error.fault(), cat(error.what(), place.empty() ? "" : "\n", place));
  } catch (const nb::python_error& error) {
    const std::string place = locate(compiled, progress.step, "");
    if (!place.empty()) error.value().attr("add_note")(place);
    throw;
  }
}

Executor::Outcome run_observed(Compiled& compiled, std::vector<HostValue> values) {
  if (const nb::object on_step = compiled.on_step; on_step && !on_step.is_none())
    return run_and_locate(compiled, std::move(values), {.on_step = [&](int k) { on_step(k); }});
  if (!compiled.is_profiling || !compiled.is_profiling().is(Py_True))
    return run_and_locate(compiled, std::move(values), {});
  ProfilerRanges ranges(compiled);
  Executor::Outcome outcome =
      run_and_locate(compiled, std::move(values), {.on_step = std::ref(ranges)});
  ranges(-1);
  return outcome;
}

// Empties `arguments`, so that a tensor is freed as soon as the program is done with it. Gives the
// results, or the number of the step whose check failed.
nb::object run(Compiled& compiled, nb::list arguments) {
  std::vector<HostValue> values;
  values.reserve(arguments.size());
  for (const nb::handle argument : arguments)
    values.emplace_back(&compiled.executor->host(), argument.inc_ref().ptr());
  arguments.clear();
  const auto [results, missed_step] = run_observed(compiled, std::move(values));
  if (!results) return nb::int_(missed_step);
  compiled.runs->fetch_add(1, std::memory_order_relaxed);
  return nb::borrow(static_cast<PyObject*>(results.handle()));
}

// The name of each step but the last, and whether it is one of Kiln's kernels.
std::vector<std::pair<std::string, bool>> steps(const Compiled& compiled) {
  std::vector<std::pair<std::string, bool>> names;
  for (const Step& step : compiled.program().steps)
    names.emplace_back(name_of(step), std::holds_alternative<Launch>(step.action));
  names.pop_back();
  return names;
}

// By step: sites, CUDA index, bytes moved, operations, bytes alive, and what bars its capture.
nb::list notes(const Compiled& compiled) {
  const Program& program = compiled.program();
  const std::vector<int64_t> alive = plan::live_bytes(program);
  const std::vector<std::string_view> obstacles = plan::capture_obstacles(program);
  nb::list all;
  for (const auto& [sites, bytes, operations] : compiled.facts.notes.steps) {
    const size_t k = all.size();
    all.append(nb::make_tuple(sites, device_of(program, program.steps[k]).cuda_index, bytes,
                              operations, alive[k], obstacles[k]));
  }
  return all;
}

// Whether it can raise an error that depends on data. A GPU kernel's is never recovered from.
bool may_fail(const Step& step) {
  if (const auto* launch = std::get_if<Launch>(&step.action))
    return !launch->checks.empty() && !launch->device.is_cuda();
  const Call& call = std::get<Call>(step.action);
  return builtin::serves(call) ? call.name == builtin::kAssert
                               : !(call.name.empty() || call.borrows || call.mutates);
}

// For each argument: whether a step may fail from its first use on, and from its last use on.
std::vector<std::pair<bool, bool>> failures_after_uses(const Compiled& compiled) {
  const Program& program = compiled.program();
  std::map<int, std::pair<bool, bool>> by_buffer;
  bool fails_later = false;
  for (const Step& step : program.steps | std::views::reverse | std::views::drop(1)) {
    fails_later |= may_fail(step);
    for (const int id : step.operands)
      by_buffer.try_emplace(id, false, fails_later).first->second.first = fails_later;
  }
  std::vector<std::pair<bool, bool>> all;
  all.reserve(program.arguments.size());
  for (const int id : program.arguments) all.push_back(by_buffer[id]);
  return all;
}

// Each segment's steps, whether it can be captured, and why its last capture failed.
nb::list segments(const Compiled& compiled) {
  nb::list all;
  for (const auto& [begin, end, copier] : compiled.program().segments) {
    const SegmentGraphs* graphs = compiled.executor->graphs(all.size());
    all.append(
        nb::make_tuple(begin, end, copier.has_value(), graphs != nullptr ? graphs->failure() : ""));
  }
  return all;
}

}  // namespace

void bind_program(nb::module_& module) {
  nb::class_<Compiled>(module, "Program", nb::is_weak_referenceable())
      .def("run", run)
      .def("steps", steps)
      .def("notes", notes)
      .def("failures_after_uses", failures_after_uses)
      .def("segments", segments)
      .def(
          "observe", [](Compiled& self, nb::object on_step) { self.on_step = std::move(on_step); },
          nb::arg().none())
      .def("add_import",
           [](Compiled& self, double seconds, nb::object callback) {
             self.facts.seconds.emplace(self.facts.seconds.begin(), "import", seconds);
             self.locate = std::move(callback);
           })
      .def("__str__", [](const Compiled& self) { return print(self.program()); })
      .def_prop_ro("sources", [](const Compiled& self) { return self.facts.notes.sources; })
      .def_prop_ro("cache_warning", [](const Compiled& self) { return self.facts.cache_warning; })
      .def_prop_ro("kernels_compiled",
                   [](const Compiled& self) { return self.facts.kernels_compiled; })
      .def_prop_ro("kernels_reused", [](const Compiled& self) { return self.facts.kernels_reused; })
      .def_prop_ro("seconds", [](const Compiled& self) { return self.facts.seconds; });
}

}  // namespace kiln::python
