// Continues a prompt greedily, with a cache that grows. ../export_with_cache.py writes the
// packages: one that starts, and one that takes a step. A speech model is also given its features.
//
//   generate_with_cache start.kiln step.kiln NEW_TOKENS 504,3575,314 [FILE:SIZExSIZE...]
#include <iostream>
#include <kiln/kiln.hpp>
#include <map>
#include <sstream>

#include "raw_files.h"

namespace {

using Tokens = std::vector<int64_t>;
using Tensors = std::map<std::string, kiln::Output>;

constexpr DLDevice kCpu{kDLCPU, 0};

// Each input is the latest tensor of its name, and each output replaces that. Gives the next token.
int64_t advance(const kiln::Model& model, kiln::Instance& instance, Tensors& latest,
                Tokens unseen) {
  int64_t sizes[] = {1, static_cast<int64_t>(unseen.size())};
  latest["tokens"] = kiln::copy_to(model.input(0).device,
                                   {unseen.data(), kCpu, 2, {kDLInt, 64, 1}, sizes, nullptr, 0});
  std::vector<DLTensor> inputs(model.input_count());
  for (size_t k = 0; k < inputs.size(); ++k) inputs[k] = latest.at(model.input(k).name)->dl_tensor;
  std::vector<kiln::Output> outputs = instance.run(inputs);
  for (size_t k = 0; k < outputs.size(); ++k) latest[model.output(k).name] = std::move(outputs[k]);
  const kiln::Output token = kiln::copy_to(kCpu, latest.at("token")->dl_tensor);
  return *static_cast<const int64_t*>(token->dl_tensor.data);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 5)
    throw std::runtime_error(
        "usage: generate_with_cache START STEP NEW_TOKENS ID,ID... [FEATURES]");
  const kiln::Model start(argv[1]);
  const kiln::Model step(argv[2]);
  Tokens prompt;
  std::istringstream text(argv[4]);
  for (std::string token; std::getline(text, token, ',');) prompt.push_back(std::stoll(token));
  Tensors latest;
  if (argc > 5) {
    const KilnPort& port = start.input(1);
    latest[port.name] = kiln::copy_to(port.device, RawTensor(argv[5], port.dtype).view());
  }

  kiln::Instance starting(start);
  kiln::Instance stepping(step);
  int64_t token = advance(start, starting, latest, prompt);
  std::cout << token;
  for (int count = std::stoi(argv[3]); count > 1; --count) {
    token = advance(step, stepping, latest, {token});
    std::cout << ',' << token;
  }
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
