#include "base/fork.h"

#include <pthread.h>

#include <fstream>
#include <shared_mutex>
#include <sstream>
#include <string>

namespace kiln {
namespace {

// Kiln may be loaded after the fork, and then only the kernel knows of it.
bool is_forked_without_exec() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  constexpr int kFieldsBeforeFlags = 6;
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line, '\0');
  std::istringstream after_name(line.substr(line.rfind(')') + 1));
  std::string skipped;
  for (int k = 0; k < kFieldsBeforeFlags; ++k) after_name >> skipped;
  unsigned flags = 0;
  after_name >> flags;
  return (flags & kForkedWithoutExec) != 0;
}

struct Forks {
  Forks() noexcept;

  int depth = is_forked_without_exec() ? 1 : 0;
  // Holders of mutexes share it. Those go before a waiting fork, so that mutexes can nest.
  std::shared_mutex gate;
};

Forks forks;

Forks::Forks() noexcept {
  // The child's thread has another id than the one that locked the gate, and cannot unlock it.
  const auto in_child = [] {
    ++forks.depth;
    std::construct_at(&forks.gate);
  };
  pthread_atfork([] { forks.gate.lock(); }, [] { forks.gate.unlock(); }, in_child);
}

}  // namespace

int fork_depth() { return forks.depth; }

void ForkSafeMutex::lock() {
  forks.gate.lock_shared();
  mutex_.lock();
}

void ForkSafeMutex::unlock() {
  mutex_.unlock();
  forks.gate.unlock_shared();
}

}  // namespace kiln
