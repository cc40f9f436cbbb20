#include "aten/blocks.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "aten/tensor_type.h"
#include "base/error.h"

namespace kiln::aten {
namespace {

using ir::Node;
using ir::Prim;
using ir::Value;
using Kind = Argument::Kind;

bool is_beginning(const Node& node) { return node.call && begins_blocks(node.call->name); }

// The importer makes these where they are first needed, and shares them with all later uses.
bool is_repeatable(const Node& node) {
  return node.is_plain_view() || node.prim == Prim::kCopy || node.prim == Prim::kConstant ||
         node.prim == Prim::kIndex;
}

// The three marks of a branch or a loop.
std::array<const Node*, 3> find_marks(const Node& begin) {
  const Node* middle = nullptr;
  int depth = 0;
  for (const auto& node : begin.graph->nodes() | std::views::drop(begin.id + 1)) {
    if (!node->call) continue;
    if (is_beginning(*node)) ++depth;
    if (node->call->name == kNextBlock && depth == 0) middle = node.get();
    if (node->call->name == kEndBlocks && depth-- == 0 && middle != nullptr)
      return {&begin, middle, node.get()};
  }
  fail(Fault::kInput, "the model catches an error from a branch or a loop");
}

// A graph that is being made from nodes of the imported one.
class Builder {
 public:
  explicit Builder(const ir::Graph& imported)
      : graph(std::make_unique<ir::Graph>(imported.shared_context())), copies(imported.size()) {}

  Value find(const Node& original) {
    if (copies[original.id] != nullptr) return copies[original.id];
    if (!is_repeatable(original))
      fail(Fault::kInput, "a tensor leaves a branch or a loop other than as its result");
    return add(original);
  }

  Value add(const Node& original) {
    Node copy = original.duplicate();
    for (Value& operand : copy.operands) operand = find(*operand);
    return copies[original.id] = graph->adopt(std::move(copy));
  }

  // Gives a mark's tensors as arguments for add_call_node, each in memory of its own.
  std::vector<Argument> operands_of(const Node& mark) {
    std::vector<Argument> tensors;
    for_each_leaf(mark.call->arguments, [&](Argument argument) {
      const Value memory = find(*mark.operands[argument.number]);
      memory->fresh = true;
      argument.number = memory->id;
      tensors.push_back(std::move(argument));
    });
    return tensors;
  }

  std::unique_ptr<ir::Graph> graph;
  std::vector<Value> copies;  // by id
};

class Outliner {
 public:
  explicit Outliner(const ir::Graph& imported) : imported_(imported), outer_(imported) {}

  Outlined run() {
    for (int id = 0; id < std::ssize(imported_.nodes());) {
      if (is_beginning(node(id))) {
        id = outline(find_marks(node(id)));
      } else {
        note_sizes(*outer_.add(node(id++)));
      }
    }
    return {std::move(outer_.graph), std::move(bodies_)};
  }

 private:
  const Node& node(int id) const { return *imported_.nodes()[id]; }

  void note_sizes(const Node& value) {
    if (!value.is_external()) return;
    Exprs mentioned = value.shape;
    mentioned.push_back(value.expr);
    for (const Expr e : mentioned) {
      if (e && e->kind == sym::Kind::kVar && std::ranges::count(sizes_, e) == 0)
        sizes_.push_back(e);
    }
  }

  // Notes the values from before the blocks that `value` is made from, with the memory for each.
  void capture(const Node& value, int first_id, std::map<int, Value>& captured) {
    if (is_repeatable(value)) {
      for (const Node* operand : value.operands) capture(*operand, first_id, captured);
    } else if (value.id < first_id && !captured.contains(value.id)) {
      const Value own = outer_.find(value);
      const bool is_in_memory = own->prim == Prim::kInput || own->dtype == DType::kOpaque;
      captured[value.id] =
          is_in_memory
              ? ir::Term(own)
              : ir::copy(own, own->strides.value_or(contiguous_strides(own->shape)), false);
    }
  }

  void add_body(const Node& begin, int first_id, const Node& end,
                const std::map<int, Value>& captured) {
    Builder body(imported_);
    int count = 0;
    const auto add_input = [&](const Node& like) {
      return body.graph->add({.prim = Prim::kInput,
                              .dtype = like.dtype,
                              .device = like.device,
                              .shape = like.shape,
                              .expr = like.expr,
                              .number = count++,
                              .unaligned = like.unaligned,
                              .strides = like.strides});
    };
    for (const Expr size : sizes_) add_input({.expr = size, .strides = Exprs()});
    for (const Node* carried : ir::results_of(begin))
      body.copies[carried->id] = add_input(*carried);
    for (const auto& [id, memory] : captured) body.copies[id] = add_input(*memory);
    for (int id = first_id; id < end.id; ++id) body.add(node(id));
    add_call_node(*body.graph, {.arguments = body.operands_of(end)}, {});
    bodies_.push_back(std::move(body.graph));
  }

  // Gives the id of the first node after the blocks. Their results then belong to the new call.
  int outline(const std::array<const Node*, 3>& marks) {
    const auto [begin, middle, end] = marks;
    outer_.graph->set_origin(begin->origin);
    std::map<int, Value> captured;
    for (int id = begin->id + 1; id <= end->id; ++id) {
      for (const Node* operand : node(id).operands) capture(*operand, begin->id, captured);
    }
    const Expr first_body = imported_.context().constant(std::ssize(bodies_));
    add_body(*begin, begin->id + 1 + static_cast<int>(ir::results_of(*begin).size()), *middle,
             captured);
    add_body(*begin, middle->id + 1, *end, captured);

    Argument sizes{.kind = Kind::kList};
    for (const Expr size : sizes_) sizes.items.push_back({.kind = Kind::kInt, .expr = size});
    Argument further{.kind = Kind::kList};
    for (const auto& [id, memory] : captured)
      further.items.push_back({.kind = Kind::kTensor, .number = memory->id});
    Call call{.name = std::string(begin->call->name == kBeginIf ? builtin::kIf : builtin::kWhile),
              .arguments = {{.kind = Kind::kInt, .expr = first_body},
                            std::move(sizes),
                            {.kind = Kind::kList, .items = outer_.operands_of(*begin)},
                            std::move(further)},
              .has_effect = true};
    outer_.graph->set_origin(begin->origin);
    add_call_node(*outer_.graph, std::move(call), {});
    outer_.copies[end->id] = outer_.graph->nodes().back().get();
    return end->id + 1;
  }

  const ir::Graph& imported_;
  Builder outer_;
  std::vector<std::unique_ptr<ir::Graph>> bodies_;
  Exprs sizes_;  // that are bound so far
};

}  // namespace

Outlined outline_blocks(const ir::Graph& imported) {
  const bool has_blocks =
      std::ranges::any_of(imported.nodes(), [](const auto& node) { return is_beginning(*node); });
  return has_blocks ? Outliner(imported).run() : Outlined();
}

}  // namespace kiln::aten
