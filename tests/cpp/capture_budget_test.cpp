#include "runtime/capture_budget.h"

#include <gtest/gtest.h>

#include <set>

namespace kiln {
namespace {

// A segment that would like a graph for each size that it meets.
struct Segment {
  void call(int size) {
    budget.note_call();
    if (graphs.contains(size)) return budget.note_replay();
    if (!budget.allows_capture()) return;
    budget.note_capture();
    graphs.insert(size);
  }

  CaptureBudget budget;
  std::set<int> graphs;
};

TEST(CaptureBudget, TheFirstSizesNeedNotWait) {
  Segment segment;
  for (int size = 0; size < 10; ++size) segment.call(size);
  EXPECT_EQ(segment.graphs, (std::set{0, 1, 2, 3}));
}

TEST(CaptureBudget, GraphsThatAreNeverReplayedBecomeRare) {
  Segment segment;
  for (int size = 0; size < 1280; ++size) segment.call(size);
  EXPECT_EQ(segment.graphs.size(), 14);
}

TEST(CaptureBudget, ReplaysPayForMoreGraphs) {
  Segment segment;
  for (int call = 0; call < 32 * 30; ++call) segment.call(call % 32);
  EXPECT_EQ(segment.graphs.size(), 32);
}

TEST(CaptureBudget, ALongSteadyRunDoesNotPayForEndlessCaptures) {
  Segment segment;
  for (int call = 0; call < 100'000; ++call) segment.call(0);
  for (int size = 1; size < 100; ++size) segment.call(size);
  EXPECT_EQ(segment.graphs.size(), 1 + CaptureBudget::kMostSavedCaptures);
}

}  // namespace
}  // namespace kiln
