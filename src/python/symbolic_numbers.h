// The nodes behind the SymInts and SymFloats of a recording. PyTorch calls their methods.
#pragma once

#include <nanobind/nanobind.h>

#include "capture/trace.h"

namespace kiln::python {

// A trace's symbols, while they are followed. To any other thread, and afterwards, each number is
// only its value.
struct Following {
  std::shared_ptr<capture::Trace> trace;
  unsigned long thread = 0;
  // Whether another thread has used one of the numbers meanwhile.
  bool has_strayed = false;

  capture::Symbols& symbols() const { return trace->symbols; }
  bool is_on();
};

struct Number {
  std::shared_ptr<Following> following;
  Argument::Kind kind;
  Expr whole;
  // A bool's value is a constant, which holds wherever these do.
  std::vector<Condition> reasons;

  // Without the symbols that are pinned, or not followed.
  Expr expr() const;
  // Gives its value, or a float's bits.
  int64_t pin() const;
};

struct SymbolicGeometry {
  std::shared_ptr<Following> following;
  capture::Geometry geometry;
};

void bind_symbolic_numbers(nanobind::module_& module);

}  // namespace kiln::python
