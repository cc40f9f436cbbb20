// Runs a package with one input of float32[rows, columns] in odd ways. For each, prints "same" or
// "other" beside a plain run's result, or the error. "alone" loads it without the host.
//
//   odd_inputs PACKAGE [alone]
#include <ATen/ops/randn.h>
#include <c10/core/StreamGuard.h>
#include <torch/library.h>

#include <cstdlib>
#include <future>
#include <iostream>
#include <kiln/torch.hpp>

TORCH_LIBRARY(from_cpp, library) {
  library.def(
      "shift(Tensor x, float by, int[] more) -> Tensor",
      [](const at::Tensor& x, double by, at::IntArrayRef more) { return x.add(by + more[1]); });
}

int main(int argc, char** argv) {
  const kiln::Model model(argv[1], argc > 2 ? nullptr : kiln::torch_host());
  const KilnPort& port = model.input(0);
  const at::Device device(port.device.device_type == kDLCUDA ? "cuda:0" : "cpu");
  const int64_t columns = port.least_sizes[1];
  const at::Tensor x = at::randn({8 * columns + 1}, device).slice(0, 1).view({8, columns});
  const auto run = [&](const at::Tensor& input) {
    return kiln::TorchRunner(model).run({input})[0].cpu();
  };
  const at::Tensor plain = run(x.clone());
  const auto attempt = [&](const char* name, const std::function<at::Tensor()>& body) {
    std::cout << name << ": ";
    try {
      std::cout << (body().allclose(plain, 1e-4, 1e-4) ? "same" : "other") << '\n';
    } catch (const std::runtime_error& error) {
      std::cout << error.what() << '\n';
    }
  };
  attempt("unaligned", [&] { return run(x); });
  attempt("strided", [&] { return run(x.t().contiguous().t()); });
  attempt("shifted", [&] { return run(x.add(1).square()); });
  attempt("repeated", [&] {
    // Later calls replay CUDA graphs, and must leave an earlier result alone.
    kiln::TorchRunner runner(model);
    std::vector<at::Tensor> results;
    for (int k = 0; k < 12; ++k) {
      runner.reset();
      results.push_back(runner.run({x.add(k - 9)})[0]);
    }
    return results[9].cpu();
  });
  attempt("dtype", [&] { return run(x.to(at::kDouble)); });
  attempt("rank", [&] { return run(x.flatten()); });
  if (!device.is_cuda()) return 0;
  attempt("device", [&] { return run(x.cpu()); });
  const auto on_own_stream = [&] {
    const c10::StreamGuard guard(c10::impl::VirtualGuardImpl(at::kCUDA).getNewStream(device));
    return run(x.clone());
  };
  attempt("streams", [&] {
    const bool has_one_thread = std::getenv("KILN_TEST_ONE_THREAD") != nullptr;
    auto other =
        std::async(has_one_thread ? std::launch::deferred : std::launch::async, on_own_stream);
    return on_own_stream().add(other.get()).div(2);
  });
}
