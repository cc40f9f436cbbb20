// A package that is ready to run, and its instances.
#pragma once

#include <map>
#include <mutex>

#include "base/fork.h"
#include "kiln/kiln.h"
#include "runtime/executor.h"
#include "runtime/thread_pool.h"
#include "standalone/graph_memory.h"
#include "standalone/tensor.h"

namespace kiln::standalone {

// What instances share.
struct Model {
  Model(const std::string& path, const KilnHost* given_host);
  ~Model();

  package::Package package;
  const KilnHost* host;
  std::map<std::pair<std::string, bool>, const void*> ops;  // by name, and whether it writes out
  std::vector<Tensor> weights;                              // by argument; state has no memory here
  Device gpu;                                               // that it uses, if any
  std::shared_ptr<ScratchPool> scratch = std::make_shared<ScratchPool>();
  PerProcess<ThreadPool> threads;
  int thread_count = ThreadPool::default_count();  // without a host
  std::mutex capturing;
  std::map<std::pair<Device, void*>, GraphMemory> graph_memory;  // by stream
};

class NativeHost;

class Instance {
 public:
  explicit Instance(std::shared_ptr<Model> model);

  const Model& model() const { return *model_; }
  void reset(void* stream);
  std::vector<Tensor> run(std::span<const DLTensor> inputs, void* stream);

 private:
  std::shared_ptr<Model> model_;
  PerProcess<std::mutex> turn_;
  std::vector<Tensor> tensors_;  // by argument: the weights, and its own state
  Executor executor_;
  NativeHost& host_;
};

}  // namespace kiln::standalone
