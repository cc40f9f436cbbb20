// Interned integer expressions that know their bounds. They describe sizes, strides and indices.
// Construction simplifies, so equal polynomials are the same object.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace kiln::sym {

inline constexpr int64_t kInfinity = INT64_MAX;

enum class Kind : uint8_t { kConst, kVar, kSum, kProduct, kFloorDiv, kMod, kMin, kMax };

// What a variable stands for. All but sizes range over [0, extent).
enum class Role : uint8_t {
  kSize,      // s0: bound by an argument or a step
  kDim,       // i0: a dimension of a tensor
  kIndirect,  // x0: an index read from a tensor
  kAxis,      // a0: a loop of a kernel
  kLane,      // l0: a position within a vector
  kSlack,     // e0: the distance of a size from its least value, in proofs
};

class Context;
struct Node;

class Expr {
 public:
  Expr() = default;
  explicit Expr(const Node* node) : node_(node) {}

  const Node* operator->() const { return node_; }
  explicit operator bool() const { return node_ != nullptr; }
  bool operator==(const Expr&) const = default;

  Context& context() const;
  std::optional<int64_t> constant() const;
  bool is(int64_t value) const { return constant() == value; }
  bool uses(Role role) const;
  bool uses(Expr variable) const;
  // Whether it depends on anything but sizes.
  bool uses_indices() const;

 private:
  const Node* node_ = nullptr;
};

using Exprs = std::vector<Expr>;

struct ScaledExpr {
  int64_t coefficient;
  Expr expr;
  bool operator==(const ScaledExpr&) const = default;
};

struct Node {
  Kind kind = Kind::kConst;
  Role role = Role::kSize;
  int64_t value = 0;              // a constant, the constant of a sum, or a variable's number
  std::vector<ScaledExpr> terms;  // the operands; only a sum's have coefficients other than 1
  Expr extent;                    // of an index variable

  // Derived when the node is interned.
  Context* context = nullptr;
  uint32_t id = 0;
  uint8_t roles = 0;
  int64_t lo = 0;
  int64_t hi = 0;
  int64_t hint = 0;  // the value on the example input, with all indices zero

  Expr operand(size_t which) const { return terms[which].expr; }
};

// Owns expressions. Building is for one thread; any number may read.
class Context {
 public:
  Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  Expr constant(int64_t value);
  Exprs constants(std::span<const int64_t> values);
  Expr new_size(int64_t lo, int64_t hi, int64_t hint);
  const Exprs& sizes() const { return sizes_; }
  // The variable, or zero for a position in a dimension of size one.
  Expr index(Role role, int64_t number, Expr extent);
  // An index variable for each extent, numbered from zero.
  Exprs indices(Role role, std::span<const Expr> extents);

  // Takes the node as it is; for the simplifier's use.
  Expr intern(Node node);

 private:
  struct Table;
  std::unique_ptr<Table> table_;
  Exprs sizes_;
};

inline Context& Expr::context() const { return *node_->context; }
inline std::optional<int64_t> Expr::constant() const {
  return node_->kind == Kind::kConst ? std::optional(node_->value) : std::nullopt;
}
inline bool Expr::uses(Role role) const {
  return (node_->roles >> static_cast<int>(role) & 1) != 0;
}
inline bool Expr::uses_indices() const { return node_->roles > 1; }

Expr operator+(Expr a, Expr b);
Expr operator*(Expr a, Expr b);
Expr operator*(Expr a, int64_t b);
inline Expr operator-(Expr a) { return a * -1; }
inline Expr operator-(Expr a, Expr b) { return a + -b; }
inline Expr operator+(Expr a, int64_t b) { return a + a.context().constant(b); }
inline Expr operator-(Expr a, int64_t b) { return a + -b; }

// Division rounds down and the remainder takes the divisor's sign, as in Python.
// Dividing by zero gives zero, since only empty tensors do it.
Expr operator/(Expr a, Expr b);
Expr operator%(Expr a, Expr b);
inline Expr operator/(Expr a, int64_t b) { return a / a.context().constant(b); }
inline Expr operator%(Expr a, int64_t b) { return a % a.context().constant(b); }
inline Expr ceil_div(Expr a, Expr b) { return (a + b - 1) / b; }
inline Expr ceil_div(Expr a, int64_t b) { return (a + (b - 1)) / b; }
// a / b, where that provably leaves no remainder.
std::optional<Expr> exact_div(Expr a, Expr b);
bool is_multiple(Expr a, int64_t b);

Expr min(Expr a, Expr b);
Expr max(Expr a, Expr b);

// True only if provable; false means "unknown".
bool is_nonnegative(Expr e);
inline bool is_less(Expr a, Expr b) { return is_nonnegative(b - a - 1); }

// Replaces each variable for which `replacement` gives a non-null expression.
Expr substitute(Expr e, const std::function<Expr(Expr)>& replacement);
// Replaces variable k of `role` by values[k].
Expr substitute(Expr e, Role role, std::span<const Expr> values);
Expr substitute(Expr e, Expr variable, Expr value);

// Calls `visitor` on `e` and all that it contains, operands first.
void visit(Expr e, const std::function<void(Expr)>& visitor);

int64_t evaluate(Expr e, const std::function<int64_t(Expr)>& value_of_variable);

}  // namespace kiln::sym

namespace kiln {
using sym::Expr;
using sym::Exprs;
}  // namespace kiln
