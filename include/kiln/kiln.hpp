// The C API with destructors and exceptions. It needs C++17.
#pragma once

#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "kiln/kiln.h"

namespace kiln {
inline namespace v1 {

struct FreeTensor {
  void operator()(DLManagedTensor* tensor) const { tensor->deleter(tensor); }
};

using Output = std::unique_ptr<DLManagedTensor, FreeTensor>;

inline void throw_if(KilnError* error) {
  const std::unique_ptr<KilnError, void (*)(KilnError*)> owned(error, kiln_error_free);
  if (owned) throw std::runtime_error(kiln_error_message(error));
}

inline Output copy_to(DLDevice device, const DLTensor& tensor, void* stream = nullptr) {
  DLManagedTensor* copy = nullptr;
  throw_if(kiln_tensor_copy(&tensor, device, stream, &copy));
  return Output(copy);
}

class Model {
 public:
  explicit Model(const std::string& path, const KilnHost* host = nullptr) {
    KilnModel* loaded = nullptr;
    throw_if(kiln_model_load(path.c_str(), host, &loaded));
    model_.reset(loaded, kiln_model_free);
  }

  Model(const std::string& path, const KilnHost* host, int cuda_index) {
    KilnModel* loaded = nullptr;
    throw_if(kiln_model_load_on_gpu(path.c_str(), host, cuda_index, &loaded));
    model_.reset(loaded, kiln_model_free);
  }

  size_t input_count() const { return kiln_model_input_count(get()); }
  size_t output_count() const { return kiln_model_output_count(get()); }
  const KilnPort& input(size_t position) const { return at(kiln_model_input(get(), position)); }
  const KilnPort& output(size_t position) const { return at(kiln_model_output(get(), position)); }
  const KilnModel* get() const { return model_.get(); }

  void load_weights(const std::string& path) {
    throw_if(kiln_model_load_weights(model_.get(), path.c_str()));
  }

  void set_weights(const std::map<std::string, DLTensor>& weights) {
    std::vector<const char*> names;
    std::vector<DLTensor> tensors;
    for (const auto& [name, tensor] : weights) {
      names.push_back(name.c_str());
      tensors.push_back(tensor);
    }
    throw_if(kiln_model_set_weights(model_.get(), names.data(), tensors.data(), names.size()));
  }

 private:
  static const KilnPort& at(const KilnPort* port) {
    if (port == nullptr) throw std::out_of_range("the model has no such input or output");
    return *port;
  }

  std::shared_ptr<KilnModel> model_;
};

class Instance {
 public:
  explicit Instance(const Model& model) : output_count_(model.output_count()) {
    KilnInstance* made = nullptr;
    throw_if(kiln_instance_create(model.get(), &made));
    instance_.reset(made);
  }

  std::vector<Output> run(const std::vector<DLTensor>& inputs, void* stream = nullptr) {
    std::vector<DLManagedTensor*> outputs(output_count_);
    throw_if(kiln_instance_run(instance_.get(), inputs.data(), inputs.size(), outputs.data(),
                               outputs.size(), stream));
    return {outputs.begin(), outputs.end()};
  }

  void reset(void* stream = nullptr) { throw_if(kiln_instance_reset(instance_.get(), stream)); }

 private:
  size_t output_count_;
  std::unique_ptr<KilnInstance, void (*)(KilnInstance*)> instance_{nullptr, kiln_instance_free};
};

}  // namespace v1
}  // namespace kiln
