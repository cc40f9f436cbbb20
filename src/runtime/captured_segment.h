// One CUDA graph of a segment. It keeps nothing between launches: what is made and used within the
// segment lives in memory that all of a stream's graphs share, and the rest in the call's own
// tensors.
#pragma once

#include "runtime/cuda_graph.h"
#include "runtime/segment_uses.h"
#include "runtime/step_runner.h"

namespace kiln {

class CapturedSegment {
 public:
  // `staged` marks the outside tensors that libraries reach through a copy, so that they may move.
  // `room` is the bytes to set aside for each kind of elastic buffer.
  // Returns null if the capture fails, which sets `failure`, or cannot be made just now.
  static std::unique_ptr<CapturedSegment> make(const LoadedProgram& loaded, const Segment& segment,
                                               const SegmentUses& uses,
                                               const std::vector<bool>& staged,
                                               std::vector<int64_t> room, const Bindings& values,
                                               void* stream, std::string& failure);

  const std::vector<int64_t>& room() const { return room_; }

  // The outside tensors must exist, and baked ones must be where they were. Baked sizes must be
  // what they were, and the same grids empty. Binds escaping results.
  void replay(Bindings& values, void* stream);

 private:
  class Capture;

  // A library's result, which the graph copies to a new tensor.
  struct Escape {
    int id;
    std::string_view from;
    DType dtype;
    Device device;
    std::vector<int64_t> sizes;
    std::vector<int64_t> strides;
    HostValue inert;  // serves every replay instead, if its content does not matter
  };

  CapturedSegment(Host& host, const SegmentUses& uses, std::vector<int64_t> room)
      : host_(host), uses_(uses), room_(std::move(room)) {}

  Host& host_;
  const SegmentUses& uses_;
  std::vector<int64_t> room_;
  HostValue memory_;
  std::unique_ptr<CudaGraph> graph_;
  std::vector<Escape> escapes_;
  std::vector<int> staged_;
  // The graph's variables: the sizes, the grids, the outside tensors' addresses, and the escapes'.
  std::vector<int64_t> variables_;
};

}  // namespace kiln
