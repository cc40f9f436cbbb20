// Runs FOLDER/model.kiln, and AOTInductor's FOLDER/model.pt2 if it is there. For each, writes the
// first output to FOLDER/NAME.bin, and prints the name and the median milliseconds.
//
//   race FOLDER x.bin:8x6 ...
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <iostream>
#include <map>

#include "torch_files.h"

namespace {

using Run = std::function<at::Tensor()>;

double milliseconds(const Run& run, int repeats) {
  const auto start = std::chrono::steady_clock::now();
  for (int k = 1; k < repeats; ++k) run();
  run().flatten().select(0, 0).item();  // waits for a GPU
  const std::chrono::duration<double, std::milli> taken = std::chrono::steady_clock::now() - start;
  return taken.count() / repeats;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 3) throw std::runtime_error("usage: race FOLDER FILE:SIZES...");
  const std::string folder = argv[1];
  kiln::TorchRunner ours(folder + "/model.kiln");
  const std::vector<at::Tensor> inputs = read_inputs(ours.model(), argv + 2, argv + argc);
  std::map<std::string, Run> runners{{"kiln", [&] { return ours.run(inputs)[0]; }}};
  std::optional<torch::inductor::AOTIModelPackageLoader> theirs;
  if (std::filesystem::exists(folder + "/model.pt2")) {
    theirs.emplace(folder + "/model.pt2");
    runners["inductor"] = [&] { return theirs->run(inputs)[0]; };
  }
  for (const auto& [name, run] : runners) {
    milliseconds(run, 3);
    write_tensor(folder + '/' + name + ".bin", run());
  }
  std::map<std::string, std::array<double, 9>> rounds;
  for (size_t round = 0; round < 9; ++round) {
    for (const auto& [name, run] : runners)
      rounds[name][round] = milliseconds(run, inputs[0].is_cuda() ? 10 : 1);
  }
  for (auto& [name, times] : rounds) {
    std::ranges::sort(times);
    std::cout << name << ' ' << times[times.size() / 2] << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
