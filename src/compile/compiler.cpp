#include "compile/compiler.h"

#include <algorithm>
#include <chrono>

#include "aten/blocks.h"
#include "base/digest.h"
#include "base/error.h"
#include "base/files.h"
#include "compile/build_id.h"
#include "compile/program_kernels.h"
#include "compile/reproducer.h"
#include "select/used_rows.h"
#include "select/wide_products.h"

namespace kiln {
namespace {

std::set<std::string> distinct_kernels(const Program& program) {
  std::set<std::string> names;
  for (const Step& step : program.steps) {
    if (const auto* launch = std::get_if<Launch>(&step.action)) names.insert(launch->name);
  }
  return names;
}

}  // namespace

// One compilation. Every route into Kiln ends in `run`.
class Compiler::Job {
 public:
  Job(Compiler& compiler, const CompileOptions& options)
      : targets_(compiler.targets_),
        store_(compiler.kernels_),
        options_(options),
        disk_(compiler.may_use_disk_ ? options.cache_folder : "", options.cache_bytes) {}

  Compilation run(const ir::Graph& imported) { return run(imported, options_.freezes); }

 private:
  using Clock = std::chrono::steady_clock;

  Compilation run(const ir::Graph& imported, bool freezes) {
    finished("import", imported, ir::verify_joint);
    const auto [outer, bodies] = aten::outline_blocks(imported);
    if (!outer) return run_straight(imported, freezes);
    Compilation result = run_straight(*outer, freezes);
    CompiledProgram& whole = result.parts[0].compiled;
    for (const auto& body : bodies) {
      CompiledProgram own = std::move(run(*body, false).parts[0].compiled);
      whole.kernels_compiled += own.kernels_compiled;
      whole.kernels_reused += own.kernels_reused;
      whole.program.bodies.push_back(std::move(own.program));
    }
    return result;
  }

  // Takes a graph that has no blocks.
  Compilation run_straight(const ir::Graph& imported, bool freezes) {
    const TraitsByDevice traits = targets_.traits_for(imported, options_.machine);
    finished("toolchain");

    std::unique_ptr<ir::Graph> rewritten = select::keep_used_rows(imported);
    // A package's example says little about the sizes that it will be run at.
    if (!options_.purpose.is_for_package) {
      if (auto split = select::split_wide_products(rewritten ? *rewritten : imported, traits))
        rewritten = std::move(split);
    }
    if (rewritten) finished("rows", *rewritten, ir::verify_joint);

    for (const auto& [device, own] : traits) {
      auto joined =
          targets_.serving(device).join_heavy_ops(rewritten ? *rewritten : imported, device, own);
      if (!joined) continue;
      rewritten = std::move(joined);
      finished("join", *rewritten, ir::verify_joint);
    }

    auto [joint, refusals] = select::select_heavy_ops(
        rewritten ? *rewritten : imported, traits, options_.purpose,
        [&](const select::HeavyOp& op) { return targets_.serving(op.device()).choose(op); });
    finished("select", *joint, ir::verify_joint);

    passes::prepare(*joint);
    for (const auto& [device, own] : traits)
      targets_.serving(device).refine_choices(*joint, device);
    finished("simplify", *joint, ir::verify_joint);

    passes::Split split = passes::split(*joint, traits);
    joint.reset();
    if (options_.bucket_bytes > 0) cut_backward_passes(split, traits);
    Compilation result{
        {}, std::move(split.is_read), split.saved_sizes, split.saved_count, std::move(refusals)};
    for (auto& [graph, sources, pass, results] : split.parts) {
      CompiledPart part{.sources = std::move(sources),
                        .pass = pass,
                        .results = std::move(results),
                        .storing = passes::how_inputs_are_stored(*graph)};
      if (auto frozen = freezes ? freeze(*graph, part.sources, traits) : std::nullopt) {
        part.folding = Folding{to_program(*frozen->folding.graph), frozen->folding.sources,
                               frozen->rest.sources};
        graph = std::move(frozen->rest.graph);
      }
      part.compiled = to_program(*graph);
      result.parts.push_back(std::move(part));
    }
    return result;
  }

  void cut_backward_passes(passes::Split& split, const TraitsByDevice& traits) const {
    for (passes::Part& part : std::exchange(split.parts, {})) {
      if (part.pass < 0) {
        split.parts.push_back(std::move(part));
        continue;
      }
      std::ranges::move(passes::cut_into_stages(std::move(part), split.saved_count,
                                                options_.bucket_bytes, traits),
                        std::back_inserter(split.parts));
    }
  }

  std::optional<passes::Frozen> freeze(const ir::Graph& part, std::vector<int> sources,
                                       const TraitsByDevice& traits) const {
    passes::FoldedValues none;
    if (options_.folded == nullptr) return passes::freeze(part, sources, none, traits);
    for (int& source : sources) source = options_.weights.at(source);
    return passes::freeze(part, sources, *options_.folded, traits);
  }

  // These are the stages that follow the split, which the cache can stand in for.
  CompiledProgram to_program(ir::Graph& graph) {
    finished("split", graph, ir::verify);
    const TraitsByDevice traits = targets_.traits_for(graph, options_.machine);
    ProgramKernels kernels(graph, targets_, traits);
    finished("toolchain");

    // PyTorch's settings act through the lowerings, so the graph covers them.
    const std::string key =
        disk_.is_open() ? digest(cat(build_id(), print(graph), kernels.describe_targets())) : "";
    CompiledProgram made;
    const bool is_cached = options_.dump_prefix.empty() && load(key, made);
    finished("cache");
    if (is_cached) return with_counts(std::move(made), kernels);

    passes::scatter_into_inputs(graph);
    passes::assign_layouts(graph, passes::choose_materialized(graph, traits));
    finished("layout", graph, ir::verify);

    const loop::Schedule schedule = loop::fuse(graph, traits);
    dump("fuse.txt", [&] { return print(schedule); });
    loop::verify(schedule, graph);
    plan::reuse_dying_operands(graph, schedule);
    finished("fuse");

    kernels.generate(schedule, made.notes);
    finished("generate");

    kernels.build(store_, disk_, made.notes, [&](const Target& target, const Unit& unit) {
      dump(cat("kernels", target.source_extension()), [&] { return unit.source; });
    });
    finished("toolchain");

    made.program = plan::build_program(graph, schedule, kernels.scheduled(), traits);
    plan::add_products_in_place(made.program);
    plan::cut_segments(made.program, kernels.copiers());
    plan::plan_memory(made.program, traits);
    dump("plan.txt", [&] { return print(made.program); });
    verify(made.program);
    finished("plan");

    if (disk_.is_open()) save(key, made, kernels);
    finished("cache");
    return with_counts(std::move(made), kernels);
  }

  CompiledProgram with_counts(CompiledProgram made, const ProgramKernels& kernels) {
    for (const std::string& name : distinct_kernels(made.program))
      ++(kernels.is_new(name) ? made.kernels_compiled : made.kernels_reused);
    made.seconds = std::exchange(seconds_, {});
    made.cache_warning = disk_.warning();
    return made;
  }

  bool load(const std::string& key, CompiledProgram& made) {
    const std::optional<std::string> text = disk_.get(entry_name(EntryKind::kProgram, key));
    const std::optional<std::string> notes = disk_.get(entry_name(EntryKind::kNotes, key));
    if (!text || !notes) return false;
    try {
      made.program = parse_program(
          *text, [&](const std::string& id) { return store_.find_binary(id, disk_); });
      verify(made.program);
      made.notes = plan::parse_notes(*notes);
    } catch (const Error&) {
      return false;
    }
    return true;
  }

  void save(const std::string& key, const CompiledProgram& made, const ProgramKernels& kernels) {
    kernels.save_missing_binaries(disk_);
    disk_.put(entry_name(EntryKind::kNotes, key), print(made.notes));
    disk_.put(entry_name(EntryKind::kProgram, key), print(made.program));
  }

  void finished(std::string_view stage) {
    const auto now = Clock::now();
    seconds_.emplace_back(stage, std::chrono::duration<double>(now - start_).count());
    start_ = now;
  }

  void finished(std::string_view stage, const ir::Graph& graph,
                void (*verifier)(const ir::Graph&, std::string_view)) {
    dump(cat(stage, ".ir"), [&] { return print(graph); });
    verifier(graph, stage);
    finished(stage);
  }

  template <typename Text>
  void dump(std::string_view name, const Text& text) {
    if (!options_.dump_prefix.empty())
      write_file(cat(options_.dump_prefix, dumped_++, '-', name), text());
  }

  Clock::time_point start_ = Clock::now();
  const Targets& targets_;
  KernelStore& store_;
  const CompileOptions& options_;
  DiskCache disk_;
  std::vector<std::pair<std::string, double>> seconds_;  // since the last program was finished
  int dumped_ = 0;
};

Compilation Compiler::compile(const ir::Graph& imported, const CompileOptions& options) {
  try {
    return Job(*this, options).run(imported);
  } catch (const Error& error) {
    if (error.fault() != Fault::kInternal) throw;
    throw Error(error.fault(), cat(error.what(), save_reproducer(print(imported), options)));
  } catch (const std::logic_error& error) {
    fail(Fault::kInternal, error.what(), save_reproducer(print(imported), options));
  }
}

Compilation Compiler::replay(std::string_view reproducer) {
  const auto [text, options] = read_reproducer(reproducer);
  return Job(*this, options).run(*ir::parse(text));
}

}  // namespace kiln
