#include "loop/expand.h"

#include <algorithm>

#include "base/error.h"
#include "base/hash.h"
#include "ir/build.h"

namespace kiln::loop {
namespace {

using ir::Node;
using ir::Op;
using ir::Prim;
using sym::Role;

// Whether two updates that differ in `dim` are certain to land on different elements.
bool separates_updates(const Node& scatter, Expr dim) {
  return std::ranges::any_of(scatter.map, [&](Expr e) { return !(e - dim).uses_indices(); });
}

class Expansion {
 public:
  Expansion(const Node& root, const TargetTraits& target, Kernel& kernel)
      : root_(root), target_(target), kernel_(kernel), context_(*kernel.context), out_(kernel) {}

  void run() {
    Instruction store{.code = Code::kStore, .dtype = root_.dtype, .buffer = &root_};
    Exprs index;
    if (root_.prim == Prim::kScatter) {
      const Node& updates = *root_.operands[1];
      const Exprs dims = ir::dim_variables(context_, updates.shape);
      // Without atomics, updates that may collide are taken one after another.
      index = make_axes(updates.shape, [&](int dim) {
        return !target_.rules.scatters_atomically && !separates_updates(root_, dims[dim]);
      });
      store.arguments[0] = value(updates, index, kNone);
      store.accumulates = root_.accumulates;
      store.reducer = root_.reducer;
      index = apply_map(root_, index, kNone, 2);
    } else if (root_.prim == Prim::kProduct) {
      index = make_axes(ir::broadcast_shape(root_.operands[0]->shape, root_.operands[1]->shape),
                        [&](int dim) { return std::ranges::count(root_.dims, dim); });
      const auto within = [&](const Node& node) {
        Exprs own = index;
        for (int dim = 0; dim < node.rank(); ++dim) {
          if (node.shape[dim].is(1)) own[dim] = context_.constant(0);
        }
        return own;
      };
      const auto operand = [&](int k) {
        return value(*root_.operands[k], within(*root_.operands[k]), kNone);
      };
      store.per_row = true;
      store.arguments[0] = out_.add({.code = Code::kReduce,
                                     .dtype = root_.dtype,
                                     .arguments = {operand(0), operand(1), kNone},
                                     .allows_tf32 = root_.allows_tf32});
      index = within(root_);
    } else if (root_.prim == Prim::kReduce || root_.prim == Prim::kScan) {
      const Node& source = *root_.operands[0];
      index = make_axes(source.shape, [&](int dim) { return std::ranges::count(root_.dims, dim); });
      store.per_row = root_.prim == Prim::kReduce;
      store.arguments[0] = out_.add({.code = store.per_row ? Code::kReduce : Code::kScan,
                                     .dtype = root_.dtype,
                                     .arguments = {value(source, index, kNone), kNone, kNone},
                                     .reducer = root_.reducer});
      for (const int dim : root_.dims) {
        if (store.per_row) index[dim] = context_.constant(0);
      }
    } else {
      index = make_axes(root_.shape, [](int) { return false; });
      store.arguments[0] = compute(root_, index, kNone);
      if (root_.prim == Prim::kWrite) store.buffer = root_.operands[0];
    }
    store.expr = dot(context_, index, *root_.strides);
    out_.add(store);
  }

 private:
  struct Use {
    const Node* node;
    Exprs index;
    int mask;
    bool operator==(const Use&) const = default;
  };

  struct UseHash {
    size_t operator()(const Use& use) const {
      uint64_t hash = mix(use.node->id, use.mask);
      for (const Expr e : use.index) hash = mix(hash, e->id);
      return hash;
    }
  };

  template <typename IsReduced>
  Exprs make_axes(const Shape& shape, IsReduced is_reduced) {
    Exprs index;
    for (int dim = 0; dim < std::ssize(shape); ++dim) {
      index.push_back(context_.index(Role::kAxis, std::ssize(kernel_.axes), shape[dim]));
      if (!shape[dim].is(1)) kernel_.axes.push_back({index[dim], shape[dim], is_reduced(dim) != 0});
    }
    return index;
  }

  int value(const Node& node, const Exprs& index, int mask) {
    if (node.strides) {
      return out_.add({.code = Code::kLoad,
                       .dtype = node.dtype,
                       .expr = dot(context_, index, *node.strides),
                       .buffer = &node,
                       .mask = mask});
    }
    Use use{&node, index, mask};
    if (const auto found = done_.find(use); found != done_.end()) return found->second;
    const int result = compute(node, index, mask);
    done_.emplace(std::move(use), result);
    return result;
  }

  int compute(const Node& node, const Exprs& index, int mask) {
    switch (node.prim) {
      case Prim::kConstant:
        return out_.constant(node.dtype, node.scalar);
      case Prim::kIndex:
        return out_.index(substitute(node.expr, Role::kDim, index), node.dtype);
      case Prim::kPointwise:
        return pointwise(node, index, mask);
      case Prim::kView:
        return view(node, index, mask);
      case Prim::kConcat:
        return concat(node, index, mask, 0);
      case Prim::kCopy:
      case Prim::kWrite:
        return value(*node.operands.back(), index, mask);
      default:
        fail(Fault::kInternal, '%', node.id, " from ", node.origin.op,
             " cannot be part of a kernel");
    }
  }

  int pointwise(const Node& node, const Exprs& index, int mask) {
    std::array<int, 3> arguments{kNone, kNone, kNone};
    for (size_t k = 0; k < node.operands.size(); ++k) {
      arguments[k] = value(*node.operands[k], index, mask);
    }
    if (node.op == Op::kRequire) {
      require_nonzero(node, arguments[0], mask);
      return out_.constant(node.dtype, {1});
    }
    if ((node.op == Op::kDiv || node.op == Op::kFmod) && is_integer(node.dtype) &&
        target_.rules.checks_integer_division) {
      require_nonzero(node, arguments[1], mask);
    }
    return out_.apply(node.op, node.dtype, arguments[0], arguments[1], arguments[2]);
  }

  void require_nonzero(const Node& user, int value, int mask) {
    const Instruction& operand = kernel_.body[value];
    if (operand.code == Code::kConstant && operand.scalar.bits != 0) return;
    out_.add({.code = Code::kNonzero,
              .arguments = {value, kNone, kNone},
              .mask = mask,
              .op = user.op,
              .origin = user.origin.op});
  }

  int condition(Expr nonnegative) {
    return out_.add({.code = Code::kCondition, .expr = nonnegative});
  }

  int both(int a, int b) { return a == kNone ? b : out_.apply(Op::kAnd, DType::kBool, a, b); }

  Exprs apply_map(const Node& node, const Exprs& index, int mask, size_t first_index) {
    Exprs indirect;
    for (size_t k = 0; k < node.bounds.size(); ++k) {
      const int position = value(*node.operands[first_index + k], index, mask);
      indirect.push_back(out_.variable_of(out_.add({.code = Code::kBind,
                                                    .dtype = DType::kI64,
                                                    .arguments = {position, kNone, kNone},
                                                    .expr = node.bounds[k],
                                                    .mask = mask,
                                                    .origin = node.origin.op})));
    }
    Exprs mapped;
    for (const Expr e : node.map) {
      mapped.push_back(substitute(e, [&](Expr variable) -> Expr {
        if (variable->role == Role::kDim) return index[variable->value];
        return variable->role == Role::kIndirect ? indirect[variable->value] : Expr();
      }));
    }
    return mapped;
  }

  int view(const Node& node, const Exprs& index, int mask) {
    int inside = kNone;
    for (const Expr e : node.conditions) {
      const Expr margin = substitute(e, Role::kDim, index);
      if (sym::is_nonnegative(-margin - 1)) return out_.constant(node.dtype, node.scalar);
      if (!sym::is_nonnegative(margin)) inside = both(inside, condition(margin));
    }
    if (inside != kNone) mask = both(mask, inside);
    const int element = value(*node.operands[0], apply_map(node, index, mask, 1), mask);
    if (inside == kNone) return element;
    return out_.apply(Op::kWhere, node.dtype, inside, element,
                      out_.constant(node.dtype, node.scalar));
  }

  // The element at `index` of the parts from `first` on.
  int concat(const Node& node, const Exprs& index, int mask, size_t first) {
    const Node& part = *node.operands[first];
    const int dim = node.dims[0];
    Exprs beyond = index;
    beyond[dim] = index[dim] - part.shape[dim];
    if (first + 1 == node.operands.size() || sym::is_less(index[dim], part.shape[dim])) {
      return value(part, index, mask);
    }
    if (sym::is_nonnegative(beyond[dim])) return concat(node, beyond, mask, first + 1);
    const int is_beyond = condition(beyond[dim]);
    const int own = value(part, index, both(mask, out_.apply(Op::kNot, DType::kBool, is_beyond)));
    const int later = concat(node, beyond, both(mask, is_beyond), first + 1);
    return out_.apply(Op::kWhere, node.dtype, is_beyond, later, own);
  }

  const Node& root_;
  const TargetTraits& target_;
  Kernel& kernel_;
  sym::Context& context_;
  Builder out_;
  std::unordered_map<Use, int, UseHash> done_;
};

}  // namespace

Kernel expand(const ir::Node& root, const TargetTraits& target) {
  Kernel kernel{.context = &context_of(&root), .device = root.device};
  Expansion(root, target, kernel).run();
  return kernel;
}

}  // namespace kiln::loop
