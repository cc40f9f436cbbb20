#include "python/bind_model.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "base/files.h"
#include "package/requirements.h"
#include "python/compiled.h"
#include "standalone/instance.h"
#include "standalone/safetensors.h"

namespace kiln::python {
namespace {

namespace nb = nanobind;

using standalone::Instance;
using standalone::Model;
using standalone::Tensor;
using Array = nb::ndarray<nb::ro>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

DLTensor describe(const Array& array) {
  const nb::dlpack::dtype type = array.dtype();
  return {const_cast<void*>(array.data()),
          {static_cast<DLDeviceType>(array.device_type()), array.device_id()},
          static_cast<int32_t>(array.ndim()),
          {type.code, type.bits, type.lanes},
          const_cast<int64_t*>(array.shape_ptr()),
          const_cast<int64_t*>(array.stride_ptr()),
          0};
}

// It shares the memory. A tensor without any becomes None.
template <typename Framework>
nb::list share(const std::vector<Tensor>& tensors) {
  nb::list arrays;
  for (const Tensor& tensor : tensors) {
    if (tensor.data == nullptr) {
      arrays.append(nb::none());
      continue;
    }
    const nb::capsule owner(new Tensor(tensor),
                            [](void* own) noexcept { delete static_cast<Tensor*>(own); });
    const std::vector<size_t> sizes(tensor.sizes.begin(), tensor.sizes.end());
    const DLDataType type = standalone::dl_type(tensor.type);
    const DLDevice device = standalone::dl_device(tensor.device);
    arrays.append(nb::ndarray<Framework>(tensor.data, sizes.size(), sizes.data(), owner,
                                         tensor.strides.data(), {type.code, type.bits, 1},
                                         device.device_type, device.device_id));
  }
  return arrays;
}

void replace_weights(Model& self, const std::vector<std::string>& names,
                     const std::vector<Array>& arrays) {
  std::vector<Tensor> tensors;
  tensors.reserve(arrays.size());
  for (const Array& array : arrays) tensors.push_back(Tensor::over(describe(array)));
  const nb::gil_scoped_release unlocked;
  self.replace_weights(names, tensors);
}

void read_weights(Model& self, const std::string& path) {
  const std::string bytes = read_file(path);
  const auto [names, tensors] = standalone::parse_safetensors(bytes);
  self.replace_weights(names, tensors);
}

// The program of each, its sources and its constants.
nb::list list_variants(const Model& model) {
  nb::list all;
  for (const auto& [domain, routine, constants] : model.build.variants) {
    nb::list sources;
    nb::list spelled;
    for (const auto& [kind, number] : routine.sources) sources.append(nb::make_tuple(kind, number));
    for (const auto& [kind, value] : constants) spelled.append(nb::make_tuple(kind, value));
    all.append(nb::make_tuple(Compiled{.facts = {.program = routine.program}}, sources, spelled));
  }
  return all;
}

// Each input has DLPack's code and bits, a CUDA index and sizes.
nb::tuple choose_variant(
    const Model& self,
    const std::vector<std::tuple<std::pair<int, int>, int, std::vector<int64_t>>>& inputs) {
  std::vector<package::Given> given;
  given.reserve(inputs.size());
  for (const auto& [type, cuda_index, sizes] : inputs)
    given.push_back({{type.first, type.second}, {cuda_index}, sizes});
  const package::Choice choice = package::choose_variant(self.package, self.build, given);
  return nb::make_tuple(choice.variant, choice.numbers, choice.sizes);
}

nb::list run(Instance& self, const std::vector<Array>& arrays) {
  std::vector<DLTensor> inputs;
  inputs.reserve(arrays.size());
  for (const Array& array : arrays) inputs.push_back(describe(array));
  std::vector<Tensor> outputs;
  {
    const nb::gil_scoped_release unlocked;
    outputs = self.run(inputs, nullptr);
  }
  return share<nb::numpy>(outputs);
}

}  // namespace

void bind_model(nb::module_& module) {
  nb::class_<Model>(module, "Model")
      .def(nb::init<package::Package>())
      .def_prop_ro("pytorch_ops", [](const Model& self) { return pytorch_ops(self.build); })
      .def_prop_ro("uses_gpu", [](const Model& self) { return self.gpu.is_cuda(); })
      .def("load_weights", &Model::load_weights, Unlocked())
      .def("replace_weights", replace_weights)
      .def("read_weights", read_weights, Unlocked())
      .def("weights_for_pytorch",
           [](Model& self) {
             const auto weights = self.weights();
             return nb::make_tuple(share<nb::pytorch>(weights->stored),
                                   share<nb::pytorch>(weights->folded));
           })
      .def("variants", list_variants)
      .def("choose_variant", choose_variant);
  nb::class_<Instance>(module, "Instance")
      .def(nb::init<std::shared_ptr<Model>>())
      .def(
          "reset", [](Instance& self) { self.reset(nullptr); }, Unlocked())
      .def("run", run);
}

}  // namespace kiln::python
