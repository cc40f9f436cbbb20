#include "runtime/executor.h"

#include <algorithm>
#include <atomic>

#include "base/error.h"
#include "runtime/bindings.h"
#include "runtime/cuda_driver.h"

namespace kiln {
namespace {

// Simple instructions that make waking one more thread worth while.
constexpr int64_t kCostPerThread = 100'000;

[[noreturn]] void report(const KernelCheck& check, Extents sizes) {
  if (!check.bound) fail(Fault::kInput, check.op, ": ZeroDivisionError");
  fail(Fault::kIndex, check.op, ": index out of range for a dimension of size ",
       evaluate(check.bound, sizes));
}

}  // namespace

// The state of one call. It is kept for the next, along with the tensors that it has borrowed.
class Executor::Run {
 public:
  explicit Run(Executor& owner)
      : owner_(owner), host_(*owner.host_), values_(owner.program_, host_, *owner.scratch_) {}

  HostValue operator()(std::vector<HostValue> arguments) {
    const std::vector<Step>& steps = owner_.program_.steps;
    values_.begin(std::move(arguments));
    stream_device_ = {};
    next_borrowed_ = 0;
    for (size_t k = 0; k + 1 < steps.size(); ++k) {
      const Step& step = steps[k];
      for (const int buffer : step.creates) values_.create(buffer);
      if (const auto* kernel = std::get_if<Launch>(&step.action)) {
        launch(step, *kernel, owner_.kernels_[k]);
      } else {
        call(step, std::get<Call>(step.action));
      }
      for (const int buffer : step.releases) values_.release(buffer);
    }
    for (const int buffer : steps.back().creates) values_.create(buffer);
    const Call& results = std::get<Call>(steps.back().action);
    gather_tensors(steps.back(), results);
    HostValue packed = host_.pack(results, tensors_, values_.sizes());
    views_.clear();
    values_.end();
    return packed;
  }

 private:
  struct Borrowed {
    void* data = nullptr;
    std::vector<int64_t> geometry;
    HostValue tensor;
  };

  void launch(const Step& step, const Launch& kernel, void* code) {
    const int64_t work = evaluate(kernel.work, values_.sizes());
    if (work <= 0) return;
    pointers_.clear();
    for (const int buffer : step.operands) pointers_.push_back(values_.data(buffer));
    numbers_.clear();
    for (const Expr size : kernel.sizes) numbers_.push_back(evaluate(size, values_.sizes()));
    if (kernel.device.is_cuda()) return launch_on_gpu(kernel, code, work);
    const int failed = launch_on_cpu(kernel, reinterpret_cast<CpuKernel>(code), work);
    if (failed == 0) return;
    if (failed < 0 || failed > std::ssize(kernel.checks)) {
      fail(Fault::kInput, kernel.name, " stopped with status ", failed);
    }
    report(kernel.checks[failed - 1], values_.sizes());
  }

  int launch_on_cpu(const Launch& kernel, CpuKernel code, int64_t work) {
    const int64_t useful = std::min(work, evaluate(kernel.cost, values_.sizes()) / kCostPerThread);
    if (useful <= 1) return code(pointers_.data(), numbers_.data(), 0, work);
    std::atomic<int> failed = 0;
    host_.on_all_threads([&](int thread, int threads) {
      const int64_t shares = std::min<int64_t>(threads, useful);
      if (thread >= shares) return;
      const int status = code(pointers_.data(), numbers_.data(), work * thread / shares,
                              work * (thread + 1) / shares);
      if (status != 0) failed = status;
    });
    return failed;
  }

  void launch_on_gpu(const Launch& kernel, void* code, int64_t blocks) {
    if (stream_device_ != kernel.device) {
      stream_ = host_.current_stream(kernel.device);
      stream_device_ = kernel.device;
    }
    parameters_.clear();
    for (void*& pointer : pointers_) parameters_.push_back(static_cast<void*>(&pointer));
    for (int64_t& number : numbers_) parameters_.push_back(&number);
    CudaDevice::get(kernel.device)
        .launch(code, blocks, kernel.threads, stream_, parameters_.data());
  }

  void call(const Step& step, const Call& call) {
    gather_tensors(step, call);
    if (call.writes_out) tensors_.push_back(window(step.results[0], std::nullopt, true));
    std::vector<HostValue> results = host_.call(call, tensors_, values_.sizes());
    views_.clear();
    if (call.writes_out) return;
    if (results.size() < step.results.size()) {
      fail(Fault::kInput, call.name, " returned ", results.size(),
           " results, fewer than it declares");
    }
    for (size_t k = 0; k < step.results.size(); ++k) {
      if (step.results[k] != kNoBuffer)
        values_.adopt(step.results[k], std::move(results[k]), call.name);
    }
  }

  void gather_tensors(const Step& step, const Call& call) {
    tensors_.clear();
    for_each_leaf(call.arguments, [&](const Argument& argument) {
      if (argument.kind != Argument::Kind::kTensor) return;
      tensors_.push_back(window(step.operands[argument.number], argument.layout, call.borrows));
    });
  }

  // The host's tensor for a buffer, or for a window on it.
  void* window(int id, const std::optional<Layout>& layout, bool may_borrow) {
    const Buffer& buffer = owner_.program_.buffers[id];
    if (!layout && buffer.storage != Buffer::Storage::kScratch) return values_.original(id);
    const Shape& sizes = layout ? layout->sizes : buffer.sizes;
    const Exprs& strides = layout ? layout->strides : buffer.strides;
    const int64_t offset = layout ? evaluate(layout->offset, values_.sizes()) : 0;
    if (buffer.storage != Buffer::Storage::kScratch && offset == 0 && sizes == buffer.sizes &&
        strides == buffer.strides) {
      return values_.tensor(id);
    }
    TensorInfo info = values_.evaluate_type(buffer, sizes, strides, numbers_);
    if (!may_borrow) {
      return views_.emplace_back(host_.view(values_.tensor(id), info.sizes, info.strides, offset))
          .handle();
    }
    info.data = static_cast<char*>(values_.data(id)) + offset * bytes_of(buffer.dtype);
    if (next_borrowed_ == borrowed_.size()) borrowed_.emplace_back();
    // Parameters and scratch memory seldom move, so the last call's tensor usually serves again.
    Borrowed& borrowed = borrowed_[next_borrowed_++];
    if (!borrowed.tensor || borrowed.data != info.data || borrowed.geometry != numbers_) {
      borrowed = {info.data, numbers_, host_.borrow(info)};
    }
    return borrowed.tensor.handle();
  }

  Executor& owner_;
  Host& host_;
  Bindings values_;
  Device stream_device_;
  void* stream_ = nullptr;
  std::vector<Borrowed> borrowed_;
  size_t next_borrowed_ = 0;

  // Reused from step to step.
  std::vector<void*> pointers_;
  std::vector<int64_t> numbers_;
  std::vector<void*> parameters_;
  std::vector<void*> tensors_;
  std::vector<HostValue> views_;
};

Executor::Executor(Program program, std::unique_ptr<Host> host,
                   std::shared_ptr<ScratchPool> scratch)
    : program_(std::move(program)), host_(std::move(host)), scratch_(std::move(scratch)) {
  for (const Step& step : program_.steps) {
    void*& code = kernels_.emplace_back();
    const auto* launch = std::get_if<Launch>(&step.action);
    if (launch == nullptr) continue;
    code = launch->device.is_cuda()
               ? launch->binary->cuda_kernel(launch->device, launch->name)
               : reinterpret_cast<void*>(launch->binary->cpu_kernel(launch->name));
  }
}

Executor::~Executor() = default;

HostValue Executor::run(std::vector<HostValue> arguments) {
  std::unique_ptr<Run> state;
  {
    const std::scoped_lock lock(mutex_);
    if (!idle_.empty()) {
      state = std::move(idle_.back());
      idle_.pop_back();
    }
  }
  if (!state) state = std::make_unique<Run>(*this);
  // A call that throws takes its state with it.
  HostValue results = (*state)(std::move(arguments));
  const std::scoped_lock lock(mutex_);
  idle_.push_back(std::move(state));
  return results;
}

}  // namespace kiln
