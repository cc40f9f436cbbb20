// Runs any package, on at::Tensor, with libtorch for the ops that are not Kiln's own.
//
//   run_with_torch model.kiln OUTPUT_FOLDER x.bin:8x6 ...
#include <iostream>
#include <kiln/torch.hpp>

#include "torch_files.h"

int main(int argc, char** argv) try {
  if (argc < 3)
    throw std::runtime_error("usage: run_with_torch PACKAGE OUTPUT_FOLDER FILE:SIZES...");
  kiln::TorchRunner runner(argv[1]);
  const std::vector<at::Tensor> outputs =
      runner.run(read_inputs(runner.model(), argv + 3, argv + argc));
  for (size_t k = 0; k < outputs.size(); ++k)
    write_tensor(std::string(argv[2]) + '/' + runner.model().output(k).name + ".bin", outputs[k]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
