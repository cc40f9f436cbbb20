// Decides when a segment is captured, and which of its graphs serves a call.
//
// A graph is for one stream, and for one set of the sizes and addresses that libraries see.
// PyTorch's allocator repeats itself, so in a steady loop the addresses recur. A tensor whose
// address keeps changing all the same is staged through a copy. Other sizes may vary until scratch
// memory runs out.
#pragma once

#include <deque>

#include "runtime/capture_budget.h"
#include "runtime/captured_segment.h"

namespace kiln {

struct GraphCounts {
  std::atomic<int64_t> segments;  // that have been captured at all
  std::atomic<int64_t> captures;
  std::atomic<int64_t> replays;
};

class SegmentGraphs {
 public:
  SegmentGraphs(const LoadedProgram& loaded, const Segment& segment,
                std::shared_ptr<GraphCounts> counts);

  // Runs the segment as a graph, or returns false and leaves its steps to the caller.
  bool try_replay(Bindings& values);

  // Why the last capture failed, if it did.
  std::string failure() const;

 private:
  using Key = std::vector<int64_t>;

  // The last few of a stream of values.
  class Recent {
   public:
    // Returns whether it was among them already.
    bool note(int64_t value);
    size_t size() const { return values_.size(); }

   private:
    std::deque<int64_t> values_;
  };

  struct Graph {
    Key addresses;
    std::unique_ptr<CapturedSegment> captured;
    int64_t last_call;
  };

  // One stream, and one set of baked sizes and settings.
  struct SizeClass {
    int64_t calls = 0;
    int64_t last_call = 0;
    int captures = 0;
    std::vector<Graph> graphs;
  };

  struct History {
    Recent addresses;
    int novel_streak = 0;
  };

  SizeClass& find_size_class(const Bindings& values, void* stream);
  bool measure_elastic_buffers(const Bindings& values);
  bool can_copy(const Bindings& values, int id, const TensorInfo& tensor) const;
  bool find_addresses(const Bindings& values);
  bool may_stage(size_t k) const;
  bool do_combinations_keep_changing(const Bindings& values, bool recurs);
  void stage_tensors_that_keep_moving(const Bindings& values, bool combinations_change);
  bool make_room(SizeClass& size_class);
  std::unique_ptr<CapturedSegment> capture(const Graph* outgrown, const Bindings& values,
                                           void* stream);
  CapturedSegment* find_or_capture(SizeClass& size_class, const Bindings& values, void* stream);

  const LoadedProgram& loaded_;
  const Segment& segment_;
  Device device_;
  SegmentUses uses_;
  std::shared_ptr<GraphCounts> counts_;

  mutable std::mutex mutex_;
  std::map<Key, SizeClass> size_classes_;
  Recent misses_;
  // The addresses that cannot be staged, and the misses that only the others have caused.
  Recent anchors_;
  size_t needless_misses_ = 0;
  CaptureBudget budget_;
  int64_t calls_ = 0;
  bool has_captured_ = false;
  int failures_ = 0;
  std::string failure_;
  Key key_;
  std::vector<int64_t> elastic_bytes_;
  std::vector<int64_t> geometry_;

  // By outside tensor.
  std::vector<bool> staged_;
  std::vector<History> histories_;
};

}  // namespace kiln
