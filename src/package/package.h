// One file with a program, its kernels and its weights. docs/package-format.md describes it.
#pragma once

#include "runtime/host.h"
#include "runtime/program.h"

namespace kiln::package {

inline constexpr uint32_t kFormatVersion = 1;

// As DLPack has it, so that it covers the types that only libtorch computes on.
struct ElementType {
  int code = 0;
  int bits = 0;
  bool operator==(const ElementType&) const = default;
};

// Such as float32.
void append(std::string& out, ElementType type);

// An input or an output, with the sizes that it may have.
struct Port {
  std::string name;
  ElementType type;
  Device device;
  Shape sizes;
};

// What is passed as one of the program's arguments.
struct Source {
  enum class Kind : uint8_t {
    kInput,   // `number`
    kWeight,  // `data`, laid out as the argument is
    kState,   // the same, but each instance writes to a copy
    kSize,    // that the argument binds, which follows from the inputs' sizes
  };
  Kind kind = Kind::kInput;
  int number = 0;
  std::string name;
  ElementType type;
  std::string_view data;
};

// What a call names by number: a dtype, a device, a layout or a memory_format, by PyTorch's name.
struct Constant {
  std::string kind;
  std::string value;
};

struct Package {
  std::shared_ptr<char> file;  // its bytes, if it was opened from one
  size_t file_bytes = 0;
  std::string cpu_level;
  int gpu_architecture = 0;  // 0 without GPU kernels
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<Source> sources;
  std::vector<Constant> constants;
  std::string structure;  // of arguments and results, for Python
  Program program;

  // The ops that only PyTorch can run, each once.
  std::vector<std::string> pytorch_ops() const;
};

// Replaces the file in one step, or not at all, even across a power cut. Sources with the same
// `data` are stored once.
void write(const Package& package, const std::string& path);

// The result points into `bytes`, which must start on a 64-byte boundary.
Package read(std::string_view bytes);
// The result has a copy of the file, so that nothing that happens to the file can reach it.
Package open(const std::string& path);
// Of an opened package, frees the `data` of the weights that have now been copied to a GPU.
void forget_gpu_weights(const Package& package);
// Throws unless this machine can run its kernels.
void check_machine(const Package& package);

struct Given {
  ElementType type;
  Device device;
  Extents sizes;
};

// The value of each of the program's sizes that the inputs decide. Throws if they do not fit.
std::vector<int64_t> check_inputs(const Package& package, std::span<const Given> inputs);
// Such as "float32[s0, 6] on cpu, with s0 from 1 to 1024".
std::string describe(const Port& port);

}  // namespace kiln::package
