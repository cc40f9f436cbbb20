#include "runtime/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <cstdlib>

namespace kiln {
namespace {

// The next kernel usually comes sooner than a sleeping thread would wake.
constexpr int kSpins = 20'000;

void await_change(const std::atomic<unsigned>& value, unsigned old) {
  for (int spin = 0; spin < kSpins && value.load() == old; ++spin) {
  }
  value.wait(old);
}

}  // namespace

int ThreadPool::default_count() {
  const char* chosen = std::getenv("OMP_NUM_THREADS");
  if (const long count = chosen != nullptr ? std::strtol(chosen, nullptr, 10) : 0; count > 0)
    return static_cast<int>(std::min(count, 1024L));
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

ThreadPool::~ThreadPool() {
  body_ = nullptr;
  ++round_;
  round_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::serve(int thread, unsigned seen) {
  for (;; ++seen) {
    await_change(round_, seen);
    if (body_ == nullptr) return;
    if (thread < count_) (*body_)(thread, count_);
    ++finished_;
    finished_.notify_one();
  }
}

void ThreadPool::run(int count, const std::function<void(int, int)>& body) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || count <= 1) return body(0, 1);
  for (auto thread = static_cast<int>(workers_.size()) + 1; thread < count; ++thread)
    workers_.emplace_back(&ThreadPool::serve, this, thread, round_.load());
  body_ = &body;
  count_ = count;
  finished_ = 0;
  ++round_;
  round_.notify_all();
  body(0, count);
  for (unsigned done = finished_; done != workers_.size(); done = finished_)
    await_change(finished_, done);
}

}  // namespace kiln
