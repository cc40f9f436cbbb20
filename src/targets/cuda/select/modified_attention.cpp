// Gives attention that is spelled out around a function of its scores to Kiln's kernel, with that
// function inside. A block of rows visits only the span of columns that the mask shows it.
#include "select/modified_attention.h"

#include <algorithm>
#include <set>

#include "select/wide_uses.h"
#include "targets/cuda/calls.h"
#include "targets/cuda/select/score_function.h"
#include "targets/cuda/select/select.h"

namespace kiln::cuda {
namespace {

using ir::Node;
using ir::Prim;
using ir::Reducer;
using select::contiguous_operand;
using select::ModifiedAttention;
using select::operand_in_role;

constexpr std::array kTurned{0, 1, 3, 2};

Argument list(std::vector<Argument> items) {
  return {.kind = Argument::Kind::kList, .items = std::move(items)};
}
Argument number(Expr e) { return {.kind = Argument::Kind::kInt, .expr = e}; }

Term is_finite(Term x) {
  return reshape(eq(sum(widen(x) * 0.0, aten::dim_range(0, x->rank())), 0), {});
}

// For each block of rows, the first column that it sees and the one after the last. Eager
// multiplies what is hidden too, so nothing is left out unless `may_skip`.
Argument spans(Term mask, Term may_skip) {
  sym::Context& context = context_of(mask);
  const Expr columns = mask->shape[3];
  const Shape shape{mask->shape[0], mask->shape[1], sym::ceil_div(mask->shape[2], kQueriesInABlock),
                    context.constant(kQueriesInABlock), columns};
  const Exprs at = ir::dim_variables(context, shape);
  const Term seen =
      view(mask, shape,
           {at[0], at[1], sym::min(at[2] * kQueriesInABlock + at[3], mask->shape[2] - 1), at[4]});
  const Term column = positions(seen, 4, DType::kI32);
  const Term begin = reduce(Reducer::kMin, where(seen, column, columns), {3, 4});
  const Term end = reduce(Reducer::kMax, where(seen, column + 1, 0), {3, 4});
  const Term both = ir::concat({where(may_skip, begin, 0), where(may_skip, end, columns)}, 4);
  return spread_over_heads(reshape(both, {shape[0], shape[1], shape[2], context.constant(2)}));
}

struct Plan {
  const ModifiedAttention* found;
  ScoreFunction function;
  std::vector<ScoreFunction> derivatives;  // by pass
};

class Rewriter {
 public:
  explicit Rewriter(const ir::Graph& original)
      : original_(original),
        graph_(std::make_unique<ir::Graph>(original.shared_context())),
        copies_(original.size()) {}

  std::unique_ptr<ir::Graph> run(const std::vector<Plan>& plans) {
    std::map<const Node*, std::function<Term()>> builders;  // by the call that they replace
    for (const Plan& plan : plans) {
      builders[select::maker_of(plan.found->result)] = [&] { return attend(plan); };
      for (size_t k = 0; k < plan.derivatives.size(); ++k) {
        const ModifiedAttention::Pass& pass = plan.found->passes[k];
        const std::array products{pass.for_query, pass.for_turned_key, pass.for_value};
        for (size_t which = 0; which < products.size(); ++which) {
          if (products[which] != nullptr)
            builders[select::maker_of(products[which])] = [&, k, which] {
              return gradient(plan, k, which);
            };
        }
      }
    }
    Term latest;
    for (const auto& node : original_.nodes()) {
      const auto builder = builders.find(select::maker_of(node.get()));
      graph_->set_origin(node->origin);
      if (builder == builders.end()) {
        if (copies_[node->id] == nullptr) add(*node);
      } else if (node->prim == Prim::kResult) {
        latest = cast(reshape(builder->second(), node->shape), node->dtype);
        copies_[node->id] = ir::copy(latest, node->strides, node->fresh);
      } else if (node->prim == Prim::kHeavy) {
        copies_[node->id] = latest;
      }
    }
    return std::move(graph_);
  }

  // Whether something else than the new kernels still needs the scores.
  std::set<const Node*> find_stored_scores(const ir::Graph& made,
                                           const std::vector<Plan>& plans) const {
    std::vector<bool> is_live(made.size());
    for (size_t id = made.size(); id-- > 0;) {
      const Node& node = *made.nodes()[id];
      const bool is_root = node.prim == Prim::kReturn || node.prim == Prim::kWrite ||
                           (node.call && node.call->has_effect);
      if (!is_root && !is_live[id]) continue;
      for (const Node* operand : node.operands) is_live[operand->id] = true;
    }
    std::set<const Node*> stored;
    for (const Plan& plan : plans) {
      if (is_live[copies_[select::maker_of(plan.found->scores)->id]->id])
        stored.insert(plan.found->scores);
    }
    return stored;
  }

 private:
  struct Forward {
    std::array<Term, 3> heads;  // the query, the keys and the values
    Term mask;
    std::vector<Argument> arguments;
    std::vector<ir::Value> results;
  };

  void add(const Node& node) {
    Node copy = node.duplicate();
    for (ir::Value& operand : copy.operands) operand = find(operand);
    copies_[node.id] = graph_->adopt(std::move(copy));
  }

  // A derivative may read what eager made only after the values' gradient.
  Term find(const Node* node) {
    if (copies_[node->id] != nullptr) return copies_[node->id];
    if (node->call || node->is_external() || node->prim == Prim::kHeavy)
      throw Unsupported{"a score's function reads the result of a later call"};
    add(*node);
    return copies_[node->id];
  }

  // Gives a product's operand in 16 bits, as [batch, heads, rows, width].
  Term heads(const Plan& plan, const Node* matrices, bool is_turned) {
    const Shape& scores = plan.found->mask->shape;
    const Shape shape{scores[0], scores[1], matrices->shape[is_turned ? 2 : 1],
                      matrices->shape[is_turned ? 1 : 2]};
    const Exprs at = ir::dim_variables(graph_->context(), shape);
    const auto [source, index] = select::follow_moves(
        matrices, {at[0] * shape[1] + at[1], at[is_turned ? 3 : 2], at[is_turned ? 2 : 3]});
    const bool widens = source->prim == Prim::kPointwise && source->op == ir::Op::kCast &&
                        source->dtype == DType::kF32;
    const Node* narrow = widens ? source->operands[0] : source;
    if (narrow->dtype != plan.found->result->dtype)
      throw Unsupported{"its operands have more than 16 bits"};
    return view(find(narrow), shape, index);
  }

  Argument as_argument(const ScoreFunction& function, Device device) {
    Argument tensors = list({});
    for (const Node* tensor : function.tensors) {
      if (tensor->device != device) throw Unsupported{"a score's function reads another device"};
      tensors.items.push_back(contiguous_operand(find(tensor)));
    }
    Argument sizes = list({});
    std::ranges::transform(function.sizes, std::back_inserter(sizes.items), number);
    return list({{.kind = Argument::Kind::kString, .text = function.text}, tensors, sizes});
  }

  std::vector<ir::Value> call(ir::Heavy kind, std::vector<Argument> arguments,
                              const select::ResultTypes& types) {
    return select::add_kernel_call(*graph_, kind, std::move(arguments), types);
  }

  static select::TensorType type_like(Term x, DType dtype, const Shape& shape) {
    return {dtype, x->device, {shape, contiguous_strides(shape), shape[0] * 0}};
  }

  Term attend(const Plan& plan) {
    const ModifiedAttention& found = *plan.found;
    Forward& own = forwards_[&plan];
    own.heads = {heads(plan, operand_in_role(*found.scores, Role::kLeft), false),
                 heads(plan, operand_in_role(*found.scores, Role::kRight), true),
                 heads(plan, operand_in_role(*found.result, Role::kRight), false)};
    own.mask = find(found.mask);
    const Exprs at = ir::dim_variables(graph_->context(), own.mask->shape);
    const Expr address = select::follow_moves(found.mask, at).address();
    for (const int dim : {0, 1}) {
      if (!address.uses(at[dim])) own.mask = slice(own.mask, dim, address * 0, address * 0 + 1);
    }
    for (const Term x : own.heads) own.arguments.push_back(contiguous_operand(x));
    const Expr unscaled = graph_->context().constant(std::bit_cast<int64_t>(1.0));
    own.arguments.insert(own.arguments.end(),
                         {mask_in_chunks(own.mask), number(unscaled), number(unscaled * 0)});
    std::vector<Argument> arguments = own.arguments;
    const Term query = own.heads[0];
    arguments.push_back(list({list({spans(own.mask, is_finite(own.heads[2]))}),
                              as_argument(plan.function, query->device)}));
    own.results =
        call(ir::Heavy::kAttention, std::move(arguments),
             {type_like(query, query->dtype, query->shape),
              type_like(query, DType::kF32, {query->shape.begin(), query->shape.end() - 1})});
    return own.results[0];
  }

  std::vector<ir::Value> differentiate(const Plan& plan, size_t k) {
    const Forward& own = forwards_.at(&plan);
    const auto& [query, key, value] = own.heads;
    const Term given = heads(plan, plan.found->passes[k].gradient, false);
    const Term overlap =
        reshape(sum(widen(given) * widen(own.results[0]), {3}), own.results[1]->shape);
    const Term turned = permute(own.mask, kTurned);
    const Term may_skip = plan.derivatives[k].keeps_zeros
                              ? is_finite(overlap) & is_finite(query) & is_finite(key)
                              : ir::constant(*graph_, DType::kBool, query->device, {});
    std::vector<Argument> arguments = own.arguments;
    arguments.insert(arguments.end(),
                     {contiguous_operand(overlap), contiguous_operand(own.results[1]),
                      contiguous_operand(given), mask_in_chunks(turned),
                      list({list({spans(own.mask, may_skip), spans(turned, may_skip)}),
                            as_argument(plan.function, query->device),
                            as_argument(plan.derivatives[k], query->device)})});
    select::ResultTypes types;
    for (const Term x : own.heads) types.emplace_back(type_like(x, x->dtype, x->shape));
    return call(ir::Heavy::kAttentionBackward, std::move(arguments), types);
  }

  Term gradient(const Plan& plan, size_t k, size_t which) {
    std::vector<ir::Value>& made = gradients_[&plan.derivatives[k]];
    if (made.empty()) made = differentiate(plan, k);
    return which == 1 ? permute(made[1], kTurned) : Term(made[which]);
  }

  const ir::Graph& original_;
  std::unique_ptr<ir::Graph> graph_;
  std::vector<ir::Value> copies_;
  std::map<const Plan*, Forward> forwards_;
  std::map<const ScoreFunction*, std::vector<ir::Value>> gradients_;
};

std::optional<Plan> make_plan(const ModifiedAttention& found, const TargetTraits& target) {
  const Expr width = found.result->shape[2];
  if (!is_half(found.result->dtype) || !width.constant() || width->value % 16 != 0 ||
      width->value > (found.passes.empty() ? kWidestHead : kWidestTrainedHead) ||
      operand_in_role(*found.scores, Role::kLeft)->shape[2] != width)
    return std::nullopt;
  try {
    Plan plan{&found, spell_score_function(found, *found.modified, nullptr, target)};
    for (const ModifiedAttention::Pass& pass : found.passes)
      plan.derivatives.push_back(
          spell_score_function(found, *pass.of_scores, pass.of_modified, target));
    return plan;
  } catch (const Unsupported&) {
    return std::nullopt;
  }
}

}  // namespace

std::unique_ptr<ir::Graph> fuse_modified_attention(const ir::Graph& imported, Device device,
                                                   const TargetTraits& target) {
  const std::vector<ModifiedAttention> all = select::find_modified_attention(imported);
  std::vector<Plan> plans;
  for (const ModifiedAttention& found : all) {
    if (found.result->device != device || !target.has_matrix_units) continue;
    if (auto plan = make_plan(found, target)) plans.push_back(std::move(*plan));
  }
  try {
    while (!plans.empty()) {
      Rewriter rewriter(imported);
      std::unique_ptr<ir::Graph> made = rewriter.run(plans);
      const std::set<const Node*> stored = rewriter.find_stored_scores(*made, plans);
      if (stored.empty()) return made;
      std::erase_if(plans, [&](const Plan& plan) { return stored.contains(plan.found->scores); });
    }
  } catch (const Unsupported&) {
    return nullptr;
  }
  return nullptr;
}

}  // namespace kiln::cuda
