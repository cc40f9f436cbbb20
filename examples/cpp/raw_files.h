// The examples' tensors are files of raw, contiguous elements: FILE:SIZExSIZE...
#pragma once

#include <cstdint>
#include <fstream>
#include <iterator>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "kiln/dlpack.h"

struct RawTensor {
  RawTensor(const std::string& argument, DLDataType own_dtype) : dtype(own_dtype) {
    const size_t colon = argument.rfind(':');
    std::ifstream file(argument.substr(0, colon), std::ios::binary);
    if (colon == std::string::npos || !file)
      throw std::runtime_error("cannot read FILE:SIZES from " + argument);
    bytes.assign(std::istreambuf_iterator<char>(file), {});
    std::istringstream text(argument.substr(colon + 1));
    size_t wanted = dtype.bits / 8;
    for (std::string size; std::getline(text, size, 'x');)
      wanted *= sizes.emplace_back(std::stoll(size));
    if (bytes.size() != wanted)
      throw std::runtime_error(argument + " does not have that many elements");
  }

  DLTensor view() {
    return {bytes.data(),
            {kDLCPU, 0},
            static_cast<int32_t>(sizes.size()),
            dtype,
            sizes.data(),
            nullptr,
            0};
  }

  DLDataType dtype;
  std::vector<char> bytes;
  std::vector<int64_t> sizes;
};

// Of a tensor in the CPU's memory, whatever its strides.
inline void write_elements(std::ostream& out, const DLTensor& tensor, int dim = 0,
                           int64_t offset = 0) {
  if (dim == tensor.ndim) {
    out.write(
        static_cast<const char*>(tensor.data) + tensor.byte_offset + offset * tensor.dtype.bits / 8,
        tensor.dtype.bits / 8);
    return;
  }
  for (int64_t k = 0; k < tensor.shape[dim]; ++k)
    write_elements(out, tensor, dim + 1, offset + k * tensor.strides[dim]);
}
