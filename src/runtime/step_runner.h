// Carries out a program's steps one at a time, for one call.
#pragma once

#include "runtime/bindings.h"
#include "runtime/cpu_launcher.h"
#include "runtime/cuda_driver.h"
#include "runtime/gpu_products.h"

namespace kiln {

class Executor;

// A program with its kernels loaded, and what its calls share.
struct LoadedProgram {
  LoadedProgram(Program loaded, std::shared_ptr<Host> own_host, std::shared_ptr<ScratchPool> pool);

  Program program;
  FixedTypes fixed_types;
  std::shared_ptr<Host> host;
  std::shared_ptr<ScratchPool> scratch;
  // These two are by step.
  std::vector<void*> code;
  std::vector<int> last_together;
  std::map<Device, std::unique_ptr<GpuProducts>> products;
  std::vector<std::shared_ptr<Executor>> bodies;
};

// It is kept from one call to the next, along with the tensors that it has borrowed.
class StepRunner {
 public:
  explicit StepRunner(const LoadedProgram& loaded)
      : loaded_(loaded),
        host_(*loaded.host),
        values_(loaded.program, loaded.fixed_types, host_, *loaded.scratch),
        cpu_(host_, values_) {}

  Bindings& values() { return values_; }

  // Creates the step's buffers, performs it, and releases what it was the last to use.
  void run(int step);
  // Runs the step, and any short CPU kernels after it that can share its start of the threads. It
  // leaves in `step` the last of those, or the one that has failed.
  void run_together(int& step);
  void perform(int step);
  // Whether a check has failed since this was last asked.
  bool take_miss() { return std::exchange(has_missed_, false); }
  // The arguments of the last step.
  HostValue results();
  std::vector<HostValue> result_tensors();

  // The GPU launch for a step, whose parameters are its operands and then its sizes.
  const GpuLaunch& prepare_launch(int step);

 private:
  struct Borrowed {
    void* data = nullptr;
    std::vector<int64_t> geometry;
    HostValue tensor;
  };

  void serve(const Step& step, const Call& call);
  void rank(const Step& step, const Call& call);
  void multiply(const Step& step, const Call& call);
  void call(int step);
  void run_bodies(int step);
  void adopt_results(const Step& own, std::vector<HostValue> results);
  std::vector<HostValue> share_tensors(int step);
  void gather_tensors(int step);
  void* window(int step, int id, const std::optional<Layout>& layout, bool may_borrow);

  const LoadedProgram& loaded_;
  Host& host_;
  Bindings values_;
  CpuLauncher cpu_;
  std::vector<std::vector<Borrowed>> borrowed_;  // by step, and by tensor argument

  bool has_missed_ = false;
  // Reused from step to step.
  GpuLaunch launch_;
  std::vector<int64_t> numbers_;
  std::vector<void*> tensors_;
  std::vector<HostValue> views_;
};

}  // namespace kiln
