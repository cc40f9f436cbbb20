// A forked child has only the thread that forked. Nothing there may wait for any of the others.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>

namespace kiln {

// It is 0 in a process that started as a program, and greater in a child than in its parent.
int fork_depth();

// A fork waits until no thread holds one of these, so a child finds whole what they guard. A holder
// must neither fork nor call the host, which the forking thread may have.
class ForkSafeMutex {
 public:
  void lock();
  void unlock();

 private:
  std::mutex mutex_;
};

// A value that a forked child makes anew. It leaves its parent's alone, which may be in any state.
template <typename Value>
class PerProcess {
 public:
  PerProcess() = default;
  PerProcess(const PerProcess&) = delete;
  PerProcess& operator=(const PerProcess&) = delete;
  ~PerProcess() {
    if (const Made* made = made_; made->depth == fork_depth()) delete made;
  }

  Value& get() {
    Made* known = made_;
    if (known->depth == fork_depth()) return known->value;
    auto fresh = std::make_unique<Made>();
    return (made_.compare_exchange_strong(known, fresh.get()) ? fresh.release() : known)->value;
  }

 private:
  struct Made {
    int depth = fork_depth();
    Value value;
  };

  std::atomic<Made*> made_ = new Made;
};

}  // namespace kiln
