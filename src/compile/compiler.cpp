#include "compile/compiler.h"

#include <chrono>

#include "base/files.h"
#include "compile/toolchain.h"
#include "cpu/generate.h"
#include "cuda/generate.h"
#include "passes/passes.h"
#include "plan/plan.h"

namespace kiln {
namespace {

constexpr Target kEmulatedGpu{.is_gpu = true, .processors = 4, .architecture = 90};

// Times the stages, and dumps what they make.
class Recorder {
 public:
  Recorder(const CompileOptions& options, Compilation& result)
      : options_(options), result_(result) {}

  void finished(std::string_view stage) {
    const auto now = Clock::now();
    result_.seconds.emplace_back(stage, std::chrono::duration<double>(now - start_).count());
    start_ = now;
  }

  template <typename Text>
  void dump(std::string_view name, const Text& text) {
    if (options_.dump_prefix.empty()) return;
    write_file(cat(options_.dump_prefix, dumped_++, '-', name), text());
  }

  void finished(std::string_view stage, const ir::Graph& graph) {
    dump(cat(stage, ".ir"), [&] { return print(graph); });
    ir::verify(graph, stage);
    finished(stage);
  }

 private:
  using Clock = std::chrono::steady_clock;

  const CompileOptions& options_;
  Compilation& result_;
  Clock::time_point start_ = Clock::now();
  int dumped_ = 0;
};

std::string build_natively(const Unit& unit) {
  return unit.target.is_gpu ? compile_cuda(unit.source, unit.target.architecture)
                            : compile_c(unit.source);
}

Targets find_targets(const ir::Graph& graph, const CompileOptions& options, bool emulates_gpu) {
  Targets targets;
  for (const auto& node : graph.nodes()) {
    if (targets.contains(node->device)) continue;
    targets[node->device] =
        emulates_gpu ? kEmulatedGpu : detect_target(node->device, options.cpu_threads);
  }
  return targets;
}

}  // namespace

Compiler::Compiler() : kernels_(build_natively) {}
Compiler::Compiler(KernelStore::Toolchain emulator)
    : kernels_(std::move(emulator)), emulates_gpu_(true) {}

Compilation Compiler::compile(ir::Graph& graph, const CompileOptions& options) {
  const Targets targets = find_targets(graph, options, emulates_gpu_);
  Compilation result;
  Recorder recorder(options, result);
  recorder.finished("import", graph);

  passes::simplify(graph);
  passes::remove_dead_code(graph);
  recorder.finished("simplify", graph);

  passes::elide_copies(graph);
  passes::remove_dead_code(graph);
  passes::prepare_scatters(graph);
  passes::assign_layouts(graph, passes::choose_materialized(graph, targets));
  recorder.finished("layout", graph);

  const kernel::Schedule schedule = kernel::fuse(graph, targets);
  recorder.dump("fuse.txt", [&] { return print(schedule); });
  recorder.finished("fuse");

  std::deque<kernel::Source> sources;
  std::vector<KernelStore::Request> requests;
  std::vector<plan::ReadyKernel> ready;
  for (const auto& step : schedule.steps) {
    const auto* kernel = std::get_if<kernel::Kernel>(&step);
    if (kernel == nullptr) continue;
    const Target& target = targets.at(kernel->device);
    const auto& source =
        sources.emplace_back((target.is_gpu ? cuda::generate : cpu::generate)(*kernel, target));
    requests.push_back({&source, target});
    ready.push_back({{.device = kernel->device,
                      .threads = source.width,
                      .work = source.work,
                      .cost = source.cost,
                      .sizes = source.sizes,
                      .checks = source.checks},
                     source.buffers});
  }
  recorder.finished("generate");

  const KernelStore::Outcome built = kernels_.get(requests, [&](const Unit& unit) {
    recorder.dump(unit.target.is_gpu ? "kernels.cu" : "kernels.c", [&] { return unit.source; });
  });
  for (size_t k = 0; k < ready.size(); ++k) {
    ready[k].launch.binary = built.kernels[k].binary;
    ready[k].launch.name = built.kernels[k].name;
  }
  result.kernels_compiled = built.compiled;
  result.kernels_reused = built.reused;
  recorder.finished("toolchain");

  result.program = plan::build_program(graph, schedule, std::move(ready), targets);
  plan::plan_memory(result.program);
  recorder.dump("plan.txt", [&] { return print(result.program); });
  plan::verify(result.program);
  recorder.finished("plan");
  return result;
}

}  // namespace kiln
