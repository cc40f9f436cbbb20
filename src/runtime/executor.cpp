#include "runtime/executor.h"

namespace kiln {

Executor::Executor(LoadedProgram loaded, const std::shared_ptr<GraphCounts>& graph_counts)
    : loaded_(std::move(loaded)) {
  for (const Segment& segment : program().segments) {
    const bool captures = graph_counts && segment.copier && segment.copier->device.is_cuda() &&
                          CudaGraph::is_available();
    graphs_.push_back(captures ? std::make_unique<SegmentGraphs>(loaded_, segment, graph_counts)
                               : nullptr);
  }
}

std::unique_ptr<StepRunner> Executor::take_runner() {
  const std::scoped_lock lock(mutex_);
  if (idle_.empty()) return std::make_unique<StepRunner>(loaded_);
  std::unique_ptr<StepRunner> runner = std::move(idle_.back());
  idle_.pop_back();
  return runner;
}

void Executor::give_back(std::unique_ptr<StepRunner> runner) {
  const std::scoped_lock lock(mutex_);
  idle_.push_back(std::move(runner));
}

int Executor::run_steps(StepRunner& runner, Progress& progress) {
  Bindings& values = runner.values();
  for (int k = 0; k < std::ssize(graphs_); ++k) {
    if (graphs_[k] && !progress.on_step && graphs_[k]->try_replay(values)) continue;
    const Segment& segment = program().segments[k];
    values.enter_segment(k);
    for (int step = segment.begin; step < segment.end; ++step) {
      if (progress.on_step) progress.on_step(step);
      progress.step = step;
      progress.on_step ? runner.run(step) : runner.run_together(progress.step);
      step = std::exchange(progress.step, -1);
      if (!runner.take_miss()) continue;
      values.abandon();
      return step;
    }
    values.leave_segment();
  }
  if (progress.on_step) progress.on_step(static_cast<int>(program().steps.size()) - 1);
  return -1;
}

Executor::Outcome Executor::run(std::vector<HostValue> arguments, Progress& progress) {
  // A call that throws takes its runner with it.
  std::unique_ptr<StepRunner> runner = take_runner();
  runner->values().begin(std::move(arguments));
  Outcome outcome{.missed_step = run_steps(*runner, progress)};
  if (outcome.missed_step < 0) {
    outcome.results = runner->results();
    runner->values().end();
  }
  give_back(std::move(runner));
  return outcome;
}

std::optional<std::vector<HostValue>> Executor::run_as_body(Extents numbers,
                                                            std::vector<HostValue> tensors) {
  std::unique_ptr<StepRunner> runner = take_runner();
  runner->values().begin(std::move(tensors), numbers);
  std::optional<std::vector<HostValue>> results;
  if (Progress progress; run_steps(*runner, progress) < 0) {
    results = runner->result_tensors();
    runner->values().end();
  }
  give_back(std::move(runner));
  return results;
}

}  // namespace kiln
