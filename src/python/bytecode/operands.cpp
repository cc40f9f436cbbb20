#include "python/bytecode/operands.h"

#include <algorithm>
#include <map>
#include <utility>

namespace kiln::python::bytecode {
namespace {

using Stack = std::vector<Operand>;

Operand followed_by(const Operand& owner, Expression::Step step) {
  if (!owner) return nullptr;
  auto longer = std::make_shared<Expression>(*owner);
  longer->steps.push_back(std::move(step));
  return longer;
}

Operand pop(Stack& stack) {
  Operand top = std::move(stack.back());
  stack.pop_back();
  return top;
}

// Nothing is known of what lies above the lowest `kept`.
void resize(Stack& stack, int kept, int depth) {
  stack.resize(std::clamp(kept, 0, static_cast<int>(stack.size())));
  stack.resize(std::max(depth, 0));
}

// Returns false if it reads from below the stack, so that there was no callee after all.
bool apply(const Instruction& step, Stack& stack) {
  const Opcode& opcode = opcode_of(step.opcode);
  const auto before = static_cast<int>(stack.size());
  if (step.is_root()) {
    if (step.marks_call) stack.emplace_back();
    stack.push_back(std::make_shared<Expression>(Expression{step.kind, step.value}));
  } else if (step.kind == Kind::kAttribute) {
    if (before < 1) return false;
    stack.back() = followed_by(stack.back(), {.name = step.value});
    if (step.marks_call) resize(stack, before - 1, before + 1);
  } else if (step.kind == Kind::kItem) {
    if (before < 2) return false;
    const Operand key = pop(stack);
    stack.back() = key ? followed_by(stack.back(), {.key = key}) : nullptr;
  } else if (step.kind == Kind::kCall) {
    const int kept = std::max(before - step.argument - (opcode.takes_keyword_names ? 3 : 2), 0);
    resize(stack, kept, kept + 1);
  } else if (step.kind == Kind::kWriteVariable) {
    resize(stack, 0, before - 1);
  } else {
    const int depth = before + stack_effect(step.opcode, step.argument);
    const int kept = opcode.only_pops ? depth : depth - 1;
    resize(stack, opcode.swaps ? 0 : kept, depth);
  }
  return true;
}

}  // namespace

Call call_after(const Code& code, int callee) {
  Stack stack;
  std::multimap<int, Stack> jumps;  // those that have not arrived, by their targets
  int resume = 0;
  const bool has_null = !null_comes_first() && code[callee + 1].kind == Kind::kNull;
  for (int k = callee + (has_null ? 2 : 1); k < code.size(); ++k) {
    const Instruction& step = code[k];
    if (step.offset < resume) continue;
    // A jump may arrive at a prefix or an idle instruction, which the list leaves out.
    const auto ahead = jumps.upper_bound(step.offset);
    if (ahead != jumps.begin() && !stack.empty()) stack.back() = nullptr;
    jumps.erase(jumps.begin(), ahead);
    if (step.kind == Kind::kCall && std::ssize(stack) <= step.argument + 1) {
      Call call{step.offset, std::move(stack)};
      for (auto& [target, fork] : jumps) call.forks.push_back(std::move(fork));
      return call;
    }
    const Opcode& opcode = opcode_of(step.opcode);
    if (opcode.leaves_expression) break;
    if (opcode.jumps_forward) {
      const int target = code.target_of(step);
      jumps.emplace(target, stack);
      resume = opcode.is_always_taken || opcode.is_loop_head ? target : 0;
    }
    if (!apply(step, stack)) break;
  }
  return {};
}

std::vector<Operand> operands_after(const Code& code, int callee) {
  Call call = call_after(code, callee);
  for (const Stack& fork : call.forks) {
    std::fill(std::ranges::mismatch(call.operands, fork).in1, call.operands.end(), nullptr);
  }
  return std::move(call.operands);
}

int start_of(const Code& code, int end) {
  while (code[end].kind == Kind::kAttribute) --end;
  return end;
}

Operand expression_up_to(const Code& code, int end) {
  const int start = start_of(code, end);
  // A jump may arrive between a value and what follows it, as in `(a or b).c`.
  if (!code[start].is_root() || code.has_merge(start, end + 1)) return nullptr;
  auto expression = std::make_shared<Expression>(Expression{code[start].kind, code[start].value});
  for (int k = start + 1; k <= end; ++k) expression->steps.push_back({.name = code[k].value});
  return expression;
}

}  // namespace kiln::python::bytecode
