// Builds tensor IR. Pointwise operands broadcast as in PyTorch, but their types must agree.
#pragma once

#include "ir/graph.h"

namespace kiln::ir {

// Thrown when shapes cannot be shown to fit, or an op is asked for on a type that lacks it.
// The importer then hands the op to PyTorch.
struct Unsupported {
  std::string why;
};

// A value under construction, with arithmetic operators.
class Term {
 public:
  Term() = default;
  Term(Value value) : value_(value) {}       // NOLINT(google-explicit-constructor)
  operator Value() const { return value_; }  // NOLINT(google-explicit-constructor)
  Value operator->() const { return value_; }

 private:
  Value value_ = nullptr;
};

// A pointwise operand: a value, or a number that takes the type of the others.
class Operand {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  Operand(Term value) : value_(value) {}
  Operand(double number) : number_(number) {}
  Operand(int number) : number_(number) {}
  Operand(Expr size) : size_(size) {}
  // NOLINTEND(google-explicit-constructor)

  Value value() const { return value_; }
  Term like(Term other) const;

 private:
  Value value_ = nullptr;
  double number_ = 0;
  Expr size_;
};

Term constant(Graph& graph, DType dtype, Device device, Scalar scalar, Shape shape = {});
Term index_value(Graph& graph, DType dtype, Device device, Expr expr, Shape shape = {});
// Each element's position along `dim`.
Term positions(Term like, int dim, DType dtype = DType::kI64);
Term cast(Term x, DType dtype);
inline Term widen(Term x) { return cast(x, math_type(x->dtype)); }
Term apply(Op op, std::initializer_list<Operand> operands);

inline Term operator+(Operand a, Operand b) { return apply(Op::kAdd, {a, b}); }
inline Term operator-(Operand a, Operand b) { return apply(Op::kSub, {a, b}); }
inline Term operator*(Operand a, Operand b) { return apply(Op::kMul, {a, b}); }
inline Term operator/(Operand a, Operand b) { return apply(Op::kDiv, {a, b}); }
// Exact matches, which keep the built-in arithmetic on pointers from applying.
inline Term operator-(Term a, Term b) { return apply(Op::kSub, {a, b}); }
inline Term operator+(Term a, double b) { return apply(Op::kAdd, {a, b}); }
inline Term operator-(Term a, double b) { return apply(Op::kSub, {a, b}); }
inline Term operator+(Term a, int b) { return apply(Op::kAdd, {a, b}); }
inline Term operator-(Term a, int b) { return apply(Op::kSub, {a, b}); }
inline Term operator+(int a, Term b) { return apply(Op::kAdd, {a, b}); }
inline Term operator&(Term a, Term b) { return apply(Op::kAnd, {a, b}); }
inline Term operator|(Term a, Term b) { return apply(Op::kOr, {a, b}); }
inline Term operator-(Term a) { return apply(Op::kNeg, {a}); }
inline Term operator~(Term a) { return apply(Op::kNot, {a}); }
inline Term eq(Operand a, Operand b) { return apply(Op::kEq, {a, b}); }
inline Term ne(Operand a, Operand b) { return apply(Op::kNe, {a, b}); }
inline Term lt(Operand a, Operand b) { return apply(Op::kLt, {a, b}); }
inline Term le(Operand a, Operand b) { return apply(Op::kLe, {a, b}); }
inline Term gt(Operand a, Operand b) { return lt(b, a); }
inline Term ge(Operand a, Operand b) { return le(b, a); }
inline Term maximum(Operand a, Operand b) { return apply(Op::kMax, {a, b}); }
inline Term minimum(Operand a, Operand b) { return apply(Op::kMin, {a, b}); }
inline Term where(Term condition, Operand a, Operand b) {
  return apply(Op::kWhere, {condition, a, b});
}
inline Term exp(Term x) { return apply(Op::kExp, {x}); }
inline Term log(Term x) { return apply(Op::kLog, {x}); }
inline Term log1p(Term x) { return apply(Op::kLog1p, {x}); }
inline Term tanh(Term x) { return apply(Op::kTanh, {x}); }
inline Term sqrt(Term x) { return apply(Op::kSqrt, {x}); }
inline Term rsqrt(Term x) { return apply(Op::kRsqrt, {x}); }
inline Term abs(Term x) { return apply(Op::kAbs, {x}); }
inline Term floor(Term x) { return apply(Op::kFloor, {x}); }
inline Term is_nan(Term x) { return ne(x, x); }
// `x`, but an error wherever it is needed and `is_valid` is false.
inline Term checked(Term x, Term is_valid) { return where(apply(Op::kRequire, {is_valid}), x, 0); }

// `map` and `conditions` are written in dim_variables(shape).
Term view(Term x, Shape shape, Exprs map, const Exprs& conditions = {}, Scalar fill = {});
Term reshape(Term x, Shape shape);
Term broadcast(Term x, const Shape& shape);
Shape broadcast_shape(const Shape& a, const Shape& b);
Term permute(Term x, std::span<const int> order);
Term slice(Term x, int dim, Expr start, Expr length, int64_t step = 1);
// Adds `before` and `after` elements on each dimension; negative amounts crop.
Term pad(Term x, const Exprs& before, const Exprs& after, Scalar fill = {});
Term concat(const std::vector<Term>& parts, int dim);

// An index tensor, with the size that its elements must stay under.
struct Indirect {
  Term index;
  Expr bound;
};

// The variable that stands for indirect[number] in a map.
Expr indirect_variable(const std::vector<Indirect>& indirect, int number);
Term gather(Term x, Shape shape, Exprs map, const std::vector<Indirect>& indirect);
Term scatter(Term base, Term updates, Exprs map, const std::vector<Indirect>& indirect,
             std::optional<Reducer> combine = {});

Term reduce(Reducer reducer, Term x, std::vector<int> dims);
inline Term sum(Term x, std::vector<int> dims) { return reduce(Reducer::kSum, x, std::move(dims)); }
// The same as sum(left * right, dims), for operands of one rank. Where each has rows of its own,
// they are read a block at a time. With `allows_one_row`, only the right one needs rows for that.
Term product(Term left, Term right, std::vector<int> dims, bool allows_tf32 = false,
             bool allows_one_row = false);
Term scan(Reducer reducer, Term x, int dim);
// Without strides, the layout pass chooses them.
Term copy(Term x, std::optional<Exprs> strides, bool fresh);

// A node of `like`'s type, for the caller to complete and add.
Node derived(Prim prim, const Node* like, std::vector<Value> operands);

}  // namespace kiln::ir
