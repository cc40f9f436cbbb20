// The OpenMP runtime that PyTorch uses, so that its threads are ours too.
#pragma once

#include <dlfcn.h>

#include <functional>

#include "base/fork.h"

namespace kiln {

class OpenMp {
 public:
  // GNU's and LLVM's both have these entry points. `library` is as dlsym takes it.
  explicit OpenMp(void* library)
      : parallel_(reinterpret_cast<decltype(parallel_)>(dlsym(library, "GOMP_parallel"))),
        thread_(reinterpret_cast<decltype(thread_)>(dlsym(library, "omp_get_thread_num"))),
        threads_(reinterpret_cast<decltype(threads_)>(dlsym(library, "omp_get_num_threads"))) {}

  // In a forked child, GNU's would wait forever for the threads that it had in the parent.
  bool is_usable() const { return parallel_ != nullptr && fork_depth() == 0; }

  void run(unsigned count, const std::function<void(int, int)>& body) const {
    if (count == 1) return body(0, 1);
    auto each = [&] { body(thread_(), threads_()); };
    parallel_([](void* task) { (*static_cast<decltype(each)*>(task))(); }, &each, count, 0);
  }

 private:
  void (*parallel_)(void (*)(void*), void*, unsigned, unsigned);
  int (*thread_)();
  int (*threads_)();
};

}  // namespace kiln
