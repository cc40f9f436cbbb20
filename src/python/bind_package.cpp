#include "python/bind_package.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "base/cpu_levels.h"
#include "package/package.h"
#include "python/compiled.h"

namespace kiln::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

using package::Package;
using package::Port;
using package::Source;

// DLPack's code and bits.
using Type = std::pair<int, int>;
// A name, a type, a CUDA index, and sizes as text.
using PortFacts = std::tuple<std::string, Type, int, std::vector<std::string>>;
// A kind, a number, a name, a type, and the address and length of the data.
using SourceFacts = std::tuple<Source::Kind, int, std::string, Type, uintptr_t, size_t>;

// Python keeps the memory alive.
std::string_view memory_at(uintptr_t address, size_t bytes) {
  return {std::bit_cast<const char*>(address), bytes};
}

std::vector<Port> to_ports(const std::vector<PortFacts>& all, sym::Context& context) {
  std::vector<Port> ports;
  for (const auto& [name, type, cuda_index, sizes] : all) {
    ports.push_back({name, {type.first, type.second}, {cuda_index}});
    for (const std::string& size : sizes) {
      Scanner in(size);
      ports.back().sizes.push_back(sym::parse(in, context));
    }
  }
  return ports;
}

void write_package(const std::string& path, const Compiled& compiled, int cpu_level,
                   int gpu_architecture, const std::vector<PortFacts>& inputs,
                   const std::vector<PortFacts>& outputs, const std::vector<SourceFacts>& sources,
                   const std::vector<std::pair<std::string, std::string>>& constants,
                   std::string structure) {
  const Program& program = compiled.program();
  Package package{.cpu_level = std::string(kCpuLevels.at(cpu_level - 1).name),
                  .gpu_architecture = gpu_architecture,
                  .inputs = to_ports(inputs, *program.context),
                  .outputs = to_ports(outputs, *program.context),
                  .structure = std::move(structure),
                  .program = program};
  for (const auto& [kind, number, name, type, address, bytes] : sources)
    package.sources.push_back(
        {kind, number, name, {type.first, type.second}, memory_at(address, bytes)});
  for (const auto& [kind, value] : constants) package.constants.push_back({kind, value});
  const nb::gil_scoped_release unlocked;
  package::write(package, path);
}

// A name, a description, a type, a CUDA index, and the example's sizes.
nb::list list_ports(const std::vector<Port>& ports) {
  nb::list all;
  for (const Port& port : ports) {
    std::vector<int64_t> sizes;
    sizes.reserve(port.sizes.size());
    for (const Expr size : port.sizes) sizes.push_back(size->hint);
    all.append(nb::make_tuple(port.name, describe(port), Type(port.type.code, port.type.bits),
                              port.device.cuda_index, sizes));
  }
  return all;
}

// As they are written, and then the CUDA index, the sizes and the strides of a weight. The number
// of a size is its position among those that check_inputs gives.
nb::list list_sources(const Package& package) {
  nb::list all;
  for (const Source& source : package.sources) {
    const Buffer& buffer = package.program.buffers[package.program.arguments[all.size()]];
    std::vector<int64_t> sizes;
    std::vector<int64_t> strides;
    for (size_t dim = 0; dim < buffer.sizes.size(); ++dim) {
      sizes.push_back(buffer.sizes[dim]->hint);
      strides.push_back(buffer.strides[dim]->hint);
    }
    all.append(nb::make_tuple(source.kind, buffer.number ? buffer.number->value : source.number,
                              source.name, Type(source.type.code, source.type.bits),
                              reinterpret_cast<uintptr_t>(source.data.data()), source.data.size(),
                              buffer.device.cuda_index, sizes, strides));
  }
  return all;
}

std::vector<int64_t> check_given(
    const Package& package,
    const std::vector<std::tuple<Type, int, std::vector<int64_t>>>& inputs) {
  std::vector<package::Given> given;
  given.reserve(inputs.size());
  for (const auto& [type, cuda_index, sizes] : inputs)
    given.push_back({{type.first, type.second}, {cuda_index}, sizes});
  return check_inputs(package, given);
}

}  // namespace

void bind_package(nb::module_& module) {
  nb::enum_<Source::Kind>(module, "SourceKind")
      .value("INPUT", Source::Kind::kInput)
      .value("WEIGHT", Source::Kind::kWeight)
      .value("STATE", Source::Kind::kState)
      .value("SIZE", Source::Kind::kSize);
  nb::class_<Package>(module, "Package")
      .def(
          "__init__",
          [](Package* self, const std::string& path) { new (self) Package(package::open(path)); },
          nb::call_guard<nb::gil_scoped_release>())
      .def_prop_ro("file",
                   [](const Package& self) {
                     return nb::ndarray<nb::pytorch, uint8_t>(self.file.get(), {self.file_bytes});
                   })
      .def_ro("file_bytes", &Package::file_bytes)
      .def_ro("cpu_level", &Package::cpu_level)
      .def_ro("gpu_architecture", &Package::gpu_architecture)
      .def_ro("structure", &Package::structure)
      .def_prop_ro("inputs", [](const Package& self) { return list_ports(self.inputs); })
      .def_prop_ro("outputs", [](const Package& self) { return list_ports(self.outputs); })
      .def_prop_ro("sources", list_sources)
      .def_prop_ro("constants",
                   [](const Package& self) {
                     nb::list all;
                     for (const auto& [kind, value] : self.constants)
                       all.append(nb::make_tuple(kind, value));
                     return all;
                   })
      .def_prop_ro("pytorch_ops", &Package::pytorch_ops)
      .def("check_machine", package::check_machine)
      .def("forget_gpu_weights", package::forget_gpu_weights)
      .def("check_inputs", check_given)
      .def("program",
           [](const Package& self) { return Compiled{.facts = {.program = self.program}}; });
  module.def("write_package", write_package);
  module.def("cpu_levels", [] {
    std::vector<std::string> names;
    names.reserve(kCpuLevels.size());
    for (const CpuLevel& level : kCpuLevels) names.emplace_back(level.name);
    return std::pair(names, detect_cpu_level());
  });
}

}  // namespace kiln::python
