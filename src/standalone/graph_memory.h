// For the CUDA graphs that launch on one stream. They run in turn, so they can share memory.
#pragma once

#include <functional>
#include <map>

#include "kiln/kiln.h"
#include "runtime/cuda_driver.h"

namespace kiln::standalone {

class GraphMemory {
 public:
  // `host` is null unless graphs will hold its ops.
  GraphMemory(Device device, const KilnHost* host);
  GraphMemory(const GraphMemory&) = delete;
  GraphMemory& operator=(const GraphMemory&) = delete;
  ~GraphMemory();

  // Runs `body` on the stream to capture, with the host's ops allocating for the graphs alone.
  void record(const std::function<void(void*)>& body);
  // The memory stays the graphs' when the result is dropped, which must be within `record`.
  std::shared_ptr<void> take(int64_t bytes);

 private:
  Device device_;
  const KilnHost* host_;
  void* stream_;
  void* hosts_memory_ = nullptr;
  std::vector<std::shared_ptr<void>> blocks_;
  std::multimap<int64_t, void*> idle_;
};

}  // namespace kiln::standalone
