#include "python/bytecode/uses.h"

#include <algorithm>

namespace kiln::python::bytecode {
namespace {

namespace nb = nanobind;
using enum Kind;

bool is_link(const Instruction& step) {
  return step.kind == kAttribute || step.kind == kWriteAttribute;
}

// Such native methods reach an attribute by a computed name, and their call raises no event.
bool takes_computed_name(const Instruction& step) {
  return step.is_named("__getattribute__") || step.is_named("__setattr__") ||
         step.is_named("__delattr__");
}

bool is_probe(const Instruction& step) {
  return step.kind == kGlobal && step.marks_call &&
         (step.is_named("getattr") || step.is_named("hasattr"));
}

Operand first_of(const std::vector<Operand>& operands) {
  return operands.empty() ? nullptr : operands.front();
}

class Reader {
 public:
  explicit Reader(const Code& code) : code_(code), fixed_(nb::handle(code.free_variables)) {
    for (int k = 0; k < code.parameter_count; ++k) fixed_.add(code.locals[k]);
    for (int k = 0; k < code.size(); ++k) {
      if (code[k].kind == kWriteVariable) fixed_.discard(code[k].value);
    }
    if (code.positional_count > 0)
      self_ = std::make_shared<Expression>(Expression{kVariable, code.locals[0]});
  }

  Uses read() && {
    for (int k = 0; k < code_.size(); ++k) {
      if (code_[k].kind == kImport) read_import(k);
    }
    for (int k = 0; k < code_.size(); ++k) read_step(k);
    for (const nb::handle name : names_of_others_) uses_.names_of_self.discard(name);
    return std::move(uses_);
  }

 private:
  void read_step(int k) {
    const Instruction& step = code_[k];
    if (step.kind == kGlobal) {
      read_chain(k, {.root = step.value});
    } else if (step.kind == kVariable) {
      read_variable(k);
    } else if (step.kind == kAttribute || step.kind == kOfSuper) {
      read_attribute(k);
    } else if (step.kind == kWriteAttribute) {
      uses_.names.add(step.value);
    } else if (step.kind == kWriteGlobal) {
      uses_.chains.push_back({.root = step.value});
    } else if (step.kind == kMatchClass) {
      uses_.matches_classes = true;
      for (const nb::handle name : code_[k - 1].value) pass_attribute(name);
    }
  }

  void read_import(int k) {
    const nb::handle listed = code_[k - 1].value;
    const nb::tuple names = listed.is_none() ? nb::tuple() : nb::tuple(listed);
    Chain own{code_[k].value, Import{code_[k - 2].value, !listed.is_none()}};
    uses_.chains.push_back(own);
    const auto pass_on = [&] { uses_.chains.emplace_back(own).is_passed = true; };
    while (++k < code_.size()) {
      const Instruction& step = code_[k];
      if (step.kind == kImportFrom) {
        if (!names.empty()) own.attributes.clear();
        own.attributes.push_back(step.value);
        uses_.chains.push_back(own);
      } else if (step.kind == kWriteVariable || step.kind == kWriteGlobal) {
        imported_.emplace_back(step.value, own);
        if (step.kind == kWriteGlobal || contains(code_.cells, step.value)) pass_on();
        if (names.empty()) return;
        if (!own.attributes.empty() && own.attributes.back().equal(names[names.size() - 1])) return;
      } else if (step.kind != kOther) {
        return pass_on();
      }
    }
  }

  void read_variable(int k) {
    const nb::handle name = code_[k].value;
    bool is_imported = false;
    for (const auto& [variable, chain] : imported_) {
      if (!variable.equal(name)) continue;
      is_imported = true;
      read_chain(k, chain);
    }
    if (!is_imported && contains(code_.free_variables, name)) note_call_or_pass(k);
  }

  // Adds to the chain what follows the instruction that loads it.
  void read_chain(int start, Chain chain) {
    int end = start;
    while (is_link(code_[end + 1]) && (end == start || !code_[end].marks_call)) {
      chain.attributes.push_back(code_[++end].value);
      if (code_[end].kind == kWriteAttribute) break;
    }
    const Instruction& last = code_[end];
    const bool is_written = last.kind == kWriteAttribute;
    chain.is_called = !is_written && is_callee(end);
    chain.is_passed = !(chain.is_called || is_written || is_probe(code_[start - 1]));
    if (end > start && code_[start + 1].is_named("modules")) {
      chain.operands = {key_of(start, start + 1)};
    } else if (chain.is_called && (last.is_named("attrgetter") || last.is_named("methodcaller"))) {
      for (const Operand& operand : operands_after(code_, end))
        chain.operands.push_back(known_on_entry(operand));
      if (chain.operands.empty()) chain.operands.emplace_back();
    }
    uses_.chains.push_back(std::move(chain));
  }

  void read_attribute(int k) {
    const Instruction& step = code_[k];
    const Instruction& before = code_[k - 1];
    uses_.names.add(step.value);
    note_call_or_pass(k);
    const bool is_of_self = before.kind == kVariable && self_ && before.value.equal(self_->root);
    (is_of_self ? uses_.names_of_self : names_of_others_).add(step.value);
    if (step.is_named("__dict__") && before.kind == kVariable && holds_only_classes(before.value)) {
      // The class `type` stands for any class.
      const nb::handle any_class(&PyType_Type);
      uses_.computed.emplace_back(std::make_shared<Expression>(Expression{kConstant, any_class}),
                                  key_of(k - 1, k));
    } else if (step.is_named("__dict__")) {
      open(expression_up_to(code_, k - 1), key_of(start_of(code_, k), k));
    } else if (takes_computed_name(step)) {
      read_computed_access(k);
    }
  }

  // Whether the variable is set only by loops over an `__mro__`.
  [[nodiscard]] bool holds_only_classes(nb::handle name) const {
    bool is_set = false;
    for (int k = 0; k < code_.size(); ++k) {
      if (code_[k].kind != kWriteVariable || !code_[k].value.equal(name)) continue;
      is_set = opcode_of(code_[k - 1].opcode).is_loop_head && code_[k - 3].kind == kAttribute &&
               code_[k - 3].is_named("__mro__") && !code_.has_merge(k - 4, k - 2);
      if (!is_set) return false;
    }
    for (int k = 0; k < code_.parameter_count; ++k) is_set &= !code_.locals[k].equal(name);
    return is_set && !contains(code_.cells, name) && !contains(code_.free_variables, name);
  }

  void read_computed_access(int k) {
    const std::vector<Operand> operands = operands_after(code_, k);
    const size_t own_count = code_[k].is_named("__setattr__") ? 2 : 1;
    // With one more, the method is a class's, and is given the object.
    if (operands.size() == own_count + 1) return open(operands[0], operands[1]);
    const bool follows_super = code_[k - 1].kind == kCall &&
                               (code_[k - 2].is_named("super") || code_[k - 4].is_named("super"));
    if (code_[k].kind == kOfSuper || follows_super) return open(self_, first_of(operands));
    if (operands.size() != own_count) return open(nullptr, nullptr);
    open(expression_up_to(code_, k - 1), operands[0]);
  }

  void open(const Operand& owner, const Operand& name) {
    const bool is_constant = name && name->kind == kConstant && name->steps.empty();
    if (is_constant && nb::isinstance<nb::str>(name->root)) return pass_attribute(name->root);
    uses_.computed.emplace_back(known_on_entry(owner), known_on_entry(name));
  }

  void pass_attribute(nb::handle name) {
    uses_.names.add(name);
    uses_.passed.add(name);
  }

  void note_call_or_pass(int k) {
    (is_callee(k) ? uses_.called : uses_.passed).add(code_[k].value);
  }

  [[nodiscard]] bool is_callee(int end) const {
    if (is_link(code_[end + 1])) return false;
    if (code_[end].marks_call) return true;
    if (!null_comes_first()) return code_[end + 1].kind == kNull;
    const int start = start_of(code_, end);
    const Instruction& root = code_[start];
    const bool is_announced = root.marks_call || code_[start - 1].kind == kNull;
    const bool is_method_before = code_[start + 1].marks_call && start + 1 < end;
    return is_announced && (root.kind == kGlobal || root.kind == kVariable) && !is_method_before;
  }

  // The one key that a mapping is asked for, as in `m[key]`, `m.get(key)` and `key in m`.
  [[nodiscard]] Operand key_of(int start, int end) const {
    const Instruction& after = code_[end + 1];
    if (after.kind == kContains) return known_on_entry(expression_up_to(code_, start - 1));
    // Taking an attribute out of an object's dict is like `del`, which a recording sees by its
    // name.
    const bool takes_key =
        after.is_named("get") || (after.is_named("pop") && code_[end].is_named("__dict__"));
    if (after.kind == kAttribute && takes_key && is_callee(end + 1))
      return known_on_entry(first_of(operands_after(code_, end + 1)));
    if (!after.is_root()) return nullptr;
    int last = end + 1;
    while (code_[last + 1].kind == kAttribute) ++last;
    return code_[last + 1].kind == kItem ? known_on_entry(expression_up_to(code_, last)) : nullptr;
  }

  [[nodiscard]] Operand known_on_entry(const Operand& expression) const {
    const auto is_item = [](const Expression::Step& step) { return step.key != nullptr; };
    if (!expression || std::ranges::any_of(expression->steps, is_item)) return nullptr;
    return expression->kind != kVariable || fixed_.contains(expression->root) ? expression
                                                                              : nullptr;
  }

  const Code& code_;
  Uses uses_;
  nb::set fixed_;  // the variables that keep the value which they have on entry
  Operand self_;
  std::vector<std::pair<nb::handle, Chain>> imported_;  // each with the variable that it binds
  nb::set names_of_others_;
};

}  // namespace

Uses uses_of(const Code& code) { return Reader(code).read(); }

}  // namespace kiln::python::bytecode
