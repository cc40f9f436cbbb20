// A model with mutable buffers of its own.
#pragma once

#include "runtime/executor.h"
#include "standalone/model.h"

namespace kiln::standalone {

class Instance {
 public:
  explicit Instance(std::shared_ptr<Model> model);

  const Model& model() const { return *model_; }
  void reset(void* stream);
  std::vector<Tensor> run(std::span<const DLTensor> inputs, void* stream);

 private:
  std::shared_ptr<Model> model_;
  PerProcess<std::mutex> turn_;
  std::map<int, Tensor> state_;                       // by the number of the weight
  std::vector<std::unique_ptr<Executor>> executors_;  // by variant
};

}  // namespace kiln::standalone
