// What a program's buffers and sizes stand for during one call. Whatever comes from outside is
// checked here against what the kernels were compiled for.
#pragma once

#include "runtime/fixed_types.h"
#include "runtime/host.h"
#include "runtime/program.h"
#include "runtime/scratch_pool.h"

namespace kiln {

inline bool is_within_bounds(Expr size, int64_t value) {
  return (value >= size->lo || size->lo <= -sym::kInfinity) && value <= size->hi;
}

class Bindings {
 public:
  Bindings(const Program& program, const FixedTypes& fixed, Host& host, ScratchPool& pool);

  // The `numbers` are its first arguments, and the host's values are the rest.
  void begin(std::vector<HostValue> arguments, Extents numbers = {});
  void end();
  // Ends a call that stops early.
  void abandon();
  // Until the next of these, the segment's slots have memory.
  void enter_segment(int segment);
  void leave_segment() { segment_scratch_.clear(); }

  // Starts with the sizes of `other`, and no buffers. Each scratch buffer will be allocated singly.
  void begin_beside(const Bindings& other);
  void share(int id, const Bindings& other);
  // Binds a tensor that is known to fit.
  void assign(int id, HostValue tensor);
  // Lets go without writing anything back.
  void drop(int id);

  // Does nothing if the tensor exists already.
  void create(int id);
  // Takes over a result of the call named `from`.
  void adopt(int id, HostValue value, std::string_view from);
  // Whether the value could be adopted, as far as its sizes go. It binds those that are new.
  bool has_sizes(int id, void* value);
  void release(int id);
  void bind_size(Expr size, int64_t value, std::string_view from);

  Extents sizes() const { return sizes_; }
  void* data(int id) const { return bound_[id].data; }
  // The host's value as it came.
  void* original(int id) const { return bound_[id].original.handle(); }
  // The tensor that holds data(id).
  void* tensor(int id) const {
    return bound_[id].stand_in ? bound_[id].stand_in.handle() : original(id);
  }

  // A buffer, or a window on it. Like the next, the result points into `storage`.
  TensorInfo locate(int id, const std::optional<Layout>& layout,
                    std::vector<int64_t>& storage) const;
  TensorInfo evaluate_type(const Buffer& buffer, const Shape& sizes, const Exprs& strides,
                           std::vector<int64_t>& storage) const;

 private:
  struct Bound {
    HostValue original;
    HostValue stand_in;  // a copy, if the original is not laid out as the kernels expect
    void* data = nullptr;
  };

  // Binds the sizes that are new, and returns the tensor's description if it is needed later.
  std::optional<TensorInfo> learn(int id, std::string_view from);
  void conform(int id, const TensorInfo& actual, std::string_view from);
  void reserve_scratch(int segment);

  const Program& program_;
  const FixedTypes& fixed_;
  Host& host_;
  ScratchPool& pool_;
  std::vector<Bound> bound_;
  std::vector<int64_t> sizes_;
  std::vector<bool> is_bound_;
  std::vector<std::pair<int, TensorInfo>> described_;
  std::vector<int64_t> geometry_;

  std::vector<char*> slots_;
  std::vector<int64_t> slot_offsets_;
  ScratchPool::Block cpu_scratch_;
  std::vector<HostValue> segment_scratch_;
  bool has_slots_ = true;
};

}  // namespace kiln
