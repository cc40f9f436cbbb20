// The results are made of the named tuples in python/kiln/_guards, whose classes are passed in.
#include "python/bytecode/bind.h"

#include "python/bytecode/code.h"
#include "python/bytecode/operands.h"
#include "python/bytecode/uses.h"

namespace kiln::python {
namespace {

namespace nb = nanobind;
using namespace bytecode;

nb::object to_python(const Operand& operand, nb::handle expression_class) {
  if (!operand) return nb::none();
  nb::list steps;
  for (const auto& [name, key] : operand->steps)
    steps.append(key ? to_python(key, expression_class) : nb::borrow(name));
  return expression_class(operand->kind, operand->root, nb::tuple(steps));
}

nb::tuple to_python(const std::vector<Operand>& operands, nb::handle expression_class) {
  nb::list all;
  for (const Operand& operand : operands) all.append(to_python(operand, expression_class));
  return nb::tuple(all);
}

nb::list decode(nb::handle object) {
  const Code code(object);
  nb::list all;
  for (int k = 0; k < code.size(); ++k) {
    const auto& [kind, value, offset, opcode, argument, marks_call] = code[k];
    all.append(nb::make_tuple(kind, value, offset, opcode, argument, marks_call));
  }
  return all;
}

nb::dict find_calls(nb::handle object, const nb::str& name, nb::handle expression_class) {
  const Code code(object);
  nb::dict calls;
  for (int k = 0; k < code.size(); ++k) {
    if (code[k].kind != Kind::kGlobal || !code[k].value.equal(name)) continue;
    const Call call = call_after(code, k);
    calls[nb::int_(call.offset)] = to_python(call.operands, expression_class);
  }
  return calls;
}

nb::tuple find_uses(nb::handle object, nb::handle chain_class, nb::handle import_class,
                    nb::handle expression_class) {
  const Code code(object);
  const Uses uses = uses_of(code);
  nb::dict chains;
  for (const auto& [root, statement, attributes, is_called, is_passed, operands] : uses.chains) {
    nb::list names;
    for (const nb::handle name : attributes) names.append(name);
    const nb::object start =
        statement ? import_class(root, statement->level, statement->has_from) : nb::borrow(root);
    chains[chain_class(start, nb::tuple(names), is_called, is_passed,
                       to_python(operands, expression_class))] = nb::none();
  }
  nb::list computed;
  for (const auto& [owner, name] : uses.computed) {
    const nb::tuple pair = to_python(std::vector{owner, name}, expression_class);
    if (!contains(computed, pair)) computed.append(pair);
  }
  return nb::make_tuple(chains, uses.names, uses.called, uses.passed, computed, uses.names_of_self,
                        uses.matches_classes);
}

}  // namespace

void bind_bytecode(nb::module_& module) {
  learn_opcodes();
  nb::enum_<Kind>(module, "InstructionKind")
      .value("GLOBAL", Kind::kGlobal)
      .value("VARIABLE", Kind::kVariable)
      .value("CONSTANT", Kind::kConstant)
      .value("ATTRIBUTE", Kind::kAttribute)
      .value("OF_SUPER", Kind::kOfSuper)
      .value("WRITE_ATTRIBUTE", Kind::kWriteAttribute)
      .value("WRITE_GLOBAL", Kind::kWriteGlobal)
      .value("WRITE_VARIABLE", Kind::kWriteVariable)
      .value("NULL", Kind::kNull)
      .value("ITEM", Kind::kItem)
      .value("CONTAINS", Kind::kContains)
      .value("IMPORT", Kind::kImport)
      .value("IMPORT_FROM", Kind::kImportFrom)
      .value("MATCH_CLASS", Kind::kMatchClass)
      .value("CALL", Kind::kCall)
      .value("OTHER", Kind::kOther);
  module.def("decode", decode).def("find_calls", find_calls).def("find_uses", find_uses);
}

}  // namespace kiln::python
