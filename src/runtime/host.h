// All that the runtime asks of PyTorch.
#pragma once

#include <functional>
#include <utility>

#include "base/dtype.h"
#include "runtime/call.h"

namespace kiln {

class Host;

// A counted reference to something of the host's: a tensor, a number or any other object.
class HostValue {
 public:
  HostValue() = default;
  HostValue(Host* host, void* handle) : host_(host), handle_(handle) {}
  HostValue(HostValue&& other) noexcept
      : host_(other.host_), handle_(std::exchange(other.handle_, nullptr)) {}
  HostValue& operator=(HostValue&& other) noexcept {
    std::swap(host_, other.host_);
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~HostValue() { reset(); }

  void reset();
  void* handle() const { return handle_; }
  explicit operator bool() const { return handle_ != nullptr; }

 private:
  Host* host_ = nullptr;
  void* handle_ = nullptr;
};

using Extents = std::span<const int64_t>;

struct TensorInfo {
  void* data = nullptr;
  DType dtype = DType::kOpaque;
  Device device;
  Extents sizes;
  Extents strides;
};

// From its first element to its last.
inline int64_t span_bytes(const TensorInfo& tensor) {
  int64_t last = 0;
  for (size_t dim = 0; dim < tensor.sizes.size(); ++dim) {
    if (tensor.sizes[dim] == 0) return 0;
    last += (tensor.sizes[dim] - 1) * tensor.strides[dim];
  }
  return (last + 1) * bytes_of(tensor.dtype);
}

struct CaptureNeeds {
  int64_t bytes = 0;        // of one block, from which the graph's large buffers can all be cut
  bool multiplies = false;  // through PyTorch, which keeps a workspace for that
};

class Host {
 public:
  Host() = default;
  Host(const Host&) = delete;
  Host& operator=(const Host&) = delete;
  virtual ~Host() = default;

  virtual void release(void* handle) = 0;
  // One more reference.
  virtual HostValue share(void* handle) = 0;
  // Valid while the tensor is alive and unchanged.
  virtual TensorInfo describe(void* tensor) = 0;
  // Comes before `describe`, for an argument that the program writes to.
  virtual void will_write(void* /*tensor*/) {}
  // An integer or a bool as it is, and a float as its bits.
  virtual int64_t number_bits(void* number) = 0;

  // Ignores `type.data`.
  virtual HostValue allocate(const TensorInfo& type) = 0;
  // A tensor over memory that it does not own.
  virtual HostValue borrow(const TensorInfo& tensor) = 0;
  // A tensor that shares `base`'s storage, starting `offset` elements after it.
  virtual HostValue view(void* base, Extents sizes, Extents strides, int64_t offset) = 0;
  virtual void copy(void* to, void* from) = 0;

  // `tensors` are those among the arguments, in order, followed by the one to write if
  // `call.writes_out`. Returns the results, with lists flattened.
  virtual std::vector<HostValue> call(const Call& call, std::span<void* const> tensors,
                                      Extents sizes) = 0;
  // The call's arguments as one value, for the caller of a program.
  virtual HostValue pack(const Call& call, std::span<void* const> tensors, Extents sizes) = 0;

  virtual void* current_stream(Device device) = 0;
  // The seed and offset of the GPU's generator, which then advances by `count`.
  virtual std::pair<int64_t, int64_t> draw(Device device, int64_t count) = 0;
  // Differs whenever a setting does that picks among a library's kernels.
  virtual int64_t library_settings() = 0;
  // Runs `body(side_stream)` with that stream current, and with this thread allocating from memory
  // that only graphs launched on `stream` use. Returns what keeps that memory alive. That is null
  // if `body` threw, which sets `failure`, or if another thread is in the way.
  virtual HostValue capture(Device device, void* stream, const CaptureNeeds& needs,
                            const std::function<void(void*)>& body, std::string& failure) = 0;

  // Runs `body`, which must not use the host, while other threads may.
  virtual void while_blocked(const std::function<void()>& body) = 0;
  // Runs `body(thread, threads)` on each of the host's threads. It must not use the host.
  virtual void on_all_threads(const std::function<void(int, int)>& body) = 0;
};

inline void HostValue::reset() {
  if (handle_ != nullptr) host_->release(std::exchange(handle_, nullptr));
}

// The value of an expression over sizes.
inline int64_t evaluate(Expr e, Extents sizes) {
  if (e->kind == sym::Kind::kConst) return e->value;
  return sym::evaluate(e, [&sizes](Expr size) { return sizes[size->value]; });
}

}  // namespace kiln
