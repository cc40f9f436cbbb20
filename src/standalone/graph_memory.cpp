#include "standalone/graph_memory.h"

#include "base/error.h"
#include "standalone/tensor.h"

namespace kiln::standalone {

GraphMemory::GraphMemory(Device device, const KilnHost* host)
    : device_(device), host_(host), stream_(CudaDevice::get(device).new_stream()) {}

GraphMemory::~GraphMemory() {
  blocks_.clear();
  if (hosts_memory_ != nullptr) host_->free_graph_memory(hosts_memory_);
}

void GraphMemory::record(const std::function<void(void*)>& body) {
  if (host_ == nullptr) return body(stream_);
  if (host_->begin_capture(&hosts_memory_, dl_device(device_), stream_) == 0)
    fail(Fault::kEnvironment, "the host cannot be captured");
  const std::unique_ptr<void, void (*)(void*)> under_way(hosts_memory_, host_->end_capture);
  body(stream_);
}

std::shared_ptr<void> GraphMemory::take(int64_t bytes) {
  auto found = idle_.lower_bound(bytes);
  if (found == idle_.end())
    found = idle_.emplace(
        bytes, blocks_.emplace_back(CudaDevice::get(device_).allocate_lasting(bytes)).get());
  const auto block = *found;
  idle_.erase(found);
  return {block.second, [this, block](void*) { idle_.insert(block); }};
}

}  // namespace kiln::standalone
