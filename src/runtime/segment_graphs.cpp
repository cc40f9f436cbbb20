#include "runtime/segment_graphs.h"

#include <algorithm>

#include "base/hash.h"
#include "runtime/room.h"

namespace kiln {
namespace {

constexpr size_t kMostSizeClassesWatched = 256;
constexpr ptrdiff_t kMostSizeClassesCaptured = 64;
// A block that is compiled once and called for each layer needs a graph for each layer's weights.
constexpr size_t kMostGraphs = 128;
// A graph gives up its place after this many calls without a use.
constexpr int64_t kIdleCalls = 4096;
// This many graphs of a size class are captured before their addresses have been seen to recur.
constexpr int kCapturesOnTrust = 3;
constexpr int kMostFailures = 3;

// Small tensors wander whenever the caller keeps one, and cost little to copy. A large one is
// copied only after long, and if that takes less time than launching the steps one by one.
constexpr int64_t kSmallBytes = int64_t{1} << 20;
constexpr int kSmallStreak = 3;
constexpr size_t kNeedlessMissesOfAnAnchor = 6;
constexpr int kLargeStreak = 2 * kMostGraphs;
constexpr int64_t kCopiedBytesPerStep = int64_t{4} << 20;

}  // namespace

bool SegmentGraphs::Recent::note(int64_t value) {
  if (std::ranges::find(values_, value) != values_.end()) return true;
  if (values_.size() == kMostGraphs) values_.pop_back();
  values_.push_front(value);
  return false;
}

SegmentGraphs::SegmentGraphs(const LoadedProgram& loaded, const Segment& segment,
                             std::shared_ptr<GraphCounts> counts)
    : loaded_(loaded),
      segment_(segment),
      device_(segment.copier.value().device),
      uses_(loaded.program, segment),
      counts_(std::move(counts)),
      staged_(uses_.outside.size()),
      histories_(uses_.outside.size()) {}

std::string SegmentGraphs::failure() const {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  return lock ? failure_ : "";
}

bool SegmentGraphs::try_replay(Bindings& values) {
  // The holder may be waiting for the host, which this thread has, so this one must not wait.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || (failures_ >= kMostFailures && !has_captured_)) return false;
  void* stream = loaded_.host->current_stream(device_);
  if (CudaGraph::is_capturing(CudaDevice::get(device_), stream)) return false;
  SizeClass& size_class = find_size_class(values, stream);
  budget_.note_call();
  // A first run lets libraries choose their kernels. Sizes that vary must show that they recur.
  if (size_class.calls++ < (uses_.baked_sizes.empty() ? 1 : 2)) return false;
  if (!measure_elastic_buffers(values)) return false;
  for (const SegmentUses::Outside& tensor : uses_.outside) {
    if (tensor.is_created) values.create(tensor.id);
  }
  CapturedSegment* captured = find_or_capture(size_class, values, stream);
  if (captured == nullptr) return false;
  captured->replay(values, stream);
  ++counts_->replays;
  // Only now, or another thread could be given this memory and use it ahead of the graph.
  for (int step = segment_.begin; step < segment_.end; ++step) {
    for (const int id : loaded_.program.steps[step].releases) values.release(id);
  }
  return true;
}

SegmentGraphs::SizeClass& SegmentGraphs::find_size_class(const Bindings& values, void* stream) {
  key_ = {as_parameter(stream), uses_.calls_library ? loaded_.host->library_settings() : 0};
  for (const Expr size : uses_.baked_sizes) key_.push_back(evaluate(size, values.sizes()));
  // A launch without blocks has no node, and one with too many is left to report that itself.
  for (const Expr grid : uses_.grids) {
    if (grid->lo > 0 && grid->hi <= INT32_MAX) continue;
    const int64_t blocks = evaluate(grid, values.sizes());
    key_.push_back(blocks > INT32_MAX ? blocks : std::clamp<int64_t>(blocks, 0, 1));
  }
  if (size_classes_.size() >= kMostSizeClassesWatched && !size_classes_.contains(key_)) {
    size_classes_.erase(std::ranges::min_element(size_classes_, {}, [](const auto& entry) {
      return std::pair(!entry.second.graphs.empty(), entry.second.last_call);
    }));
  }
  SizeClass& size_class = size_classes_[key_];
  size_class.last_call = ++calls_;
  return size_class;
}

// Returns false if one is too large for a graph to hold.
bool SegmentGraphs::measure_elastic_buffers(const Bindings& values) {
  elastic_bytes_.clear();
  for (const int id : uses_.elastic) {
    const Buffer& buffer = loaded_.program.buffers[id];
    elastic_bytes_.push_back(
        span_bytes(values.evaluate_type(buffer, buffer.sizes, buffer.strides, geometry_)));
    if (elastic_bytes_.back() > kLargestHeldBytes) return false;
  }
  return true;
}

// Attention returns its unused seed on the CPU, though tracing says otherwise, except when
// captured.
bool SegmentGraphs::can_copy(const Bindings& values, int id, const TensorInfo& tensor) const {
  return tensor.device == device_ && values.tensor(id) == values.original(id) &&
         as_parameter(tensor.data) % 16 == 0;
}

// Puts in `key_` all that a graph assumes about the tensors that libraries touch. Returns false if
// one that is staged cannot be copied this time.
bool SegmentGraphs::find_addresses(const Bindings& values) {
  key_.clear();
  for (size_t k = 0; k < uses_.outside.size(); ++k) {
    if (!uses_.outside[k].is_baked) continue;
    const int id = uses_.outside[k].id;
    const TensorInfo tensor = loaded_.host->describe(values.original(id));
    const bool has_stand_in = values.tensor(id) != values.original(id);
    if (staged_[k] && !can_copy(values, id, tensor)) return false;
    key_.push_back(staged_[k] || tensor.device != device_ ? 0 : as_parameter(tensor.data));
    if (has_stand_in) key_.push_back(as_parameter(values.data(id)));
    if (has_stand_in || !loaded_.program.buffers[id].is_addressed)
      key_.insert(key_.end(), tensor.strides.begin(), tensor.strides.end());
  }
  return true;
}

bool SegmentGraphs::may_stage(size_t k) const {
  const SegmentUses::Outside& tensor = uses_.outside[k];
  const Buffer& buffer = loaded_.program.buffers[tensor.id];
  // A kernel or a product may write to a tensor that an earlier segment made.
  const bool may_be_written = buffer.is_written || (buffer.storage != Buffer::Storage::kArgument &&
                                                    !tensor.is_created && tensor.may_be_stored_to);
  return !buffer.is_stable && !may_be_written && buffer.dtype != DType::kOpaque;
}

// In an irregular loop each tensor has only a few addresses, but they come in ever new
// combinations.
bool SegmentGraphs::do_combinations_keep_changing(const Bindings& values, bool recurs) {
  uint64_t anchor = 0;
  for (size_t k = 0; k < uses_.outside.size(); ++k) {
    if (!uses_.outside[k].is_baked || may_stage(k)) continue;
    const TensorInfo tensor = loaded_.host->describe(values.original(uses_.outside[k].id));
    anchor = mix(anchor, tensor.device == device_ ? as_parameter(tensor.data) : 0);
  }
  if (anchors_.note(static_cast<int64_t>(anchor)) && !recurs) ++needless_misses_;
  return uses_.baked_sizes.empty() &&
         needless_misses_ > kNeedlessMissesOfAnAnchor * anchors_.size();
}

void SegmentGraphs::stage_tensors_that_keep_moving(const Bindings& values,
                                                   bool combinations_change) {
  for (size_t k = 0; k < uses_.outside.size(); ++k) {
    if (!uses_.outside[k].is_baked || staged_[k] || !may_stage(k)) continue;
    const int id = uses_.outside[k].id;
    const TensorInfo tensor = loaded_.host->describe(values.original(id));
    History& history = histories_[k];
    history.novel_streak =
        history.addresses.note(as_parameter(tensor.data)) ? 0 : history.novel_streak + 1;
    const int64_t bytes = span_bytes(tensor);
    const bool wanders = bytes <= kSmallBytes
                             ? history.novel_streak > kSmallStreak ||
                                   (combinations_change && history.addresses.size() > 1)
                             : history.novel_streak > kLargeStreak;
    staged_[k] = wanders && bytes <= kCopiedBytesPerStep * (segment_.end - segment_.begin) &&
                 can_copy(values, id, tensor);
    if (!staged_[k]) continue;
    for (auto& [key, size_class] : size_classes_) size_class.graphs.clear();
  }
}

bool SegmentGraphs::make_room(SizeClass& size_class) {
  size_t graphs = 0;
  for (auto& [key, other] : size_classes_) {
    std::erase_if(other.graphs,
                  [&](const Graph& graph) { return calls_ - graph.last_call > kIdleCalls; });
    graphs += other.graphs.size();
  }
  const auto is_captured = [](const auto& entry) { return !entry.second.graphs.empty(); };
  return graphs < kMostGraphs &&
         (!size_class.graphs.empty() ||
          std::ranges::count_if(size_classes_, is_captured) < kMostSizeClassesCaptured);
}

std::unique_ptr<CapturedSegment> SegmentGraphs::capture(const Graph* outgrown,
                                                        const Bindings& values, void* stream) {
  std::vector<int64_t> room;
  room.reserve(elastic_bytes_.size());
  // Room never shrinks, or sizes that are large in turn would keep replacing the graph.
  for (size_t k = 0; k < elastic_bytes_.size(); ++k) {
    room.push_back(std::max(room_for(elastic_bytes_[k]),
                            outgrown != nullptr ? outgrown->captured->room()[k] : 0));
  }
  failure_.clear();
  auto captured = CapturedSegment::make(loaded_, segment_, uses_, staged_, std::move(room), values,
                                        stream, failure_);
  if (!failure_.empty()) ++failures_;
  if (!captured) return nullptr;
  failures_ = 0;
  budget_.note_capture();
  ++counts_->captures;
  if (!std::exchange(has_captured_, true)) ++counts_->segments;
  return captured;
}

CapturedSegment* SegmentGraphs::find_or_capture(SizeClass& size_class, const Bindings& values,
                                                void* stream) {
  if (!find_addresses(values)) return nullptr;
  if (const auto found = std::ranges::find(size_class.graphs, key_, &Graph::addresses);
      found != size_class.graphs.end()) {
    found->last_call = calls_;
    if (std::ranges::equal(elastic_bytes_, found->captured->room(), std::less_equal())) {
      budget_.note_replay();
      return found->captured.get();
    }
    if (failures_ >= kMostFailures || !budget_.allows_capture()) return nullptr;
    auto larger = capture(&*found, values, stream);
    if (!larger) return nullptr;
    found->captured = std::move(larger);
    return found->captured.get();
  }
  const auto note_miss = [&] {
    uint64_t hash = as_parameter(&size_class);
    for (const int64_t part : key_) hash = mix(hash, part);
    return misses_.note(static_cast<int64_t>(hash));
  };
  const bool recurs = note_miss();
  const Key before = key_;
  stage_tensors_that_keep_moving(values, do_combinations_keep_changing(values, recurs));
  find_addresses(values);
  if (key_ != before) note_miss();
  const bool is_affordable = uses_.baked_sizes.empty() || budget_.allows_capture();
  if (failures_ >= kMostFailures || (!recurs && size_class.captures >= kCapturesOnTrust) ||
      !is_affordable || !make_room(size_class))
    return nullptr;
  auto captured = capture(nullptr, values, stream);
  if (!captured) return nullptr;
  ++size_class.captures;
  return size_class.graphs.emplace_back(key_, std::move(captured), calls_).captured.get();
}

}  // namespace kiln
