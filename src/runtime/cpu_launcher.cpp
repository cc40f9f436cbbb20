#include "runtime/cpu_launcher.h"

#include <algorithm>

#include "base/error.h"

namespace kiln {
namespace {

// Simple instructions that make waking one more thread worth while.
constexpr int64_t kCostPerThread = 100'000;

[[noreturn]] void report(const Launch& kernel, int status, Extents sizes) {
  if (status < 0 || status > std::ssize(kernel.checks))
    fail(Fault::kInput, kernel.name, " stopped with status ", status);
  const KernelCheck& check = kernel.checks[status - 1];
  if (!check.bound) fail(Fault::kInput, check.message);
  fail(Fault::kIndex, check.message, " for a dimension of size ", evaluate(check.bound, sizes));
}

// One huge page, where the system has them: its lines then spread evenly over the cache.
void* workspace() {
  thread_local const ScratchPool::Block memory = ScratchPool::map(2 * kWorkspaceBytes);
  return memory.get() + -reinterpret_cast<uintptr_t>(memory.get()) % kWorkspaceBytes;
}

// It starts with a tag for what it holds, and the number of threads that share the step.
void start_workspace(int64_t threads) {
  auto* const words = static_cast<int64_t*>(workspace());
  words[0] = 0;
  words[1] = threads;
}

void deal(WorkShares& shares, int64_t work, int64_t cost) {
  const int64_t worth = std::max<int64_t>(cost / kCostPerThread, 1);
  shares.reset(work, std::clamp<int64_t>(work, 1, worth), work / worth);
}

}  // namespace

bool CpuLauncher::is_shared(int64_t work, int64_t cost) {
  return std::min(work, cost / kCostPerThread) > 1;
}

void CpuLauncher::Waiting::run_range(int64_t begin, int64_t end) {
  if (begin >= end) return;
  if (const int own = code(pointers.data(), sizes.data(), begin, end, workspace())) status = own;
}

void CpuLauncher::add(const Step& step, CpuKernel code) {
  const Launch& kernel = std::get<Launch>(step.action);
  Waiting& own = waiting_.at(count_++);
  own.code = code;
  own.kernel = &kernel;
  own.status.store(0, std::memory_order_relaxed);
  own.work = std::max<int64_t>(evaluate(kernel.work, values_.sizes()), 0);
  own.cost = 0;
  if (own.work == 0) return;
  own.cost = evaluate(kernel.cost, values_.sizes());
  own.pointers.clear();
  for (const int buffer : step.operands) own.pointers.push_back(values_.data(buffer));
  own.sizes.clear();
  for (const Expr size : kernel.sizes) own.sizes.push_back(evaluate(size, values_.sizes()));
}

void CpuLauncher::run(int& position) {
  const auto all = std::span(waiting_).first(std::exchange(count_, 0));
  if (std::ranges::any_of(all, [](const Waiting& own) { return is_shared(own.work, own.cost); })) {
    for (Waiting& own : all) deal(own.shares, own.work, own.cost);
    const auto do_shares = [all](int thread, int threads) {
      for (Waiting& own : all) {
        start_workspace(is_shared(own.work, own.cost) ? threads : 1);
        own.shares.work(thread, threads, std::bind_front(&Waiting::run_range, &own));
      }
    };
    host_.on_all_threads(do_shares);
  } else {
    for (Waiting& own : all) {
      start_workspace(1);
      own.run_range(0, own.work);
    }
  }
  for (int k = 0; k < std::ssize(all); ++k) {
    if (all[k].status == 0) continue;
    position += k;
    report(*all[k].kernel, all[k].status, values_.sizes());
  }
}

void CpuLauncher::share_out(int64_t work, int64_t cost,
                            const std::function<void(int64_t, int64_t)>& do_range) {
  if (!is_shared(work, cost)) return do_range(0, work);
  deal(shares_, work, cost);
  host_.on_all_threads([&](int thread, int threads) { shares_.work(thread, threads, do_range); });
}

}  // namespace kiln
