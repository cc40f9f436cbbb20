// Matrix products on a GPU, straight through cuBLASLt. Their workspace is the plan's scratch
// memory.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "runtime/host.h"

namespace kiln {

// result = alpha * left * right + beta * addend, for matrices or batches of them. Each has a stride
// of one along its rows or its columns. The result and a whole addend are contiguous.
struct Product {
  TensorInfo left;
  TensorInfo right;
  TensorInfo addend;  // of rank 0 for none, and of rank 1 for a row that is added as it is
  TensorInfo result;
  TensorInfo workspace;
  float alpha = 1;
  float beta = 0;
  bool allows_tf32 = false;
};

// Remembers the algorithm for each geometry. Any number of threads may use one.
class GpuProducts {
 public:
  static bool is_available();

  explicit GpuProducts(Device device);
  GpuProducts(const GpuProducts&) = delete;
  GpuProducts& operator=(const GpuProducts&) = delete;
  ~GpuProducts();

  void enqueue(const Product& product, void* stream);

 private:
  class Recipe;

  Device device_;
  void* handle_;
  std::mutex mutex_;
  std::map<std::vector<int64_t>, std::unique_ptr<Recipe>> recipes_;
};

}  // namespace kiln
