// Runs a package with nothing but libkiln_runtime.
//
//   run_alone model.kiln OUTPUT_FOLDER x.bin:8x6 ...
#include <iostream>
#include <kiln/kiln.hpp>

#include "raw_files.h"

int main(int argc, char** argv) try {
  if (argc < 3) throw std::runtime_error("usage: run_alone PACKAGE OUTPUT_FOLDER FILE:SIZES...");
  const kiln::Model model(argv[1]);
  std::vector<kiln::Output> placed;
  std::vector<DLTensor> inputs;
  for (int k = 3; k < argc; ++k) {
    const KilnPort& port = model.input(k - 3);
    placed.push_back(kiln::copy_to(port.device, RawTensor(argv[k], port.dtype).view()));
    inputs.push_back(placed.back()->dl_tensor);
  }

  const std::vector<kiln::Output> outputs = kiln::Instance(model).run(inputs);

  for (size_t k = 0; k < outputs.size(); ++k) {
    std::ofstream file(std::string(argv[2]) + '/' + model.output(k).name + ".bin",
                       std::ios::binary);
    write_elements(file, kiln::copy_to({kDLCPU, 0}, outputs[k]->dl_tensor)->dl_tensor);
    if (!file.flush()) throw std::runtime_error(std::string("cannot write to ") + argv[2]);
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
