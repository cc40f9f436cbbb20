// Loop IR. A kernel is parallel axes, one set of reduced axes, and a graph of scalar instructions.
// The elements that share their parallel coordinates make a row.
#pragma once

#include <algorithm>
#include <array>
#include <unordered_map>

#include "ir/graph.h"

namespace kiln::loop {

struct Axis {
  Expr variable;
  Expr extent;  // a reduced axis's may depend on a parallel one
  bool reduced = false;
};

inline constexpr int kNone = -1;

enum class Code : uint8_t {
  kConstant,   // `scalar`
  kIndex,      // `expr`
  kCondition,  // `expr` >= 0
  kLoad,       // `buffer` at `expr`, or zero where `mask` is false
  kApply,      // `op` on the arguments
  kReduce,     // `reducer` over the row; of two arguments, the sum of their products
  kScan,       // `reducer` over the row so far
  kBind,       // checks 0 <= argument < `expr` under `mask`, and defines the variable x<own number>
  kNonzero,    // checks an operand of `op` under `mask`
  kStore,      // the argument to `buffer` at `expr`
};

struct CodeTraits {
  std::string_view name;
  int arity;  // which for kApply is the op's instead
  bool has_expr = false;
  bool takes_mask = false;
};

inline constexpr std::array<CodeTraits, 10> kCodes{{{"constant", 0},
                                                    {"index", 0, true},
                                                    {"condition", 0, true},
                                                    {"load", 0, true, true},
                                                    {"apply", 0},
                                                    {"reduce", 1},
                                                    {"scan", 1},
                                                    {"bind", 1, true, true},
                                                    {"nonzero", 1, false, true},
                                                    {"store", 1, true}}};

constexpr const CodeTraits& traits(Code code) { return kCodes[static_cast<size_t>(code)]; }

struct Instruction {
  Code code = Code::kConstant;
  DType dtype = DType::kBool;
  std::array<int, 3> arguments{kNone, kNone, kNone};
  Expr expr;
  const ir::Node* buffer = nullptr;
  int mask = kNone;
  ir::Op op = ir::Op::kNeg;
  ir::Reducer reducer = ir::Reducer::kSum;
  ir::Scalar scalar;
  bool accumulates = false;  // a store that combines by `reducer`
  bool per_row = false;      // a store made once for each row, not for each element
  // A store of the sum over a part's rows, at `expr` in that part's own row of the buffer.
  bool is_carried = false;
  bool is_set_aside = false;  // a store that should leave the cache to the kernel's others
  bool allows_tf32 = false;   // a sum of products
  std::string_view origin;    // the op that a failed check names

  bool operator==(const Instruction&) const = default;
  int argument_count() const {
    return static_cast<int>(std::ranges::find(arguments, kNone) - arguments.begin());
  }
  bool is_access() const { return code == Code::kLoad || code == Code::kStore; }
  bool applies(ir::Op wanted) const { return code == Code::kApply && op == wanted; }
  // Whether it stores over memory that the kernel may also read.
  bool overwrites() const {
    return code == Code::kStore && (buffer->is_external() || buffer->overwrites != nullptr);
  }
  bool is_check() const { return code == Code::kBind || code == Code::kNonzero; }
};

struct Kernel {
  sym::Context* context = nullptr;
  Device device;
  std::vector<Axis> axes;  // once normalized: parallel before reduced, each outermost first
  std::vector<Instruction> body;
  int64_t parts = 0;  // if not zero, so many parts share the rows: see column_sums.h

  bool has(Code code) const;
  // Whether its reduction has two arguments. It then has no other.
  bool is_product() const;
  bool stores_elements() const;
  int parallel_count() const;
  Expr row_count() const;
  Expr row_length() const;
};

// The node that owns the memory which `value` lives in.
const ir::Node* storage_of(const ir::Node* value);

// Whether one of them writes memory that the other uses.
bool must_take_turns(const Kernel& a, const Kernel& b);

// The instructions that `instruction` needs, those that its index names included.
std::vector<int> dependencies(const Instruction& instruction);

// Appends instructions to a kernel, each at most once.
class Builder {
 public:
  explicit Builder(Kernel& kernel) : kernel_(kernel) {}

  int add(const Instruction& instruction);
  int apply(ir::Op op, DType dtype, int a, int b = kNone, int c = kNone);
  int constant(DType dtype, ir::Scalar value);
  int index(Expr value, DType dtype);
  int reduce(ir::Reducer reducer, int value);
  Expr variable_of(int bind) const;
  const Kernel& kernel() const { return kernel_; }

 private:
  struct Hash {
    size_t operator()(const Instruction& instruction) const;
  };

  Kernel& kernel_;
  std::unordered_map<Instruction, int, Hash> known_;
};

// Copies instructions, with what they need, from one kernel into another that has other axes.
class Transplant {
 public:
  // Sees each instruction first, and returns its replacement or kNone.
  using Override = std::function<int(Transplant&, const Instruction&)>;

  // Axis variable k of `from` becomes axes[k].
  Transplant(const Kernel& from, Builder& to, Exprs axes, Override override = {});

  int copy(int id);
  // Copies every store and check.
  void copy_effects();

 private:
  const Kernel& from_;
  Builder& to_;
  Exprs axes_;
  Override override_;
  std::vector<int> copies_;
};

// The kernel with the same axes, and with what `replace` gives for an instruction, unless kNone.
Kernel rewrite(const Kernel& kernel,
               const std::function<int(Builder&, Transplant&, const Instruction&)>& replace);

}  // namespace kiln::loop
