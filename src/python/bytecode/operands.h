// Finds out from the instructions what is passed to a call.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <vector>

#include "python/bytecode/code.h"

namespace kiln::python::bytecode {

struct Expression;
// Null stands for anything that is not an Expression.
using Operand = std::shared_ptr<const Expression>;

// A global, a variable or a constant, followed by attributes and items. Its Code holds its objects.
struct Expression {
  // It has the name of an attribute, or the key of an item.
  struct Step {
    nanobind::handle name;
    Operand key;
  };

  Kind kind;
  nanobind::handle root;
  std::vector<Step> steps;
};

struct Call {
  int offset = -1;  // if there is none
  std::vector<Operand> operands;
  // The compiler may end each branch of an operand with a call of its own. These are the operands
  // that there were at each jump to another such branch.
  std::vector<std::vector<Operand>> forks;
};

// The first call of the callee that ends with this instruction.
Call call_after(const Code& code, int callee);

// What holds for every call of that callee.
std::vector<Operand> operands_after(const Code& code, int callee);

// The first instruction of the chain of attributes that ends with this one.
int start_of(const Code& code, int end);

// The root and attributes that end with this instruction.
Operand expression_up_to(const Code& code, int end);

}  // namespace kiln::python::bytecode
