// Deals a kernel's items out to threads. Each starts on a share of its own, which keeps its data in
// its cache from kernel to kernel, and then helps the others: cores are seldom equally fast.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

namespace kiln {

class WorkShares {
 public:
  // No thread takes fewer than `least` items at a time, unless a share ends.
  void reset(int64_t items, int64_t most_threads, int64_t least) {
    items_ = items;
    most_threads_ = std::min(most_threads, kMostThreads);
    least_ = std::max<int64_t>(least, 1);
    if (std::ssize(taken_) < most_threads_) taken_ = std::vector<Count>(most_threads_);
    for (int64_t k = 0; k < most_threads_; ++k) taken_[k].items.store(0, std::memory_order_relaxed);
  }

  // For each of `threads` to call. `body` takes the beginning and the end of a range.
  template <typename Body>
  void work(int thread, int threads, const Body& body) {
    const int64_t shares = std::min<int64_t>(most_threads_, threads);
    if (thread >= shares) return;
    for (int64_t k = 0; k < std::min(shares, 1 + kMostHelped); ++k) {
      const int64_t share = (thread + k) % shares;
      const int64_t begin = items_ * share / shares;
      const int64_t size = items_ * (share + 1) / shares - begin;
      std::atomic<int64_t>& taken = taken_[share].items;
      for (int64_t at = taken.load(std::memory_order_relaxed); at < size;) {
        const int64_t end = std::min(size, at + std::max(least_, (size - at) / 3));
        if (!taken.compare_exchange_weak(at, end, std::memory_order_relaxed)) continue;
        body(begin + at, begin + end);
        at = end;
      }
    }
  }

 private:
  static constexpr int64_t kMostThreads = 256;
  // A look at another's count is a miss in the cache.
  static constexpr int64_t kMostHelped = 3;

  struct alignas(64) Count {
    std::atomic<int64_t> items;
  };

  int64_t items_ = 0;
  int64_t most_threads_ = 0;
  int64_t least_ = 1;
  std::vector<Count> taken_;
};

}  // namespace kiln
