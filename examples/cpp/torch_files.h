// The files of raw_files.h, as at::Tensor.
#pragma once

#include <ATen/DLConvertor.h>

#include <kiln/torch.hpp>

#include "raw_files.h"

// Each goes to the device that the model takes it on.
inline std::vector<at::Tensor> read_inputs(const kiln::Model& model, char** first, char** last) {
  std::vector<at::Tensor> inputs;
  for (; first != last; ++first) {
    const KilnPort& port = model.input(inputs.size());
    RawTensor file(*first, port.dtype);
    const at::Device device = port.device.device_type == kDLCUDA
                                  ? at::Device(at::kCUDA, port.device.device_id)
                                  : at::kCPU;
    inputs.push_back(at::from_blob(file.bytes.data(), file.sizes, at::toScalarType(port.dtype))
                         .clone()
                         .to(device));
  }
  return inputs;
}

inline void write_tensor(const std::string& path, const at::Tensor& tensor) {
  const at::Tensor dense = tensor.cpu().contiguous();
  std::ofstream file(path, std::ios::binary);
  file.write(static_cast<const char*>(dense.data_ptr()), dense.nbytes());
  if (!file.flush()) throw std::runtime_error("cannot write " + path);
}
