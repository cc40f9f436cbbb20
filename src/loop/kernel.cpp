#include "loop/kernel.h"

#include <algorithm>

#include "base/hash.h"

namespace kiln::loop {
namespace {

Expr extent_product(const Kernel& kernel, bool reduced) {
  Expr total = kernel.context->constant(1);
  for (const Axis& axis : kernel.axes) {
    if (axis.reduced == reduced) total = total * axis.extent;
  }
  return total;
}

}  // namespace

bool Kernel::has(Code code) const {
  return std::ranges::find(body, code, &Instruction::code) != body.end();
}

bool Kernel::is_product() const {
  return std::ranges::any_of(body, [](const Instruction& own) {
    return own.code == Code::kReduce && own.arguments[1] != kNone;
  });
}

bool Kernel::stores_elements() const {
  return std::ranges::any_of(
      body, [](const Instruction& own) { return own.code == Code::kStore && !own.per_row; });
}

int Kernel::parallel_count() const {
  return static_cast<int>(std::ranges::count(axes, false, &Axis::reduced));
}

Expr Kernel::row_count() const { return extent_product(*this, false); }
Expr Kernel::row_length() const { return extent_product(*this, true); }

const ir::Node* storage_of(const ir::Node* value) {
  while (value->prim == ir::Prim::kScatter || value->prim == ir::Prim::kWrite)
    value = value->operands[0];
  return value->overwrites != nullptr ? value->overwrites : value;
}

bool must_take_turns(const Kernel& a, const Kernel& b) {
  return std::ranges::any_of(a.body, [&](const Instruction& one) {
    return one.is_access() && std::ranges::any_of(b.body, [&](const Instruction& other) {
             return other.is_access() && (one.code == Code::kStore || other.code == Code::kStore) &&
                    storage_of(one.buffer) == storage_of(other.buffer);
           });
  });
}

std::vector<int> dependencies(const Instruction& instruction) {
  std::vector<int> needed;
  for (const int argument : instruction.arguments) {
    if (argument != kNone) needed.push_back(argument);
  }
  if (instruction.mask != kNone) needed.push_back(instruction.mask);
  if (instruction.expr && instruction.expr.uses(sym::Role::kIndirect)) {
    sym::visit(instruction.expr, [&](Expr e) {
      if (e->kind == sym::Kind::kVar && e->role == sym::Role::kIndirect) {
        needed.push_back(static_cast<int>(e->value));
      }
    });
  }
  return needed;
}

size_t Builder::Hash::operator()(const Instruction& instruction) const {
  uint64_t hash = mix(static_cast<int>(instruction.op), instruction.scalar.bits);
  for (const int argument : instruction.arguments) hash = mix(hash, argument);
  hash = mix(hash, instruction.expr ? instruction.expr->id : 0);
  return mix(hash, instruction.buffer != nullptr ? instruction.buffer->id : 0);
}

int Builder::add(const Instruction& instruction) {
  const auto [entry, is_new] = known_.try_emplace(instruction, kernel_.body.size());
  if (is_new) kernel_.body.push_back(instruction);
  return entry->second;
}

int Builder::apply(ir::Op op, DType dtype, int a, int b, int c) {
  return add({.code = Code::kApply, .dtype = dtype, .arguments = {a, b, c}, .op = op});
}

int Builder::constant(DType dtype, ir::Scalar value) {
  return add({.code = Code::kConstant, .dtype = dtype, .scalar = value});
}

int Builder::index(Expr value, DType dtype) {
  if (value.constant()) return constant(dtype, ir::Scalar::of_integer(dtype, value->value));
  if (is_integer(dtype)) return add({.code = Code::kIndex, .dtype = dtype, .expr = value});
  return apply(ir::Op::kCast, dtype, index(value, DType::kI64));
}

int Builder::reduce(ir::Reducer reducer, int value) {
  return add({.code = Code::kReduce,
              .dtype = kernel_.body[value].dtype,
              .arguments = {value, kNone, kNone},
              .reducer = reducer});
}

Expr Builder::variable_of(int bind) const {
  return kernel_.context->index(sym::Role::kIndirect, bind, kernel_.body[bind].expr);
}

Transplant::Transplant(const Kernel& from, Builder& to, Exprs axes, Override override)
    : from_(from),
      to_(to),
      axes_(std::move(axes)),
      override_(std::move(override)),
      copies_(from.body.size(), kNone) {}

int Transplant::copy(int id) {
  if (id == kNone) return kNone;
  if (copies_[id] != kNone) return copies_[id];
  Instruction instruction = from_.body[id];
  if (override_) copies_[id] = override_(*this, instruction);
  if (copies_[id] != kNone) return copies_[id];
  for (int& argument : instruction.arguments) argument = copy(argument);
  instruction.mask = copy(instruction.mask);
  if (instruction.expr) {
    instruction.expr = sym::substitute(instruction.expr, [&](Expr variable) -> Expr {
      const int number = static_cast<int>(variable->value);
      if (variable->role == sym::Role::kAxis) return axes_[number];
      return variable->role == sym::Role::kIndirect ? to_.variable_of(copy(number)) : Expr();
    });
  }
  return copies_[id] = to_.add(instruction);
}

void Transplant::copy_effects() {
  for (int id = 0; id < std::ssize(from_.body); ++id) {
    if (from_.body[id].code == Code::kStore || from_.body[id].is_check()) copy(id);
  }
}

Kernel rewrite(const Kernel& kernel,
               const std::function<int(Builder&, Transplant&, const Instruction&)>& replace) {
  Kernel result{.context = kernel.context,
                .device = kernel.device,
                .axes = kernel.axes,
                .parts = kernel.parts};
  Builder out(result);
  Exprs axes;
  for (const Axis& axis : kernel.axes) axes.push_back(axis.variable);
  Transplant(kernel, out, std::move(axes), std::bind_front(replace, std::ref(out))).copy_effects();
  return result;
}

}  // namespace kiln::loop
