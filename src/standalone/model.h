// A package that is ready to run.
#pragma once

#include <map>
#include <mutex>

#include "base/fork.h"
#include "kiln/kiln.h"
#include "runtime/scratch_pool.h"
#include "runtime/thread_pool.h"
#include "standalone/graph_memory.h"
#include "standalone/tensor.h"

namespace kiln::standalone {

struct Weights {
  // As the package numbers them. One that only foldings read has no memory any more, and a mutable
  // buffer has its first value, in the CPU's memory.
  std::vector<Tensor> stored;
  std::vector<Tensor> folded;
};

// What instances share.
class Model {
 public:
  // Its weights are yet to be loaded.
  explicit Model(package::Package opened);
  ~Model();

  // For the ops that only PyTorch can run. Throws if there are any that it lacks.
  void use_host(const KilnHost* given);
  // Takes the package's own, and so can be called once only.
  void load_weights();
  // Calls that are under way go on with the old ones, which stay in place after any error.
  void replace_weights(std::span<const std::string> names, std::span<const Tensor> tensors);
  std::shared_ptr<const Weights> weights();

  const package::Package package;
  const package::Build& build;
  const KilnHost* host = nullptr;
  std::map<std::pair<std::string, bool>, const void*> ops;  // by name, and whether it writes out
  Device gpu;                                               // that it uses, if any
  std::shared_ptr<ScratchPool> scratch = std::make_shared<ScratchPool>();
  PerProcess<ThreadPool> threads;
  int thread_count = ThreadPool::default_count();  // without a host
  std::mutex capturing;
  std::map<std::pair<Device, void*>, GraphMemory> graph_memory;  // by stream

 private:
  void fold_and_adopt(std::vector<Tensor> stored);

  ForkSafeMutex swapping_;
  std::shared_ptr<const Weights> weights_;
};

}  // namespace kiln::standalone
