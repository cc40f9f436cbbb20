// Shares kernels out over the host's threads.
#pragma once

#include <array>

#include "runtime/bindings.h"
#include "runtime/side_by_side.h"
#include "runtime/work_shares.h"

namespace kiln {

class CpuLauncher {
 public:
  CpuLauncher(Host& host, Bindings& values) : host_(host), values_(values) {}

  // Whether a kernel of this cost is worth more than one thread.
  static bool is_shared(int64_t work, int64_t cost);

  // The step's buffers must exist. It must not depend on the others that wait.
  void add(const Step& step, CpuKernel code);
  // Runs the kernels that wait, with one start of the threads. If one of them fails a check, this
  // adds its position to `position`, and throws.
  void run(int& position);

  // Has as many threads call `do_range` on parts of the `work` as its `cost` is worth.
  void share_out(int64_t work, int64_t cost, const std::function<void(int64_t, int64_t)>& do_range);

 private:
  struct Waiting {
    void run_range(int64_t begin, int64_t end);

    CpuKernel code = nullptr;
    std::vector<void*> pointers;
    std::vector<int64_t> sizes;
    WorkShares shares;
    const Launch* kernel = nullptr;
    int64_t work = 0;
    int64_t cost = 0;
    std::atomic<int> status = 0;
  };

  Host& host_;
  Bindings& values_;
  std::array<Waiting, kMostCpuKernelsAtOnce> waiting_;
  size_t count_ = 0;
  WorkShares shares_;
};

}  // namespace kiln
