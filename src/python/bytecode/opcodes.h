// Sorts the opcodes of the running interpreter into a few kinds, which are the same in every
// release of Python. They are found by name, since one build serves several releases.
#pragma once

#include <cstdint>
#include <optional>

namespace kiln::python::bytecode {

enum class Kind : uint8_t {
  kGlobal,
  kVariable,
  kConstant,
  kAttribute,  // of the value before it
  kOfSuper,
  kWriteAttribute,
  kWriteGlobal,
  kWriteVariable,
  kNull,  // stands beside a callee
  kItem,
  kContains,
  kImport,
  kImportFrom,
  kMatchClass,
  kCall,
  kOther,
};

// What an opcode's argument points into.
enum class Table : uint8_t { kNone, kNames, kVariables, kConstants, kNumbers };

struct Opcode {
  Kind kind = Kind::kOther;
  Table table = Table::kNone;
  int flag_bits = 0;           // before the index, of which the lowest marks a callee
  std::optional<Kind> second;  // if it is two instructions, with four bits of argument each
  bool is_idle = false;
  bool extends_argument = false;
  bool has_argument = false;
  bool loads_method = false;
  bool is_binary_op = false;
  bool takes_keyword_names = false;  // from the stack, above its operands
  bool jumps_forward = false;
  bool is_loop_head = false;
  bool is_always_taken = false;
  bool leaves_expression = false;  // so no plain call follows for a callee before it
  bool only_pops = false;
  bool swaps = false;
};

// Must come before the functions below.
void learn_opcodes();

const Opcode& opcode_of(uint8_t number);

// From Python 3.13 on, the null follows the callee.
bool null_comes_first();

// The change in the stack's depth. A loop counts as ended, and any other jump as not taken.
int stack_effect(uint8_t number, int argument);

}  // namespace kiln::python::bytecode
