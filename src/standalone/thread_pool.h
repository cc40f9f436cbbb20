// Threads for CPU kernels where there is no OpenMP runtime to share.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace kiln::standalone {

class ThreadPool {
 public:
  ThreadPool() = default;
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  // Runs `body(thread, threads)`. While the pool is busy, a caller works alone.
  void run(const std::function<void(int, int)>& body);

 private:
  void start();
  void serve(int thread);

  std::mutex mutex_;
  bool has_started_ = false;
  std::vector<std::thread> workers_;
  const std::function<void(int, int)>* body_ = nullptr;  // null in the round that ends the workers
  std::atomic<unsigned> round_ = 0;
  std::atomic<unsigned> finished_ = 0;
};

}  // namespace kiln::standalone
