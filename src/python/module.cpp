// The extension module kiln._native.
#include <nanobind/stl/function.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "base/error.h"
#include "python/bind_domain.h"
#include "python/bind_importer.h"
#include "python/bind_machine.h"
#include "python/bind_model.h"
#include "python/bind_package.h"
#include "python/bind_program.h"
#include "python/bind_recorder.h"
#include "python/bytecode/bind.h"
#include "python/compiled.h"
#include "python/guards/bind.h"
#include "python/observer.h"
#include "python/python_host.h"
#include "python/scopes.h"
#include "python/session.h"
#include "python/watched_tensors.h"
#include "targets/cpu/target.h"
#include "targets/cuda/target.h"

namespace kiln::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

// Gives the fields of Built, Part and Folding in kiln/_programs/compiler.py.
nb::tuple to_python(Compilation compilation) {
  nb::list parts;
  for (auto& [compiled, sources, pass, results, storing, folding] : compilation.parts) {
    nb::object folded = nb::none();
    if (folding)
      folded = nb::make_tuple(Compiled{.facts = std::move(folding->compiled)}, folding->weights,
                              folding->sources);
    parts.append(nb::make_tuple(Compiled{.facts = std::move(compiled)}, sources, pass, results,
                                storing, folded));
  }
  return nb::make_tuple(parts, compilation.is_read, compilation.saved_sizes,
                        compilation.saved_count);
}

nb::tuple compile(Session& session, aten::Importer& importer, bool is_inference,
                  bool is_for_package, bool freezes, int cpu_threads, int cpu_level,
                  int gpu_architecture, bool is_for_that_gpu_alone, int64_t bucket_bytes,
                  std::string dump_prefix, std::string cache_folder, int64_t cache_bytes,
                  passes::FoldedValues* folded, std::vector<int> weights) {
  Compilation compilation;
  {
    const nb::gil_scoped_release unlocked;
    compilation = session.compiler.compile(
        importer.graph(),
        {{is_inference, is_for_package, folded != nullptr && !folded->numbers.empty()},
         freezes,
         {cpu_threads, cpu_level, gpu_architecture, is_for_that_gpu_alone},
         bucket_bytes,
         std::move(dump_prefix),
         std::move(cache_folder),
         cache_bytes,
         folded,
         std::move(weights)});
  }
  for (auto& [site, why] : compilation.refusals)
    importer.sites()->at(site).refusal = std::move(why);
  return to_python(std::move(compilation));
}

void load(Session& session, Compiled& compiled, const nb::object& services,
          const nb::list& constants, bool cuda_graphs) {
  std::shared_ptr<ScratchPool> scratch = session.scratch.lock();
  if (!scratch) session.scratch = scratch = std::make_shared<ScratchPool>();
  auto host = make_host(compiled.facts.program, services, constants);
  compiled.runs = session.runs;
  const auto is_on_gpu = [](const Buffer& buffer) { return buffer.device.is_cuda(); };
  if (std::ranges::none_of(compiled.facts.program.buffers, is_on_gpu)) {
    compiled.is_profiling = services.attr("is_profiling");
    compiled.profiler_range = services.attr("profiler_range");
  }
  compiled.executor = std::make_unique<Executor>(
      LoadedProgram(std::move(compiled.facts.program), std::move(host), scratch),
      cuda_graphs ? session.graph_counts : nullptr);
}

const char* class_name(Fault fault) {
  if (fault == Fault::kIndex) return "KilnIndexError";
  return fault == Fault::kCannotBuild ? "CannotBuild" : "KilnError";
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    // Ctrl-C reaches the C compiler too, and should not be reported as its failure.
    if (PyErr_CheckSignals() != 0) return;
    const nb::object errors = nb::module_::import_("kiln._base.errors");
    // A compiler may have said anything, in any encoding.
    const nb::object message = nb::bytes(error.what()).attr("decode")("utf-8", "replace");
    PyErr_SetObject(errors.attr(class_name(error.fault())).ptr(), message.ptr());
  }
}

using Emulator =
    std::function<nb::bytes(const std::string&, const std::vector<std::pair<std::string, int>>&)>;

// Its runs count with those of `beside`.
void emulating_session(Session* self, const Emulator& emulator, const Session& beside,
                       int multiprocessors) {
  new (self) Session{Compiler({cuda::make_emulated_target(
      [emulator](const Unit& unit) {
        const nb::gil_scoped_acquire locked;
        const nb::bytes made = emulator(unit.source, unit.kernels);
        return std::string(made.c_str(), made.size());
      },
      multiprocessors)})};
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
  bind_bytecode(module);
  bind_observer(module);
  bind_scopes(module);
  bind_domain(module);
  bind_package(module);
  bind_model(module);
  bind_program(module);
  nb::enum_<passes::Storing>(module, "Storing")
      .value("WHOLE", passes::Storing::kWhole)
      .value("REPLACES_ELEMENTS", passes::Storing::kReplacesElements)
      .value("ADDS_TO_ELEMENTS", passes::Storing::kAddsToElements);
  nb::class_<passes::FoldedValues>(module, "FoldedValues")
      .def(nb::init<>())
      .def_prop_ro("count", [](const passes::FoldedValues& self) { return self.numbers.size(); });
  nb::class_<Session>(module, "Compiler")
      .def(nb::init<>())
      .def("__init__", emulating_session, "emulator"_a, "beside"_a, "multiprocessors"_a = 4)
      .def_static(
          "generating_products",
          [] {
            return new Session{Compiler({cpu::make_target(), cuda::make_generating_target()})};
          })
      .def_prop_ro("counts",
                   [](const Session& self) {
                     const GraphCounts& counts = *self.graph_counts;
                     return nb::make_tuple(self.runs->load(), counts.segments.load(),
                                           counts.captures.load(), counts.replays.load());
                   })
      .def("compile", compile, "importer"_a, "is_inference"_a, "is_for_package"_a, "freezes"_a,
           "cpu_threads"_a, "cpu_level"_a, "gpu_architecture"_a, "is_for_that_gpu_alone"_a,
           "bucket_bytes"_a, "dump_prefix"_a, "cache_folder"_a, "cache_bytes"_a, "folded"_a.none(),
           "weights"_a)
      .def("replay",
           [](Session& self, const nb::bytes& text) {
             return to_python(self.compiler.replay({text.c_str(), text.size()}));
           })
      .def("load", load, "program"_a, "services"_a, "constants"_a, "cuda_graphs"_a);

  bind_machine(module);
  bind_watched_tensors(module);
}

}  // namespace kiln::python
