#include "compile/compiler.h"

#include <chrono>
#include <set>

#include "base/error.h"
#include "base/files.h"
#include "compile/generation.h"
#include "compile/reproducer.h"
#include "compile/toolchain.h"
#include "ir/kernel_calls.h"
#include "passes/passes.h"
#include "plan/plan.h"
#include "targets/cpu/generate.h"
#include "targets/cuda/generate.h"

namespace kiln {
namespace {

std::string build_natively(const Unit& unit) {
  return unit.target.is_gpu ? compile_cuda(unit.source, unit.target.architecture)
                            : compile_c(unit.source, unit.target.architecture);
}

std::set<std::string> distinct_kernels(const Program& program) {
  std::set<std::string> names;
  for (const Step& step : program.steps) {
    if (const auto* launch = std::get_if<Launch>(&step.action)) names.insert(launch->name);
  }
  return names;
}

}  // namespace

// One compilation.
class Compiler::Job {
 public:
  Job(Compiler& compiler, ir::Graph& graph, const CompileOptions& options)
      : compiler_(compiler),
        graph_(graph),
        options_(options),
        disk_(compiler.emulates_gpu() ? "" : options.cache_folder, options.cache_bytes) {
    for (const auto& node : graph.nodes()) {
      if (!targets_.contains(node->device)) {
        targets_[node->device] =
            compiler.emulates_gpu()
                ? compiler.emulated_
                : detect_target(
                      node->device, options.cpu_threads,
                      node->device.is_cuda() ? options.gpu_architecture : options.cpu_level);
      }
      // A program that leaves a device to PyTorch needs no compiler for it.
      const bool is_computed = node->call ? ir::becomes_kernel(*node->call) : !node->is_external();
      if (is_computed && !toolchains_.contains(node->device)) {
        toolchains_[node->device] = compiler.identify_toolchain(targets_[node->device]);
      }
    }
    finished("toolchain");
  }

  // `text` is the graph, printed.
  Compilation run(std::string_view text) {
    finished("import", graph_);
    const std::string key = disk_.is_open() ? program_key(text) : "";
    const bool is_cached = options_.dump_prefix.empty() && load(key);
    finished("cache");
    if (!is_cached) {
      run_stages();
      if (disk_.is_open()) save(key);
      finished("cache");
    }
    for (const std::string& name : distinct_kernels(result_.program)) {
      ++(fresh_.contains(name) ? result_.kernels_compiled : result_.kernels_reused);
    }
    result_.cache_warning = disk_.warning();
    return std::move(result_);
  }

 private:
  using Clock = std::chrono::steady_clock;

  void run_stages() {
    if (!options_.is_prepared) passes::prepare(graph_);
    passes::scatter_into_inputs(graph_);
    finished("simplify", graph_);
    passes::assign_layouts(graph_, passes::choose_materialized(graph_, targets_));
    finished("layout", graph_);

    const loop::Schedule schedule = loop::fuse(graph_, targets_);
    dump("fuse.txt", [&] { return print(schedule); });
    loop::verify(schedule, graph_);
    plan::reuse_dying_operands(graph_, schedule);
    finished("fuse");

    for (size_t step = 0; step < schedule.steps.size();) step += generate(schedule, step);
    const size_t kernel_count = kernels_.size();
    for (const auto& [device, toolchain] : toolchains_) {
      if (targets_.at(device).is_gpu && schedule.steps.size() > 1) request(cuda::copier(), device);
    }
    finished("generate");

    build_kernels();
    finished("toolchain");

    std::map<Device, Launch> copiers;
    for (const plan::ReadyKernel& copier : std::span(kernels_).subspan(kernel_count))
      copiers[copier.launch.device] = copier.launch;
    Program& program = result_.program =
        plan::build_program(graph_, schedule, std::move(kernels_), targets_);
    plan::cut_segments(program, copiers);
    plan::plan_memory(program, targets_);
    dump("plan.txt", [&] { return print(program); });
    verify(program);
    finished("plan");
  }

  // Returns how many steps it has dealt with.
  size_t generate(const loop::Schedule& schedule, size_t first) {
    auto [source, device, steps] = generate_step(schedule, first, targets_);
    const std::vector<ir::Origin> origins = plan::origins_of(schedule, first, steps);
    result_.notes.steps.push_back(plan::take_note(schedule, first, steps, origins));
    if (!source) return steps;
    // Equal kernels get one name, so that they compile once.
    source->kind +=
        name_endings_.try_emplace(source->definition, plan::name_after(origins)).first->second;
    request(std::move(*source), device, steps);
    return steps;
  }

  void request(loop::Source made, Device device, size_t steps = 0) {
    const loop::Source& source = sources_.emplace_back(std::move(made));
    const Target& target = targets_.at(device);
    const auto or_zero = [&](Expr e) { return e ? e : graph_.context().constant(0); };
    requests_.push_back({&source, target, toolchains_.at(device)});
    kernels_.push_back({{.device = device,
                         .threads = source.width,
                         .work = or_zero(source.work),
                         .cost = or_zero(source.cost),
                         .sizes = source.sizes,
                         .checks = source.checks,
                         .starts_early = source.waits && target.can_start_early()},
                        source.buffers,
                        steps});
  }

  void build_kernels() {
    const auto built = compiler_.kernels_.get(requests_, disk_, [&](const Unit& unit) {
      dump(unit.target.is_gpu ? "kernels.cu" : "kernels.c", [&] { return unit.source; });
    });
    for (size_t k = 0; k < kernels_.size(); ++k) {
      kernels_[k].launch.binary = built[k].binary;
      kernels_[k].launch.name = built[k].name;
      binaries_.insert(built[k].binary.get());
      if (std::string& text = result_.notes.sources[built[k].name]; text.empty())
        text = (requests_[k].target.is_gpu ? cuda::function : cpu::function)(built[k].name,
                                                                             sources_[k]);
      if (built[k].is_reused) continue;
      fresh_.insert(built[k].name);
      written_.insert(built[k].binary.get());
    }
  }

  // PyTorch's settings act through the lowerings, so the graph covers them.
  std::string program_key(std::string_view graph) const {
    std::string key = cat(build_id(), graph);
    for (const auto& [device, toolchain] : toolchains_) {
      const Target& target = targets_.at(device);
      key += cat(device, ' ', toolchain, ' ', target.processors, ' ', target.vector_bytes, ' ',
                 target.architecture, '\n');
    }
    return digest(key);
  }

  bool load(const std::string& key) {
    const std::optional<std::string> text = disk_.get(entry_name(EntryKind::kProgram, key));
    const std::optional<std::string> notes = disk_.get(entry_name(EntryKind::kNotes, key));
    if (!text || !notes) return false;
    try {
      result_.program = parse_program(
          *text, [&](const std::string& id) { return compiler_.kernels_.find_binary(id, disk_); });
      verify(result_.program);
      result_.notes = plan::parse_notes(*notes);
    } catch (const Error&) {
      return false;
    }
    return true;
  }

  void save(const std::string& key) {
    // This process may have compiled a kernel for another folder, or the entry may have gone.
    for (const Binary* binary : binaries_) {
      const std::string name = entry_name(EntryKind::kBinary, binary->id());
      if (!written_.contains(binary) && !disk_.get(name)) disk_.put(name, binary->bytes());
    }
    disk_.put(entry_name(EntryKind::kNotes, key), print(result_.notes));
    disk_.put(entry_name(EntryKind::kProgram, key), print(result_.program));
  }

  void finished(std::string_view stage) {
    const auto now = Clock::now();
    result_.seconds.emplace_back(stage, std::chrono::duration<double>(now - start_).count());
    start_ = now;
  }

  void finished(std::string_view stage, const ir::Graph& graph) {
    dump(cat(stage, ".ir"), [&] { return print(graph); });
    ir::verify(graph, stage);
    finished(stage);
  }

  template <typename Text>
  void dump(std::string_view name, const Text& text) {
    if (!options_.dump_prefix.empty())
      write_file(cat(options_.dump_prefix, dumped_++, '-', name), text());
  }

  Clock::time_point start_ = Clock::now();
  Compiler& compiler_;
  ir::Graph& graph_;
  const CompileOptions& options_;
  DiskCache disk_;
  Targets targets_;
  std::map<Device, std::string> toolchains_;

  std::deque<loop::Source> sources_;
  std::unordered_map<std::string, std::string> name_endings_;  // by definition
  std::vector<KernelStore::Request> requests_;
  std::vector<plan::ReadyKernel> kernels_;
  std::set<const Binary*> binaries_;
  std::set<const Binary*> written_;  // those that the store has just saved
  std::set<std::string> fresh_;      // the kernels that were compiled just now
  Compilation result_;
  int dumped_ = 0;
};

Compiler::Compiler() : kernels_(build_natively) {}
Compiler::Compiler(KernelStore::Toolchain emulator, int multiprocessors)
    : kernels_(std::move(emulator)),
      emulated_{.is_gpu = true, .processors = multiprocessors, .architecture = 90} {}

std::string Compiler::identify_toolchain(const Target& target) {
  if (emulates_gpu()) return "emulator";
  if (target.is_gpu) return digest(cat(build_id(), identify_nvrtc()));
  const std::scoped_lock lock(mutex_);
  std::string& identity = c_compilers_[c_compiler_command()];
  if (identity.empty()) identity = digest(cat(build_id(), identify_c_compiler()));
  return identity;
}

Compilation Compiler::compile(ir::Graph& graph, const CompileOptions& options) {
  const std::string text = print(graph);
  try {
    return Job(*this, graph, options).run(text);
  } catch (const Error& error) {
    if (error.fault() != Fault::kInternal) throw;
    throw Error(error.fault(), cat(error.what(), save_reproducer(text, options)));
  } catch (const std::logic_error& error) {
    fail(Fault::kInternal, error.what(), save_reproducer(text, options));
  }
}

Compilation Compiler::replay(std::string_view reproducer) {
  const auto [text, options] = read_reproducer(reproducer);
  const std::unique_ptr<ir::Graph> graph = ir::parse(text);
  return Job(*this, *graph, options).run(text);
}

}  // namespace kiln
