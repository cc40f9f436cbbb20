// What a piece of code can read. python/kiln/_guards/uses.py says what each field means.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <utility>
#include <vector>

#include "python/bytecode/code.h"
#include "python/bytecode/operands.h"

namespace kiln::python::bytecode {

struct Import {
  nanobind::handle level;
  bool has_from;
};

struct Chain {
  nanobind::handle root;  // the name of a global, or of the module that is imported
  std::optional<Import> statement;
  std::vector<nanobind::handle> attributes;
  bool is_called = false;
  bool is_passed = false;
  std::vector<Operand> operands;
};

// The lists may have repeats. The Code holds their objects.
struct Uses {
  std::vector<Chain> chains;
  nanobind::set names;
  nanobind::set called;
  nanobind::set passed;
  std::vector<std::pair<Operand, Operand>> computed;
  nanobind::set names_of_self;
  bool matches_classes = false;
};

Uses uses_of(const Code& code);

}  // namespace kiln::python::bytecode
