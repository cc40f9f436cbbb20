// A call that the host makes on Kiln's behalf. Tensor IR and programs hold the same description.
#pragma once

#include <array>
#include <bit>

#include "sym/layout.h"

namespace kiln {

struct Argument {
  enum class Kind : uint8_t {
    kNone,
    kBool,    // `expr` is nonzero
    kInt,     // `expr`
    kFloat,   // `expr` holds the bits of a double
    kString,  // `text`
    kList,    // `items`
    kTensor,  // `layout` on operand `number`; without a layout, that operand as it is
    kObject,  // the host's constant `number`: a dtype, a device, a generator
  };

  Kind kind = Kind::kNone;
  Expr expr;
  int number = 0;
  std::optional<Layout> layout;
  std::string text;
  std::vector<Argument> items;
};

struct Call {
  static constexpr int kAllResults = -1;

  std::string name;   // such as aten.sort.default
  int function = -1;  // the host's constant to call; if negative, the host looks the name up
  std::vector<Argument> arguments;
  // Keeps its place among other such calls, and runs even if its results are unused.
  bool has_effect = false;
  // Writes to an operand, so it runs after everything that precedes it.
  bool mutates = false;
  // Neither keeps nor returns an operand, so operands may live in Kiln's scratch memory.
  bool borrows = false;
  // Takes its one result as a last argument, and writes into it.
  bool writes_out = false;
  // Unless its results have the sizes that the program expects, the run stops as a miss. Nothing
  // that follows it starts before it.
  bool checks = false;
  // It only waits for work that an earlier call began, so it may come as late as its results allow.
  bool waits = false;
  // Set where an op's dropout is off. The results after this many, and any operands that are not
  // on its device, describe that dropout, so nothing depends on their content.
  int live_results = kAllResults;
};

// Calls that the runtime serves itself.
namespace builtin {
// (tensor) -> its one element, as a number.
inline constexpr std::string_view kRead = "kiln.read";
// (condition, message)
inline constexpr std::string_view kAssert = "kiln.assert";
// (CUDA index, count) -> the seed and offset of that many numbers, taken from the GPU's generator.
inline constexpr std::string_view kDraw = "kiln.draw";

// (number, number): a miss unless they are equal.
inline constexpr std::string_view kExpect = "kiln.expect";

// (left, right, addend or None, workspace, alpha, beta, allows TF32), on a GPU: see Product.
inline constexpr std::string_view kProduct = "kiln.product";
// (keys, whether the largest come first, Ranking), on a CPU: see RankedRows.
inline constexpr std::string_view kRank = "kiln.rank";

// These two run a pair of the program's bodies. Their arguments are the number of the first body,
// and lists of sizes, of their own tensors, and of further tensors. A body takes those in order.
// kIf has one tensor of its own, which the bodies do not get, and runs the first if that is true.
inline constexpr std::string_view kIf = "kiln.if";
// While the first body gives true, the second's results replace the call's own tensors.
inline constexpr std::string_view kWhile = "kiln.while";

inline bool runs_bodies(const Call& call) { return call.name == kIf || call.name == kWhile; }
inline bool serves(const Call& call) { return call.name.starts_with("kiln.") && call.function < 0; }
}  // namespace builtin

// Calls `visitor` on each argument that is not a list.
template <typename Arguments, typename Visitor>
void for_each_leaf(Arguments& arguments, const Visitor& visitor) {
  for (auto& argument : arguments) {
    if (argument.kind == Argument::Kind::kList) {
      for_each_leaf(argument.items, visitor);
    } else {
      visitor(argument);
    }
  }
}

void append(std::string& out, const Call& call);
Call parse_call(Scanner& in, sym::Context& context);

}  // namespace kiln
