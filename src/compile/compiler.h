// The pipeline from imported tensor IR to programs.
#pragma once

#include "compile/kernel_store.h"
#include "passes/passes.h"
#include "passes/split.h"
#include "plan/notes.h"
#include "runtime/program.h"
#include "select/select.h"
#include "targets/targets.h"

namespace kiln {

struct CompileOptions {
  select::Purpose purpose;
  // Work on the weights alone goes into a program of its own.
  bool freezes = false;
  MachineOptions machine;
  // Unless it is zero, backward passes give their gradients in stages of about this many bytes.
  int64_t bucket_bytes = 0;
  // If set, each stage's output is written to a file whose path starts with this.
  std::string dump_prefix;
  // Without a folder, nothing is kept on disk.
  std::string cache_folder;
  int64_t cache_bytes = 0;
  // For graphs that share their folded values: those so far, and which weight each input is.
  passes::FoldedValues* folded = nullptr;
  std::vector<int> weights;
};

struct CompiledProgram {
  Program program;
  plan::Notes notes;
  int kernels_compiled = 0;
  int kernels_reused = 0;
  // These are by stage. The stages that all parts share count for the first program.
  std::vector<std::pair<std::string, double>> seconds;
  std::string cache_warning;
};

// The program that folds a part's weights.
struct Folding {
  CompiledProgram compiled;
  std::vector<int> weights;  // its arguments, as positions among the part's
  // For each argument of the part's own program: its position among the part's, or ~k for folded
  // value k. Those that this program gives follow those that were folded before it.
  std::vector<int> sources;
};

// The forward pass, a backward one, or a stage of that.
struct CompiledPart {
  CompiledProgram compiled;
  // See passes::Part for these three.
  std::vector<int> sources;
  int pass = -1;
  std::vector<int> results;
  std::vector<passes::Storing> storing;
  std::optional<Folding> folding;
};

// See passes::Split for the first four.
struct Compilation {
  std::vector<CompiledPart> parts;
  std::vector<bool> is_read;
  size_t saved_sizes = 0;
  int saved_count = 0;
  std::vector<select::Refusal> refusals;
};

// Remembers the kernels that it has compiled. Any number of threads may use one.
class Compiler {
 public:
  Compiler() = default;
  // Has other targets than the usual ones, such as an emulator, and keeps nothing on disk.
  explicit Compiler(std::vector<std::shared_ptr<const Target>> targets)
      : targets_(std::move(targets)), may_use_disk_(false) {}

  const Targets& targets() const { return targets_; }
  // Takes a joint graph too. A failure inside Kiln writes a reproducer, and its message says where.
  Compilation compile(const ir::Graph& imported, const CompileOptions& options);
  // Compiles what a reproducer holds.
  Compilation replay(std::string_view reproducer);

 private:
  class Job;

  Targets targets_;
  bool may_use_disk_ = true;
  KernelStore kernels_;
};

}  // namespace kiln
