#include "standalone/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <cstdlib>

namespace kiln::standalone {
namespace {

// The next kernel usually comes sooner than a sleeping thread would wake.
constexpr int kSpins = 20'000;

int thread_count() {
  const char* chosen = std::getenv("OMP_NUM_THREADS");
  if (const long count = chosen != nullptr ? std::strtol(chosen, nullptr, 10) : 0; count > 0)
    return static_cast<int>(std::min(count, 1024L));
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

void await_change(const std::atomic<unsigned>& value, unsigned old) {
  for (int spin = 0; spin < kSpins && value.load() == old; ++spin) {
  }
  value.wait(old);
}

}  // namespace

ThreadPool::~ThreadPool() {
  body_ = nullptr;
  ++round_;
  round_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::start() {
  has_started_ = true;
  const int threads = thread_count();
  for (int thread = 1; thread < threads; ++thread)
    workers_.emplace_back(&ThreadPool::serve, this, thread);
}

void ThreadPool::serve(int thread) {
  for (unsigned seen = 0;; ++seen) {
    await_change(round_, seen);
    if (body_ == nullptr) return;
    (*body_)(thread, static_cast<int>(workers_.size()) + 1);
    ++finished_;
    finished_.notify_one();
  }
}

void ThreadPool::run(const std::function<void(int, int)>& body) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return body(0, 1);
  if (!has_started_) start();
  body_ = &body;
  finished_ = 0;
  ++round_;
  round_.notify_all();
  body(0, static_cast<int>(workers_.size()) + 1);
  for (unsigned done = finished_; done != workers_.size(); done = finished_)
    await_change(finished_, done);
}

}  // namespace kiln::standalone
