// Threads for CPU kernels where there is no OpenMP runtime to share.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace kiln {

class ThreadPool {
 public:
  // OMP_NUM_THREADS, or else one for each core.
  static int default_count();

  ThreadPool() = default;
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  // Runs `body(thread, count)`. While the pool is busy, a caller works alone.
  void run(int count, const std::function<void(int, int)>& body);

 private:
  void serve(int thread, unsigned seen);

  std::mutex mutex_;
  std::vector<std::thread> workers_;
  const std::function<void(int, int)>* body_ = nullptr;  // null in the round that ends the workers
  int count_ = 0;
  std::atomic<unsigned> round_ = 0;
  std::atomic<unsigned> finished_ = 0;
};

}  // namespace kiln
