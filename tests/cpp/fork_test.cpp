#include "base/fork.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <latch>
#include <thread>

#include "kiln/kiln.hpp"

namespace kiln {
namespace {

bool holds_in_a_child(const std::function<bool()>& condition) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    _exit(condition() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

TEST(Fork, OnlyAChildCountsAsForked) {
  EXPECT_EQ(fork_depth(), 0);
  EXPECT_TRUE(holds_in_a_child([] { return fork_depth() == 1; }));
}

TEST(Fork, WaitsForTheHolderOfAMutex) {
  ForkSafeMutex mutex;
  bool is_whole = false;
  std::latch is_held(1);
  const std::jthread holder([&] {
    const std::scoped_lock lock(mutex);
    is_held.count_down();
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    is_whole = true;
  });
  is_held.wait();
  EXPECT_TRUE(holds_in_a_child([&] {
    const std::scoped_lock lock(mutex);
    return is_whole;
  }));
}

// ASan's own allocator is not safe in the child of a process whose other threads are busy.
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__)
TEST(Fork, AChildRunsAndFreesAnInstanceThatAnotherThreadWasRunning) {
  std::optional<Model> model(KILN_FIXTURES "/tally-v1.kiln");
  std::optional<Instance> instance(*model);
  std::vector<float> zeros(400'000);
  std::array<int64_t, 2> sizes{100'000, 4};
  const DLTensor input{zeros.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, sizes.data()};
  const auto last_of_a_run = [&] {
    return static_cast<const float*>(instance->run({input})[0]->dl_tensor.data)[zeros.size() - 1];
  };
  ASSERT_EQ(last_of_a_run(), 1.25F);
  const std::jthread busy([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) last_of_a_run();
  });
  for (int k = 0; k < 10; ++k) {
    ASSERT_TRUE(holds_in_a_child([&] {
      const float last = last_of_a_run();
      instance.reset();
      model.reset();
      return last == 1.25F;
    }));
  }
}
#endif

}  // namespace
}  // namespace kiln
