// Runs a program. Any number of threads may call at once.
#pragma once

#include "runtime/segment_graphs.h"

namespace kiln {

class Executor {
 public:
  // Without `graph_counts`, it makes no CUDA graphs.
  Executor(LoadedProgram loaded, const std::shared_ptr<GraphCounts>& graph_counts);

  struct Outcome {
    HostValue results;
    int missed_step = -1;  // the check that failed, if one did; then there are no results
  };

  struct Progress {
    int step = -1;  // that is under way, for whoever catches an error
    // If set, it is told of each step before that starts, the last too, and no graph is replayed.
    std::function<void(int)> on_step;
  };

  // Takes the arguments over, and lets go of each after its last use.
  Outcome run(std::vector<HostValue> arguments, Progress& progress);
  // The same for a branch or a loop of another program. It gives nothing if a check fails.
  std::optional<std::vector<HostValue>> run_as_body(Extents numbers,
                                                    std::vector<HostValue> tensors);

  const Program& program() const { return loaded_.program; }
  Host& host() const { return *loaded_.host; }
  // Null for a segment that is never captured.
  const SegmentGraphs* graphs(size_t segment) const { return graphs_[segment].get(); }

 private:
  std::unique_ptr<StepRunner> take_runner();
  // Runs all steps but the last, and gives the one whose check failed, or -1.
  int run_steps(StepRunner& runner, Progress& progress);
  void give_back(std::unique_ptr<StepRunner> runner);

  LoadedProgram loaded_;
  std::vector<std::unique_ptr<SegmentGraphs>> graphs_;
  ForkSafeMutex mutex_;
  std::vector<std::unique_ptr<StepRunner>> idle_;
};

}  // namespace kiln
