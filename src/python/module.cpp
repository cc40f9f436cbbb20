// The extension module kiln._native.
#include <nanobind/stl/function.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/error.h"
#include "compile/compiler.h"
#include "compile/toolchain.h"
#include "python/bind_importer.h"
#include "python/bind_package.h"
#include "python/bind_recorder.h"
#include "python/compiled.h"
#include "python/guards/bind.h"
#include "python/profiler.h"
#include "python/python_host.h"
#include "runtime/executor.h"

namespace kiln::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

struct Session {
  Compiler compiler;
  std::weak_ptr<ScratchPool> scratch;  // lives as long as any program does
  std::shared_ptr<GraphCounts> graph_counts = std::make_shared<GraphCounts>();
  std::shared_ptr<std::atomic<int64_t>> runs = std::make_shared<std::atomic<int64_t>>();
};

Compiled compile(Session& session, ir::Graph& graph, bool is_prepared, int cpu_threads,
                 std::string dump_prefix, std::string cache_folder, int64_t cache_bytes,
                 int cpu_level, int gpu_architecture) {
  const nb::gil_scoped_release unlocked;
  return {.facts = session.compiler.compile(
              graph, {cpu_threads, std::move(dump_prefix), std::move(cache_folder), cache_bytes,
                      is_prepared, cpu_level, gpu_architecture})};
}

void load(Session& session, Compiled& compiled, const nb::object& services,
          const nb::list& constants, bool cuda_graphs) {
  std::shared_ptr<ScratchPool> scratch = session.scratch.lock();
  if (!scratch) session.scratch = scratch = std::make_shared<ScratchPool>();
  auto host = make_host(compiled.facts.program, services, constants);
  compiled.runs = session.runs;
  compiled.executor = std::make_unique<Executor>(
      LoadedProgram(std::move(compiled.facts.program), std::move(host), scratch),
      cuda_graphs ? session.graph_counts : nullptr);
}

// Empties `arguments`, so that a tensor is freed as soon as the program is done with it. Gives the
// results, or the number of the step whose check failed.
nb::object run(Compiled& compiled, nb::list arguments) {
  std::vector<HostValue> values;
  values.reserve(arguments.size());
  for (const nb::handle argument : arguments)
    values.emplace_back(&compiled.executor->host(), argument.inc_ref().ptr());
  arguments.clear();
  const auto [results, missed_step] = compiled.executor->run(std::move(values));
  if (!results) return nb::int_(missed_step);
  compiled.runs->fetch_add(1, std::memory_order_relaxed);
  return nb::borrow(static_cast<PyObject*>(results.handle()));
}

// The name of each step but the last, and whether it is one of Kiln's kernels.
std::vector<std::pair<std::string, bool>> steps(const Compiled& compiled) {
  std::vector<std::pair<std::string, bool>> names;
  for (const Step& step : compiled.program().steps) {
    names.emplace_back(std::visit([](const auto& action) { return action.name; }, step.action),
                       std::holds_alternative<Launch>(step.action));
  }
  names.pop_back();
  return names;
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

// The memory order of a result whose layout was left to Kiln; otherwise nothing.
std::vector<int> result_order(const Compiled& compiled, size_t position) {
  const Step& last = compiled.program().steps.back();
  const Argument& result = std::get<Call>(last.action).arguments.at(position);
  if (result.kind != Argument::Kind::kTensor || result.layout) return {};
  const Buffer& buffer = compiled.program().buffers[last.operands[result.number]];
  return buffer.sizes.size() == 4 && is_dense(buffer.sizes, buffer.strides)
             ? memory_order(buffer.strides)
             : std::vector<int>();
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    // Ctrl-C reaches the C compiler too, and should not be reported as its failure.
    if (PyErr_CheckSignals() != 0) return;
    const nb::object errors = nb::module_::import_("kiln._errors");
    const nb::object type =
        errors.attr(error.fault() == Fault::kIndex ? "KilnIndexError" : "KilnError");
    PyErr_SetString(type.ptr(), error.what());
  }
}

using Emulator =
    std::function<nb::bytes(const std::string&, const std::vector<std::pair<std::string, int>>&)>;

// Its runs count with those of `beside`.
void emulating_session(Session* self, const Emulator& emulator, const Session& beside) {
  new (self) Session{Compiler([emulator](const Unit& unit) {
    const nb::gil_scoped_acquire locked;
    const nb::bytes made = emulator(unit.source, unit.kernels);
    return std::string(made.c_str(), made.size());
  })};
  self->runs = beside.runs;
}

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): the macro's own parameter
NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  bind_importer(module);
  bind_recorder(module);
  bind_guards(module);
  bind_profiler(module);
  bind_package(module);
  nb::class_<Session>(module, "Compiler")
      .def(nb::init<>())
      .def("__init__", emulating_session, "emulator"_a, "beside"_a)
      .def_prop_ro("emulates_gpu", [](const Session& self) { return self.compiler.emulates_gpu(); })
      .def_prop_ro("counts",
                   [](const Session& self) {
                     const GraphCounts& counts = *self.graph_counts;
                     return nb::make_tuple(self.runs->load(), counts.segments.load(),
                                           counts.captures.load(), counts.replays.load());
                   })
      .def("compile", compile, "graph"_a, "is_prepared"_a, "cpu_threads"_a, "dump_prefix"_a,
           "cache_folder"_a, "cache_bytes"_a, "cpu_level"_a, "gpu_architecture"_a)
      .def("load", load, "program"_a, "services"_a, "constants"_a, "cuda_graphs"_a);

  nb::class_<Compiled>(module, "Program")
      .def("run", run)
      .def("steps", steps)
      .def("segments", segments)
      .def_prop_ro("cache_warning", [](const Compiled& self) { return self.facts.cache_warning; })
      .def("result_order", result_order)
      .def("__str__", [](const Compiled& self) { return print(self.program()); })
      .def_prop_ro("kernels_compiled",
                   [](const Compiled& self) { return self.facts.kernels_compiled; })
      .def_prop_ro("kernels_reused", [](const Compiled& self) { return self.facts.kernels_reused; })
      .def_prop_ro("seconds", [](const Compiled& self) { return self.facts.seconds; });
  module.def("new_stream", [](int index) {
    return reinterpret_cast<uintptr_t>(CudaDevice::get({index}).new_stream());
  });
  module.def("compile_cuda", [](const std::string& source, int architecture) {
    std::string cubin;
    {
      const nb::gil_scoped_release unlocked;
      cubin = compile_cuda(source, architecture);
    }
    return nb::bytes(cubin.data(), cubin.size());
  });
}

}  // namespace kiln::python
