#include "runtime/step_runner.h"

#include <algorithm>
#include <atomic>

#include "base/error.h"
#include "runtime/arithmetic.h"
#include "runtime/control_flow.h"
#include "runtime/elements.h"
#include "runtime/executor.h"
#include "runtime/ranking.h"

namespace kiln {

LoadedProgram::LoadedProgram(Program loaded, std::shared_ptr<Host> own_host,
                             std::shared_ptr<ScratchPool> pool)
    : program(std::move(loaded)),
      fixed_types(program),
      host(std::move(own_host)),
      scratch(std::move(pool)),
      code(program.steps.size()),
      last_together(last_together_on_cpu(program)) {
  bodies.reserve(program.bodies.size());
  for (const Program& body : program.bodies)
    bodies.push_back(std::make_shared<Executor>(LoadedProgram(body, host, scratch), nullptr));
  for (size_t k = 0; k < code.size(); ++k) {
    const auto* launch = std::get_if<Launch>(&program.steps[k].action);
    if (launch == nullptr) {
      const Call& call = std::get<Call>(program.steps[k].action);
      if (builtin::runs_bodies(call)) check_bodies(program, call);
      if (call.name != builtin::kProduct) continue;
      const Device device = program.buffers[program.steps[k].operands[0]].device;
      if (!products.contains(device)) products[device] = std::make_unique<GpuProducts>(device);
      continue;
    }
    code[k] = launch->device.is_cuda()
                  ? launch->binary->cuda_kernel(launch->device, launch->name)
                  : reinterpret_cast<void*>(launch->binary->cpu_kernel(launch->name));
    if (launch->device.is_cuda() && launch->shared_bytes > 0)
      CudaDevice::get(launch->device).allow_shared_bytes(code[k], launch->shared_bytes);
  }
}

void StepRunner::run(int step) {
  for (const int buffer : loaded_.program.steps[step].creates) values_.create(buffer);
  perform(step);
  for (const int buffer : loaded_.program.steps[step].releases) values_.release(buffer);
}

void StepRunner::run_together(int& step) {
  // Longer kernels have nothing to gain, and their buffers would be held for longer.
  constexpr int64_t kMostCost = 16'000'000;
  const std::vector<Step>& steps = loaded_.program.steps;
  const int first = step;
  const int furthest = loaded_.last_together[first];
  if (furthest == first) return run(first);
  int last = first;
  for (int k = first, shared = 0; k <= furthest; ++k) {
    const Launch& kernel = std::get<Launch>(steps[k].action);
    const int64_t cost = evaluate(kernel.cost, values_.sizes());
    if (cost > kMostCost) break;
    if (CpuLauncher::is_shared(evaluate(kernel.work, values_.sizes()), cost) && ++shared > 1)
      last = k;
  }
  if (last == first) return run(first);
  for (int k = first; k <= last; ++k) {
    for (const int buffer : steps[k].creates) values_.create(buffer);
    cpu_.add(steps[k], reinterpret_cast<CpuKernel>(loaded_.code[k]));
  }
  cpu_.run(step);
  for (int k = first; k <= last; ++k) {
    for (const int buffer : steps[k].releases) values_.release(buffer);
  }
  step = last;
}

void StepRunner::perform(int step) {
  const Step& own = loaded_.program.steps[step];
  if (const auto* kernel = std::get_if<Launch>(&own.action)) {
    if (!kernel->device.is_cuda()) {
      cpu_.add(own, reinterpret_cast<CpuKernel>(loaded_.code[step]));
      return cpu_.run(step);
    }
    return CudaDevice::get(kernel->device)
        .launch(prepare_launch(step), host_.current_stream(kernel->device));
  }
  const Call& action = std::get<Call>(own.action);
  if (!builtin::serves(action)) return call(step);
  return builtin::runs_bodies(action) ? run_bodies(step) : serve(own, action);
}

HostValue StepRunner::results() {
  const Step& last = loaded_.program.steps.back();
  for (const int buffer : last.creates) values_.create(buffer);
  gather_tensors(static_cast<int>(loaded_.program.steps.size()) - 1);
  HostValue packed = host_.pack(std::get<Call>(last.action), tensors_, values_.sizes());
  views_.clear();
  return packed;
}

std::vector<HostValue> StepRunner::result_tensors() {
  for (const int buffer : loaded_.program.steps.back().creates) values_.create(buffer);
  return share_tensors(static_cast<int>(loaded_.program.steps.size()) - 1);
}

const GpuLaunch& StepRunner::prepare_launch(int step) {
  const Step& own = loaded_.program.steps[step];
  const Launch& kernel = std::get<Launch>(own.action);
  launch_.kernel = loaded_.code[step];
  launch_.blocks = evaluate(kernel.work, values_.sizes());
  launch_.threads = kernel.threads;
  launch_.starts_early = kernel.starts_early;
  launch_.parameters.clear();
  for (const int buffer : own.operands)
    launch_.parameters.push_back(as_parameter(values_.data(buffer)));
  for (const Expr size : kernel.sizes)
    launch_.parameters.push_back(evaluate(size, values_.sizes()));
  launch_.shared_bytes = kernel.shared_bytes;
  launch_.maps = kernel.maps;
  if (!kernel.maps.empty()) {
    // The driver encodes only on a thread that has a context.
    const CudaDevice::Current current(CudaDevice::get(kernel.device));
    launch_.encode_maps(values_.sizes());
  } else {
    launch_.encoded_maps.clear();
  }
  return launch_;
}

void StepRunner::serve(const Step& step, const Call& call) {
  const auto number = [&](size_t k) { return evaluate(call.arguments[k].expr, values_.sizes()); };
  const auto give = [&](size_t k, int64_t value) {
    const Expr size = loaded_.program.buffers[step.results[k]].number;
    has_missed_ = call.checks && !is_within_bounds(size, value);
    if (!has_missed_) values_.bind_size(size, value, "the data");
  };
  if (call.name == builtin::kProduct) {
    multiply(step, call);
  } else if (call.name == builtin::kRank) {
    rank(step, call);
  } else if (call.name == builtin::kRead) {
    give(0,
         read_element(host_, values_.locate(step.operands[0], call.arguments[0].layout, numbers_)));
  } else if (call.name == builtin::kDraw) {
    const auto [seed, offset] = host_.draw({static_cast<int>(number(0))}, number(1));
    give(0, seed);
    give(1, offset);
  } else if (call.name == builtin::kCompute) {
    const auto value = compute(static_cast<Arithmetic>(number(0)), number(1), number(2));
    has_missed_ = !value;
    if (value) give(0, *value);
  } else if (call.name == builtin::kExpect) {
    has_missed_ = number(0) != number(1);
  } else if (number(0) == 0) {
    fail(Fault::kInput, call.arguments[1].text);
  }
}

void StepRunner::multiply(const Step& step, const Call& call) {
  std::array<std::vector<int64_t>, 5> geometries;
  const auto operand = [&](size_t k) {
    const Argument& argument = call.arguments.at(k);
    return argument.kind != Argument::Kind::kTensor
               ? TensorInfo()
               : values_.locate(step.operands[argument.number], argument.layout, geometries[k]);
  };
  const auto bits = [&](size_t k) { return evaluate(call.arguments.at(k).expr, values_.sizes()); };
  const auto real = [&](size_t k) { return static_cast<float>(std::bit_cast<double>(bits(k))); };
  const Product product{operand(0), operand(1),
                        operand(2), values_.locate(step.results.at(0), std::nullopt, geometries[4]),
                        operand(3), real(4),
                        real(5),    bits(6) != 0};
  const Device device = product.left.device;
  loaded_.products.at(device)->enqueue(product, host_.current_stream(device));
}

void StepRunner::rank(const Step& step, const Call& call) {
  constexpr int64_t kCostOfAKey = 30;
  const auto number = [&](size_t k) {
    return evaluate(call.arguments.at(k).expr, values_.sizes());
  };
  std::vector<int64_t> geometry;
  const RankedRows rows{values_.locate(step.operands.at(0), call.arguments.at(0).layout, numbers_),
                        values_.locate(step.results.at(0), std::nullopt, geometry), number(1) != 0,
                        static_cast<Ranking>(number(2))};
  rows.check();
  const Extents sizes = rows.keys.sizes;
  std::atomic<bool> lacks_memory = false;
  cpu_.share_out(sizes[0], sizes[0] * sizes[1] * kCostOfAKey, [&](int64_t begin, int64_t end) {
    // An exception must not leave one of the host's threads.
    try {
      rows.rank(begin, end);
    } catch (const std::bad_alloc&) {
      lacks_memory = true;
    }
  });
  if (lacks_memory) throw std::bad_alloc();
}

void StepRunner::call(int step) {
  const Step& own = loaded_.program.steps[step];
  const Call& call = std::get<Call>(own.action);
  gather_tensors(step);
  if (call.writes_out) tensors_.push_back(window(step, own.results[0], std::nullopt, true));
  std::vector<HostValue> results = host_.call(call, tensors_, values_.sizes());
  views_.clear();
  if (!call.writes_out) adopt_results(own, std::move(results));
}

void StepRunner::run_bodies(int step) {
  const Step& own = loaded_.program.steps[step];
  auto results =
      run_control_flow(loaded_, std::get<Call>(own.action), share_tensors(step), values_.sizes());
  has_missed_ = !results;
  if (results) adopt_results(own, std::move(*results));
}

void StepRunner::adopt_results(const Step& own, std::vector<HostValue> results) {
  const Call& call = std::get<Call>(own.action);
  if (results.size() < own.results.size()) {
    fail(Fault::kInput, call.name, " returned ", results.size(),
         " results, fewer than it declares");
  }
  for (size_t k = 0; k < own.results.size(); ++k) {
    if (own.results[k] == kNoBuffer) continue;
    has_missed_ = call.checks && !values_.has_sizes(own.results[k], results[k].handle());
    if (has_missed_) return;
    values_.adopt(own.results[k], std::move(results[k]), call.name);
  }
}

std::vector<HostValue> StepRunner::share_tensors(int step) {
  gather_tensors(step);
  std::vector<HostValue> shared;
  shared.reserve(tensors_.size());
  for (void* tensor : tensors_) shared.push_back(host_.share(tensor));
  views_.clear();
  return shared;
}

void StepRunner::gather_tensors(int step) {
  const Step& own = loaded_.program.steps[step];
  const Call& call = std::get<Call>(own.action);
  tensors_.clear();
  for_each_leaf(call.arguments, [&](const Argument& argument) {
    if (argument.kind != Argument::Kind::kTensor) return;
    tensors_.push_back(window(step, own.operands[argument.number], argument.layout, call.borrows));
  });
}

// The host's tensor for a buffer, or for a window on it, as the step's next tensor argument.
void* StepRunner::window(int step, int id, const std::optional<Layout>& layout, bool may_borrow) {
  const Buffer& buffer = loaded_.program.buffers[id];
  const bool is_scratch = buffer.storage == Buffer::Storage::kScratch;
  if (!layout && !is_scratch) return values_.original(id);
  const Shape& sizes = layout ? layout->sizes : buffer.sizes;
  const Exprs& strides = layout ? layout->strides : buffer.strides;
  const int64_t offset = layout ? evaluate(layout->offset, values_.sizes()) : 0;
  if (!is_scratch && offset == 0 && sizes == buffer.sizes && strides == buffer.strides)
    return values_.tensor(id);
  const TensorInfo info = values_.locate(id, layout, numbers_);
  if (!may_borrow)
    return views_.emplace_back(host_.view(values_.tensor(id), info.sizes, info.strides, offset))
        .handle();

  borrowed_.resize(loaded_.program.steps.size());
  if (borrowed_[step].size() <= tensors_.size()) borrowed_[step].resize(tensors_.size() + 1);
  // Parameters and scratch memory seldom move, so the last call's tensor usually serves again.
  Borrowed& borrowed = borrowed_[step][tensors_.size()];
  if (!borrowed.tensor || borrowed.data != info.data || borrowed.geometry != numbers_) {
    borrowed = {info.data, numbers_, host_.borrow(info)};
  }
  return borrowed.tensor.handle();
}

}  // namespace kiln
