// Does what examples/cpp/run_alone.cpp does, with a package of AOTInductor's.
#include <ATen/ops/from_blob.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <deque>

#include "typed_files.h"

int main(int argc, char** argv) {
  torch::inductor::AOTIModelPackageLoader model(argv[1]);
  std::deque<RawTensor> files;
  std::vector<at::Tensor> inputs;
  for (int k = 3; k < argc; ++k) {
    RawTensor& file = files.emplace_back(read_typed(argv[k]));
    const at::ScalarType type = file.dtype.bits == 64 ? at::kLong : at::kFloat;
    inputs.push_back(at::from_blob(file.bytes.data(), file.sizes, type).clone());
  }
  const at::Tensor output = model.run(inputs)[0].contiguous();
  std::ofstream(std::string(argv[2]) + "/output.bin", std::ios::binary)
      .write(static_cast<const char*>(output.data_ptr()), output.nbytes());
}
