// For programs that have libtorch. Link the CMake target kiln::torch.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/dlpack.h>

#include "kiln/kiln.hpp"

namespace kiln {
inline namespace v1 {

// Runs any op that is registered with the dispatcher, custom ops included.
const KilnHost* torch_host();

// An instance over at::Tensor, which works on PyTorch's current stream.
class TorchRunner {
 public:
  explicit TorchRunner(const std::string& path) : TorchRunner(Model(path, torch_host())) {}
  explicit TorchRunner(const Model& model) : model_(model), instance_(model) {}

  std::vector<at::Tensor> run(const std::vector<at::Tensor>& inputs);
  void reset();
  const Model& model() const { return model_; }

 private:
  void* stream() const;

  Model model_;
  Instance instance_;
};

}  // namespace v1
}  // namespace kiln
