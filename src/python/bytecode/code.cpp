#include "python/bytecode/code.h"

#include <utility>

namespace kiln::python::bytecode {
namespace {

namespace nb = nanobind;

constexpr int kSubscript = 26;  // an argument of BINARY_OP, from Python 3.14 on

}  // namespace

bool Instruction::is_named(const char* text) const {
  return nb::isinstance<nb::str>(value) && PyUnicode_CompareWithASCIIString(value.ptr(), text) == 0;
}

bool contains(nb::handle sequence, nb::handle value) {
  const int answer = PySequence_Contains(sequence.ptr(), value.ptr());
  if (answer < 0) throw nb::python_error();
  return answer != 0;
}

Code::Code(nb::handle code)
    : positional_count(nb::cast<int>(code.attr("co_argcount"))),
      parameter_count(positional_count + nb::cast<int>(code.attr("co_kwonlyargcount"))),
      locals(nb::cast<nb::tuple>(code.attr("co_varnames"))),
      cells(nb::cast<nb::tuple>(code.attr("co_cellvars"))),
      free_variables(nb::cast<nb::tuple>(code.attr("co_freevars"))),
      bytes_(nb::cast<nb::bytes>(code.attr("co_code"))),
      names_(nb::cast<nb::tuple>(code.attr("co_names"))),
      constants_(nb::cast<nb::tuple>(code.attr("co_consts"))),
      variables_(nb::handle(locals)) {
  for (const nb::handle name : cells) {
    if (!contains(locals, name)) variables_.append(name);
  }
  variables_.extend(free_variables);
  const auto* raw = static_cast<const uint8_t*>(bytes_.data());
  const auto length = static_cast<int>(bytes_.size());
  int high = 0;
  for (int offset = 0; offset + 1 < length; offset += 2) {
    const Opcode& opcode = opcode_of(raw[offset]);
    const int argument = high | raw[offset + 1];
    high = opcode.extends_argument ? argument << 8 : 0;
    if (!opcode.extends_argument && !opcode.is_idle) add(offset, raw[offset], argument);
  }
}

void Code::add(int offset, uint8_t number, int argument) {
  const Opcode& opcode = opcode_of(number);
  if (opcode.second) {
    for (const auto& [kind, index] :
         {std::pair(opcode.kind, argument / 16), std::pair(*opcode.second, argument % 16)})
      steps_.push_back({kind, look_up(opcode.table, index), offset, number, index});
    return;
  }
  const Kind kind = opcode.is_binary_op && argument == kSubscript ? Kind::kItem : opcode.kind;
  const bool marks_call = opcode.flag_bits > 0 ? argument % 2 != 0 : opcode.loads_method;
  steps_.push_back({kind, look_up(opcode.table, argument >> opcode.flag_bits), offset, number,
                    argument, marks_call});
}

// Code can be made by hand, so an index is checked.
nb::object Code::look_up(Table table, int index) const {
  if (table == Table::kNone) return nb::none();
  if (table == Table::kNumbers) return nb::int_(index);
  PyObject* found =
      table == Table::kVariables
          ? PyList_GetItem(variables_.ptr(), index)
          : PyTuple_GetItem((table == Table::kNames ? names_ : constants_).ptr(), index);
  if (found == nullptr) throw nb::python_error();
  return nb::borrow(found);
}

int Code::target_of(const Instruction& jump) const {
  // Its distance counts from after its cache, which reads as zeros.
  const auto* raw = static_cast<const uint8_t*>(bytes_.data());
  int start = jump.offset + 2;
  while (std::cmp_less(start, bytes_.size()) && raw[start] == 0) start += 2;
  return start + 2 * jump.argument;
}

bool Code::has_merge(int first, int last) const {
  for (int k = 0; k < first; ++k) {
    if (!opcode_of(steps_[k].opcode).jumps_forward) continue;
    const int target = target_of(steps_[k]);
    if ((*this)[first].offset < target && target <= (*this)[last].offset) return true;
  }
  return false;
}

}  // namespace kiln::python::bytecode
