// Keeps the captures of a segment with dynamic sizes from costing more than its replays save.
#pragma once

#include <algorithm>

namespace kiln {

// A capture takes about as long as eight replays save. At twice that price, half the gain is kept.
// Plain runs earn a little too, or sizes that come late would never get a graph.
class CaptureBudget {
 public:
  static constexpr int kFreeCaptures = 4;
  static constexpr int kMostSavedCaptures = 32;
  static constexpr int kReplaysPerCapture = 16;
  static constexpr int kCallsPerCapture = 128;

  bool allows_capture() const { return credit_ >= kCallsPerCapture; }

  void note_capture() { earn(-kCallsPerCapture); }
  void note_call() { earn(1); }
  void note_replay() { earn(kCallsPerCapture / kReplaysPerCapture); }

 private:
  void earn(int calls) {
    credit_ = std::clamp(credit_ + calls, 0, kMostSavedCaptures * kCallsPerCapture);
  }

  int credit_ = kFreeCaptures * kCallsPerCapture;
};

}  // namespace kiln
