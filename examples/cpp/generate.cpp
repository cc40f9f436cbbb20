// Continues each prompt greedily, on a thread and an instance of its own. The instances share the
// weights, and each has its own KV cache. ../export_generator.py writes the package.
//
//   generate generator.kiln NEW_TOKENS 504,3575,314 ...
#include <cstdint>
#include <future>
#include <iostream>
#include <kiln/kiln.hpp>
#include <sstream>

namespace {

using Tokens = std::vector<int64_t>;

constexpr DLDevice kCpu{kDLCPU, 0};

int64_t next_token(kiln::Instance& instance, DLDevice device, int64_t* unseen, int64_t count) {
  int64_t sizes[] = {1, count};
  const auto input = kiln::copy_to(device, {unseen, kCpu, 2, {kDLInt, 64, 1}, sizes, nullptr, 0});
  const auto token = kiln::copy_to(kCpu, instance.run({input->dl_tensor})[0]->dl_tensor);
  return *static_cast<const int64_t*>(token->dl_tensor.data);
}

// The first call takes the whole prompt, and each later one the token before it.
Tokens generate(const kiln::Model& model, Tokens tokens, int count) {
  kiln::Instance instance(model);
  for (size_t seen = 0; count > 0; --count) {
    const int64_t token =
        next_token(instance, model.input(0).device, tokens.data() + seen, tokens.size() - seen);
    seen = tokens.size();
    tokens.push_back(token);
  }
  return tokens;
}

Tokens parse(const std::string& text) {
  Tokens tokens;
  std::istringstream in(text);
  for (std::string token; std::getline(in, token, ',');) tokens.push_back(std::stoll(token));
  return tokens;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 4) throw std::runtime_error("usage: generate PACKAGE NEW_TOKENS ID,ID...");
  const kiln::Model model(argv[1]);
  std::vector<std::future<Tokens>> jobs;
  for (int k = 3; k < argc; ++k)
    jobs.push_back(
        std::async(std::launch::async, generate, model, parse(argv[k]), std::stoi(argv[2])));
  for (std::future<Tokens>& job : jobs) {
    const char* separator = "";
    for (const int64_t token : job.get()) {
      std::cout << separator << token;
      separator = ",";
    }
    std::cout << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
