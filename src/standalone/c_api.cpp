#include <algorithm>
#include <deque>

#include "base/error.h"
#include "base/files.h"
#include "kiln/kiln.h"
#include "package/placement.h"
#include "package/requirements.h"
#include "standalone/instance.h"
#include "standalone/safetensors.h"

using kiln::standalone::Instance;
using kiln::standalone::Model;
using kiln::standalone::Tensor;

struct KilnError {
  std::string message;
};

struct KilnModel {
  std::shared_ptr<Model> model;
  std::vector<KilnPort> inputs;
  std::vector<KilnPort> outputs;
  // What the ports point at.
  std::deque<std::string> descriptions;
  std::deque<std::vector<int64_t>> sizes;
};

struct KilnInstance : Instance {
  using Instance::Instance;
};

namespace {

// For when not even an error can be allocated.
KilnError out_of_memory{"out of memory"};

KilnError* new_error(const char* context, const char* message) noexcept {
  try {
    return new KilnError{context != nullptr ? kiln::cat(context, ": ", message) : message};
  } catch (...) {
    return &out_of_memory;
  }
}

template <typename Body>
KilnError* guarded(const Body& body, const char* context = nullptr) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return new_error(context, error.what());
  } catch (...) {
    return new_error(context, "unknown error");
  }
}

void require(const void* pointer, std::string_view name) {
  if (pointer == nullptr) kiln::fail(kiln::Fault::kInput, name, " is null");
}

KilnPort publish(const kiln::package::Port& port, KilnModel& owner) {
  std::vector<int64_t>& least = owner.sizes.emplace_back();
  std::vector<int64_t>& most = owner.sizes.emplace_back();
  for (const kiln::Expr size : port.sizes) {
    least.push_back(std::max<int64_t>(size->lo, 0));
    most.push_back(size->hi);
  }
  return {port.name.c_str(),
          owner.descriptions.emplace_back(describe(port)).c_str(),
          kiln::standalone::dl_type(port.type),
          kiln::standalone::dl_device(port.device),
          static_cast<int32_t>(least.size()),
          least.data(),
          most.data()};
}

void load(const char* path, const KilnHost* host, std::optional<int> cuda_index,
          KilnModel** model) {
  require(static_cast<const void*>(model), "model");
  *model = nullptr;
  require(path, "path");
  kiln::package::Package package = kiln::package::open(path);
  if (cuda_index) move_to_gpu(package, *cuda_index);
  auto made = std::make_unique<KilnModel>();
  made->model = std::make_shared<Model>(std::move(package));
  made->model->use_host(host);
  made->model->load_weights();
  for (const auto& port : made->model->package.inputs) made->inputs.push_back(publish(port, *made));
  for (const auto& port : made->model->package.outputs)
    made->outputs.push_back(publish(port, *made));
  *model = made.release();
}

}  // namespace

int kiln_api_version(void) { return KILN_API_VERSION; }

const char* kiln_error_message(const KilnError* error) {
  return error != nullptr ? error->message.c_str() : "";
}

void kiln_error_free(KilnError* error) {
  if (error != &out_of_memory) delete error;
}

KilnError* kiln_model_load(const char* path, const KilnHost* host, KilnModel** model) {
  return guarded([&] { load(path, host, std::nullopt, model); }, path);
}

KilnError* kiln_model_load_on_gpu(const char* path, const KilnHost* host, int cuda_index,
                                  KilnModel** model) {
  return guarded([&] { load(path, host, cuda_index, model); }, path);
}

void kiln_model_free(KilnModel* model) { delete model; }

KilnError* kiln_model_set_weights(KilnModel* model, const char* const* names,
                                  const DLTensor* tensors, size_t count) {
  return guarded([&] {
    require(model, "model");
    if (count != 0) require(static_cast<const void*>(names), "names");
    if (count != 0) require(tensors, "tensors");
    kiln::standalone::NamedTensors given;
    for (size_t k = 0; k < count; ++k) {
      require(names[k], "a name");
      given.names.emplace_back(names[k]);
      try {
        given.tensors.push_back(Tensor::over(tensors[k]));
      } catch (const kiln::Error& error) {
        kiln::fail(error.fault(), "the weight ", kiln::quoted(names[k]), ' ', error.what());
      }
    }
    model->model->replace_weights(given.names, given.tensors);
  });
}

KilnError* kiln_model_load_weights(KilnModel* model, const char* path) {
  const auto load = [&] {
    require(model, "model");
    require(path, "path");
    const std::string bytes = kiln::read_file(path);
    const auto [names, tensors] = kiln::standalone::parse_safetensors(bytes);
    model->model->replace_weights(names, tensors);
  };
  return guarded(load, path);
}

size_t kiln_model_input_count(const KilnModel* model) {
  return model != nullptr ? model->inputs.size() : 0;
}

size_t kiln_model_output_count(const KilnModel* model) {
  return model != nullptr ? model->outputs.size() : 0;
}

const KilnPort* kiln_model_input(const KilnModel* model, size_t position) {
  return position < kiln_model_input_count(model) ? &model->inputs[position] : nullptr;
}

const KilnPort* kiln_model_output(const KilnModel* model, size_t position) {
  return position < kiln_model_output_count(model) ? &model->outputs[position] : nullptr;
}

KilnError* kiln_instance_create(const KilnModel* model, KilnInstance** instance) {
  return guarded([&] {
    require(static_cast<const void*>(instance), "instance");
    *instance = nullptr;
    require(model, "model");
    *instance = new KilnInstance(model->model);
  });
}

void kiln_instance_free(KilnInstance* instance) { delete instance; }

KilnError* kiln_instance_reset(KilnInstance* instance, void* stream) {
  return guarded([&] {
    require(instance, "instance");
    instance->reset(stream);
  });
}

KilnError* kiln_instance_run(KilnInstance* instance, const DLTensor* inputs, size_t input_count,
                             DLManagedTensor** outputs, size_t output_count, void* stream) {
  return guarded([&] {
    if (output_count != 0) require(static_cast<const void*>(outputs), "outputs");
    std::fill_n(outputs, output_count, nullptr);
    require(instance, "instance");
    if (input_count != 0) require(inputs, "inputs");
    if (const size_t wanted = instance->model().package.outputs.size(); output_count != wanted)
      kiln::fail(kiln::Fault::kInput, "the model has ", wanted, " outputs, but there is room for ",
                 output_count);
    const auto results = instance->run({inputs, input_count}, stream);
    std::ranges::transform(results, outputs, &Tensor::lend);
  });
}

KilnError* kiln_tensor_copy(const DLTensor* tensor, DLDevice device, void* stream,
                            DLManagedTensor** copy) {
  const auto make = [&] {
    require(static_cast<const void*>(copy), "the place for its copy");
    *copy = nullptr;
    require(tensor, "it");
    DLTensor wanted = *tensor;
    wanted.device = device;
    const Tensor source = Tensor::over(*tensor);
    Tensor target = Tensor::over(wanted);
    target.allocate();
    transfer(target, source, stream);
    *copy = target.lend();
  };
  return guarded(make, "a tensor to copy");
}
