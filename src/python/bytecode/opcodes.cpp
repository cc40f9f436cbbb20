#include "python/bytecode/opcodes.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <array>
#include <string_view>

namespace kiln::python::bytecode {
namespace {

namespace nb = nanobind;
using namespace nb::literals;
using enum Kind;
using enum Table;

struct Row {
  std::string_view name;
  Opcode opcode;
};

constexpr auto kRows = std::to_array<Row>({
    {"LOAD_GLOBAL", {kGlobal, kNames, 1}},
    {"LOAD_NAME", {kGlobal, kNames}},
    {"LOAD_FROM_DICT_OR_GLOBALS", {kGlobal, kNames}},
    {"LOAD_FAST", {kVariable, kVariables}},
    {"LOAD_FAST_CHECK", {kVariable, kVariables}},
    {"LOAD_FAST_BORROW", {kVariable, kVariables}},
    {"LOAD_DEREF", {kVariable, kVariables}},
    {"LOAD_CONST", {kConstant, kConstants}},
    {"LOAD_SMALL_INT", {kConstant, kNumbers}},
    {"LOAD_ATTR", {kAttribute, kNames, 1}},
    {"LOAD_METHOD", {.kind = kAttribute, .table = kNames, .loads_method = true}},
    {"LOAD_SUPER_ATTR", {kOfSuper, kNames, 2}},
    {"STORE_ATTR", {kWriteAttribute, kNames}},
    {"DELETE_ATTR", {kWriteAttribute, kNames}},
    {"STORE_GLOBAL", {kWriteGlobal, kNames}},
    {"DELETE_GLOBAL", {kWriteGlobal, kNames}},
    {"STORE_FAST", {kWriteVariable, kVariables}},
    {"STORE_DEREF", {kWriteVariable, kVariables}},
    {"LOAD_FAST_LOAD_FAST", {kVariable, kVariables, 0, kVariable}},
    {"LOAD_FAST_BORROW_LOAD_FAST_BORROW", {kVariable, kVariables, 0, kVariable}},
    {"STORE_FAST_LOAD_FAST", {kWriteVariable, kVariables, 0, kVariable}},
    {"STORE_FAST_STORE_FAST", {kWriteVariable, kVariables, 0, kWriteVariable}},
    {"PUSH_NULL", {kNull}},
    {"BINARY_SUBSCR", {kItem}},
    {"BINARY_OP", {.is_binary_op = true}},
    {"CONTAINS_OP", {kContains}},
    {"IMPORT_NAME", {kImport, kNames}},
    {"IMPORT_FROM", {kImportFrom, kNames}},
    {"MATCH_CLASS", {kMatchClass}},
    {"CALL", {kCall}},
    {"CALL_KW", {.kind = kCall, .takes_keyword_names = true}},
    {"CALL_FUNCTION_EX", {.leaves_expression = true}},
    {"FOR_ITER", {.is_loop_head = true}},
    {"JUMP_FORWARD", {.is_always_taken = true}},
    {"SWAP", {.swaps = true}},
    {"EXTENDED_ARG", {.extends_argument = true}},
    {"CACHE", {.is_idle = true}},
    {"NOP", {.is_idle = true}},
    {"PRECALL", {.is_idle = true}},
    {"KW_NAMES", {.is_idle = true}},
    {"NOT_TAKEN", {.is_idle = true}},
    {"RESUME", {.is_idle = true}},
});

bool is_before(unsigned long minor) { return Py_Version < (3UL << 24 | minor << 16); }

Opcode describe(std::string_view name, bool is_jump, bool has_argument) {
  const auto* row = std::ranges::find(kRows, name, &Row::name);
  Opcode opcode = row != kRows.end() ? row->opcode : Opcode{};
  if (name == "LOAD_ATTR" && is_before(12)) opcode.flag_bits = 0;
  const bool is_backward = name.find("BACKWARD") != std::string_view::npos;
  opcode.has_argument = has_argument;
  opcode.jumps_forward = is_jump && !is_backward;
  opcode.leaves_expression |= is_backward || name.starts_with("RETURN");
  opcode.only_pops = name.starts_with("POP_") || name.starts_with("JUMP");
  return opcode;
}

struct Interpreter {
  std::array<Opcode, 256> opcodes;
  nb::handle stack_effect;
};

// Filled when the extension is imported, since an import could give up the GIL later on.
Interpreter interpreter;

}  // namespace

void learn_opcodes() {
  const nb::module_ module = nb::module_::import_("opcode");
  const auto names = nb::cast<nb::list>(module.attr("opname"));
  const nb::set jumps{nb::handle(module.attr("hasjrel"))};
  const auto first_with_argument = nb::cast<size_t>(module.attr("HAVE_ARGUMENT"));
  for (size_t k = 0; k < interpreter.opcodes.size(); ++k) {
    interpreter.opcodes[k] =
        describe(nb::cast<std::string_view>(names[k]), jumps.contains(k), k >= first_with_argument);
  }
  interpreter.stack_effect = nb::getattr(module, "stack_effect").release();
}

const Opcode& opcode_of(uint8_t number) { return interpreter.opcodes[number]; }

bool null_comes_first() { return is_before(13); }

int stack_effect(uint8_t number, int argument) {
  const Opcode& opcode = opcode_of(number);
  const nb::object given = opcode.has_argument ? nb::cast(argument) : nb::none();
  return nb::cast<int>(interpreter.stack_effect(number, given, "jump"_a = opcode.is_loop_head));
}

}  // namespace kiln::python::bytecode
