// Copies instructions into a kernel whose axes are more particular, as when a loop is unrolled, and
// works out on the way whatever the ranges of values decide.
//
// A copy has the value of its original, in the type that a register holds best. Narrow floats
// become float32, and integers become int32 wherever that holds all their values.
#pragma once

#include <map>

#include "loop/kernel.h"

namespace kiln::loop {

// These are the bounds of an integer, of a bool, or of a float that is known to be a whole number.
struct Interval {
  int64_t lo;
  int64_t hi;

  bool contains(const Interval& other) const { return lo <= other.lo && other.hi <= hi; }
};

class Folding {
 public:
  explicit Folding(Kernel& into) : into_(into), out_(into) {}

  // Axis variable k of `from` becomes axes[k]. `given` says what some instructions become. `from`
  // may be the kernel that is being built.
  int copy(const Kernel& from, int id, const Exprs& axes, std::map<int, int> given = {});
  // Adds an integer expression as a value.
  int index(Expr value);
  std::optional<Interval> interval(int id) const;

 private:
  struct Source {
    const Kernel& kernel;
    const Exprs& axes;
    std::map<int, int> copies;
  };
  using Operands = std::array<int, 3>;

  int copy(Source& from, int id);
  Expr position(Source& from, Expr e);
  int load(Source& from, Instruction own);
  int bind(Source& from, Instruction own);
  int apply(Source& from, const Instruction& own);
  int cast(int x, DType to);
  int logic(ir::Op op, const Operands& x);
  int compare(ir::Op op, int a, int b);
  int choose(const Operands& x);
  int integer_op(ir::Op op, DType dtype, const Operands& x);
  int wrap(int x, DType dtype);

  DType type_of(int id) const { return into_.body[id].dtype; }
  int known(int id, std::optional<Interval> interval);
  int number(int64_t value);
  int truth(bool value);
  std::optional<int64_t> constant(int id) const;
  int as(DType dtype, int x);

  Kernel& into_;
  Builder out_;
  std::map<int, Interval> intervals_;
  std::map<int, int> low_bytes_;  // for a value, an earlier one that has the same lowest byte
};

}  // namespace kiln::loop
