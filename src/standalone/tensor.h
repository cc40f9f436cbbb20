// Tensors without PyTorch.
#pragma once

#include <memory>
#include <vector>

#include "kiln/dlpack.h"
#include "package/package.h"

namespace kiln::standalone {

struct Tensor {
  std::shared_ptr<const void> owner;  // null for memory that is only borrowed
  void* data = nullptr;
  package::ElementType type;
  Device device;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;

  // Borrows the memory. Throws, saying what is wrong, if the description makes no sense.
  static Tensor over(const DLTensor& tensor);
  static Tensor adopt(DLManagedTensor* tensor);
  // Allocates memory for the type, sizes and strides that it has. By default, a GPU's is lasting.
  void allocate(const std::function<std::shared_ptr<void>(int64_t bytes)>& on_gpu = {});

  TensorInfo info() const;
  // From its first element to its last.
  int64_t bytes() const;
  // It shares the memory.
  DLManagedTensor* lend() const;
};

package::ElementType element_type(DType dtype);
DLDevice dl_device(Device device);
DLDataType dl_type(package::ElementType type);

// Between tensors that differ only in their strides. A GPU's go through the CPU's memory.
void copy(const Tensor& to, const Tensor& from, void* stream);
// Between tensors that differ only in their devices.
void transfer(const Tensor& to, const Tensor& from, void* stream);
void upload(const Tensor& to, std::string_view bytes, void* stream);

}  // namespace kiln::standalone
