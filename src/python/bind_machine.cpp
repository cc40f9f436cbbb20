#include "python/bind_machine.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <bit>
#include <mutex>

#include "compile/disk_cache.h"
#include "loop/schedule.h"
#include "runtime/cuda_driver.h"
#include "targets/cuda/nvrtc.h"

namespace kiln::python {
namespace {

namespace nb = nanobind;

nb::bytes build_cubin(const std::string& source, int architecture, bool is_specific) {
  std::string cubin;
  {
    const nb::gil_scoped_release unlocked;
    cubin = cuda::compile_cuda(source, architecture, is_specific);
  }
  return nb::bytes(cubin.data(), cubin.size());
}

// Gives the entries, their bytes, and a warning or nothing.
nb::tuple survey_cache(std::string folder, bool removes) {
  DiskCache cache(std::move(folder), 1);
  const auto [entries, bytes] = cache.survey(removes);
  return nb::make_tuple(entries, bytes, cache.warning());
}

// Calls a generator's member function under its mutex, as PyTorch's kernels do.
std::pair<uint64_t, uint64_t> reserve_draws(uintptr_t function, uintptr_t generator,
                                            uintptr_t mutex, uint64_t count) {
  using Reserve = std::pair<uint64_t, uint64_t> (*)(uintptr_t, uint64_t);
  const std::scoped_lock lock(*std::bit_cast<std::mutex*>(mutex));
  return std::bit_cast<Reserve>(function)(generator, count);
}

// Parses, verifies and prints the fused kernels of a dump, whose buffers are those of `graph`.
std::string reprint_kernels(const std::string& graph, const std::string& kernels) {
  const std::unique_ptr<ir::Graph> values = ir::parse(graph);
  const loop::Schedule schedule = loop::parse(kernels, *values);
  loop::verify(schedule, *values);
  return print(schedule);
}

}  // namespace

void bind_machine(nb::module_& module) {
  module.def("new_stream", [](int index) {
    return reinterpret_cast<uintptr_t>(CudaDevice::get({index}).new_stream());
  });
  module.def("reserve_draws", reserve_draws);
  module.def("compile_cuda", build_cubin, nb::arg("source"), nb::arg("architecture"),
             nb::arg("is_specific") = false);
  module.def("identify_nvrtc", cuda::identify_nvrtc);
  module.def("reprint_kernels", reprint_kernels);
  module.def("survey_cache", survey_cache);
}

}  // namespace kiln::python
