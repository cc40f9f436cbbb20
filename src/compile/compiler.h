// The pipeline from tensor IR to a program.
#pragma once

#include "compile/kernel_store.h"
#include "ir/graph.h"
#include "plan/notes.h"
#include "runtime/program.h"

namespace kiln {

struct CompileOptions {
  int cpu_threads = 1;
  // If set, each stage's output is written to a file whose path starts with this.
  std::string dump_prefix;
  // Without a folder, nothing is kept on disk.
  std::string cache_folder;
  int64_t cache_bytes = 0;
  // The graph has been through passes::prepare, as the parts of a joint graph have.
  bool is_prepared = false;
  // See Target::architecture.
  int cpu_level = 0;
  int gpu_architecture = 0;
};

struct Compilation {
  Program program;
  plan::Notes notes;
  int kernels_compiled = 0;
  int kernels_reused = 0;
  std::vector<std::pair<std::string, double>> seconds;  // by stage
  std::string cache_warning;
};

// Remembers the kernels that it has compiled. Any number of threads may use one.
class Compiler {
 public:
  Compiler();
  // Generates CUDA for CPU tensors too, and has `emulator` make it into CPU kernels whose work
  // items are blocks. This tests the GPU's code without a GPU.
  explicit Compiler(KernelStore::Toolchain emulator, int multiprocessors = 4);

  bool emulates_gpu() const { return emulated_.is_gpu; }
  // A failure inside Kiln writes a reproducer, and its message says where.
  Compilation compile(ir::Graph& graph, const CompileOptions& options);
  // Compiles what a reproducer holds.
  Compilation replay(std::string_view reproducer);

 private:
  class Job;

  // A digest of Kiln's build and of what compiles for the target.
  std::string identify_toolchain(const Target& target);

  ForkSafeMutex mutex_;
  std::map<std::string, std::string> c_compilers_;  // identities, by command
  KernelStore kernels_;
  Target emulated_;
};

}  // namespace kiln
