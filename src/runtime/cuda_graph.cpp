#include "runtime/cuda_graph.h"

#include <algorithm>

#include "base/error.h"

namespace kiln {

bool CudaGraph::is_capturing(const CudaDevice& device, void* stream) {
  const CudaDevice::Current current(device);
  int status = 0;
  return CudaDriver::get().cuStreamIsCapturing(stream, &status) != 0 || status != 0;
}

CudaGraph::CudaGraph(const CudaDevice& device, void* stream,
                     const std::function<void(CudaGraph&)>& enqueue)
    : device_(device), capture_stream_(stream) {
  const CudaDriver& driver = CudaDriver::get();
  const CudaDevice::Current current(device_);
  driver.check(driver.cuStreamBeginCapture_v2(stream, kCudaCaptureThreadLocal),
               "starting a capture");
  bool is_open = true;
  try {
    enqueue(*this);
    is_open = false;
    driver.check(driver.cuStreamEndCapture(stream, &graph_), "ending a capture");
    driver.check(driver.cuGraphInstantiateWithFlags(&executable_, graph_, 0), "building a graph");
  } catch (...) {
    if (is_open) driver.cuStreamEndCapture(stream, &graph_);
    if (graph_ != nullptr) driver.cuGraphDestroy(graph_);
    throw;
  }
}

// The driver puts this off while the graph is running.
CudaGraph::~CudaGraph() {
  CudaDriver::get().cuGraphExecDestroy(executable_);
  CudaDriver::get().cuGraphDestroy(graph_);
}

void CudaGraph::add(const GpuLaunch& launch, std::vector<int> sources) {
  device_.launch(launch, capture_stream_);
  if (launch.blocks <= 0 || std::ranges::count(sources, kFixed) == std::ssize(sources)) return;
  const CudaDriver& driver = CudaDriver::get();
  int status = 0;
  void* const* last_nodes = nullptr;
  size_t count = 0;
  driver.check(driver.cuStreamGetCaptureInfo_v3(capture_stream_, &status, nullptr, nullptr,
                                                &last_nodes, nullptr, &count),
               "finding a captured kernel");
  KILN_CHECK(count == 1, "a captured launch left ", count, " nodes open");
  kernels_.push_back({last_nodes[0], launch, std::move(sources)});
}

void CudaGraph::patch(Patchable& kernel, const std::vector<int64_t>& variables) const {
  GpuLaunch& launch = kernel.launch;
  bool changed = false;
  for (size_t k = 0; k < kernel.sources.size(); ++k) {
    if (kernel.sources[k] == kFixed) continue;
    changed |= launch.parameters[k] != variables[kernel.sources[k]];
    launch.parameters[k] = variables[kernel.sources[k]];
  }
  if (!changed) return;
  std::vector<void*> addresses = launch.parameter_addresses();
  const CudaKernelNode node{.function = launch.kernel,
                            .grid = {static_cast<unsigned>(launch.blocks), 1, 1},
                            .block = {static_cast<unsigned>(launch.threads), 1, 1},
                            .parameters = addresses.data()};
  const CudaDriver& driver = CudaDriver::get();
  driver.check(driver.cuGraphExecKernelNodeSetParams_v2(executable_, kernel.node, &node),
               "updating a graph");
}

void CudaGraph::replay(const std::vector<int64_t>& variables, void* stream) {
  const CudaDevice::Current current(device_);
  if (variables != last_variables_) {
    for (Patchable& kernel : kernels_) patch(kernel, variables);
    last_variables_ = variables;
  }
  CudaDriver::get().check(CudaDriver::get().cuGraphLaunch(executable_, stream),
                          "launching a graph");
}

}  // namespace kiln
