// A code object, as a list of instructions.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

#include "python/bytecode/opcodes.h"

namespace kiln::python::bytecode {

struct Instruction {
  Kind kind = Kind::kOther;
  nanobind::object value = nanobind::none();  // a name or a constant
  int offset = 0;
  uint8_t opcode = 0;
  int argument = 0;
  bool marks_call = false;  // it is, or it starts, a callee

  [[nodiscard]] bool is_named(const char* text) const;
  // Whether an expression can start with it.
  [[nodiscard]] bool is_root() const {
    return kind == Kind::kGlobal || kind == Kind::kVariable || kind == Kind::kConstant;
  }
};

class Code {
 public:
  explicit Code(nanobind::handle code);

  [[nodiscard]] int size() const { return static_cast<int>(steps_.size()); }
  // Beyond either end there are only instructions of no known kind.
  const Instruction& operator[](int k) const { return k >= 0 && k < size() ? steps_[k] : outside_; }

  // The offset at which a jump forward arrives.
  [[nodiscard]] int target_of(const Instruction& jump) const;
  // Whether a jump forward arrives after the instruction `first`, and not after `last`.
  [[nodiscard]] bool has_merge(int first, int last) const;

  const int positional_count;
  const int parameter_count;  // without `*args` and `**kwargs`
  const nanobind::tuple locals;
  const nanobind::tuple cells;
  const nanobind::tuple free_variables;

 private:
  void add(int offset, uint8_t number, int argument);
  [[nodiscard]] nanobind::object look_up(Table table, int index) const;

  nanobind::bytes bytes_;
  nanobind::tuple names_;
  nanobind::tuple constants_;
  nanobind::list variables_;
  std::vector<Instruction> steps_;
  Instruction outside_;
};

// Of a tuple or a list.
bool contains(nanobind::handle sequence, nanobind::handle value);

}  // namespace kiln::python::bytecode
