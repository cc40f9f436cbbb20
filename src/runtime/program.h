// A compiled program is data: buffers, steps and binaries.
#pragma once

#include <variant>

#include "base/dtype.h"
#include "runtime/binary.h"
#include "runtime/call.h"
#include "runtime/tensor_map.h"

namespace kiln {

inline constexpr int kNoBuffer = -1;

struct Buffer {
  enum class Storage : uint8_t {
    kArgument,  // the caller's
    kResult,    // what a call returns
    kTensor,    // allocated from the host, because the host gets to keep it
    kScratch,   // in `slot`
  };

  Storage storage = Storage::kScratch;
  DType dtype = DType::kOpaque;
  Device device;
  Shape sizes;
  Exprs strides;
  int slot = 0;

  // For an argument or a result:
  Expr number;                // the size that it binds, if it is a number
  bool is_addressed = false;  // Kiln reaches into it, so its strides are checked
  bool is_aligned = false;    // and it must start on a 16-byte boundary
  bool is_written = false;
  bool is_stable = false;  // such as a parameter, whose address seldom changes
};

// Scratch memory that buffers take turns in; as large as the largest of `bytes`.
struct Slot {
  static constexpr int kWholeCall = -1;

  Device device;
  int segment = kWholeCall;  // that it exists during
  Exprs bytes;
};

struct KernelCheck {
  std::string message;
  Expr bound;  // of an index; null for other checks

  bool operator==(const KernelCheck&) const = default;
};

struct Launch {
  std::shared_ptr<Binary> binary;
  std::string name;
  Device device;
  int threads = 0;  // in a block, on a GPU
  Expr work;        // items on a CPU, blocks on a GPU
  Expr cost;        // simple instructions in all
  Exprs sizes;
  std::vector<KernelCheck> checks;
  bool starts_early = false;  // on a GPU: the kernel itself waits for the one before it
  int shared_bytes = 0;       // that a block gets at launch
  std::vector<TensorMap> maps;
  // These two let steps run side by side. The first is null but for a product.
  Expr multiply_adds;
  std::vector<int> only_reads;  // positions among the operands
};

struct Step {
  std::variant<Launch, Call> action;
  std::vector<int> operands;
  std::vector<int> results;   // of a call, by position; kNoBuffer for one that is unused
  std::vector<int> creates;   // buffers that need memory before the step
  std::vector<int> releases;  // buffers that nothing uses after it
};

// A run of steps. A GPU buffer that outlives its segment is one of the host's tensors.
struct Segment {
  int begin = 0;
  int end = 0;
  // Only a segment that can be a CUDA graph has this: a kernel (to, from, bytes) for its device.
  std::optional<Launch> copier;
};

struct Program {
  std::shared_ptr<sym::Context> context;
  std::vector<Buffer> buffers;
  std::vector<int> arguments;
  std::vector<Slot> slots;
  std::vector<Step> steps;        // the last is a call whose arguments are the program's results
  std::vector<Segment> segments;  // cover all steps but the last
  std::vector<Program> bodies;    // of its branches and loops
};

// Calls `visitor` on the program, and on each that lies within it.
template <typename SomeProgram, typename Visitor>
void for_each_program(SomeProgram& program, const Visitor& visitor) {
  visitor(program);
  for (auto& body : program.bodies) for_each_program(body, visitor);
}

// Calls `visitor` on each call of those that the host must make.
template <typename Visitor>
void for_each_host_call(const Program& whole, const Visitor& visitor) {
  for_each_program(whole, [&](const Program& program) {
    for (const Step& step : std::span(program.steps).first(program.steps.size() - 1)) {
      const auto* call = std::get_if<Call>(&step.action);
      if (call != nullptr && !builtin::serves(*call)) visitor(*call);
    }
  });
}

// A call's is that of its first operand.
inline Device device_of(const Program& program, const Step& step) {
  if (const auto* launch = std::get_if<Launch>(&step.action)) return launch->device;
  return step.operands.empty() ? Device() : program.buffers[step.operands[0]].device;
}

// Checks that each number names something, that each step uses only buffers and sizes that are
// defined and still alive, that no two live buffers share a slot, and that no slot is used outside
// its segment.
void verify(const Program& program);

// The printed form is complete but for machine code, which it names by id.
std::string print(const Program& program);
using BinaryLookup = std::function<std::shared_ptr<Binary>(const std::string& id)>;
Program parse_program(std::string_view text, const BinaryLookup& find_binary);

}  // namespace kiln
