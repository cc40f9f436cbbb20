// The printed form of tensor IR, and its parser:
//
//   size s0 from 2 to 1024 hint 8
//   %0 = input f32[s0, 4] cpu () number 0 strides [4, 1]
//   %1 = view f32[4, s0] cpu (%0) map [i1, i0] from "transpose" at 0
#include "ir/graph.h"

namespace kiln::ir {
namespace {

struct ListAttribute {
  std::string_view name;
  Exprs Node::* member;
};

// Bounds come first, since they define the variables that the map uses.
constexpr std::array<ListAttribute, 4> kLists{{{"bounds", &Node::bounds},
                                               {"map", &Node::map},
                                               {"conditions", &Node::conditions},
                                               {"parameters", &Node::parameters}}};

constexpr std::array<Flag<Node>, 8> kFlags{{{"fresh", &Node::fresh},
                                            {"tf32", &Node::allows_tf32},
                                            {"unaligned", &Node::unaligned},
                                            {"stable", &Node::stable},
                                            {"may_change", &Node::may_change},
                                            {"weighs_attention", &Node::weighs_attention},
                                            {"softmax", &Node::is_softmax},
                                            {"accumulates", &Node::accumulates}}};

bool has_reducer(const Node& node) {
  return node.prim == Prim::kReduce || node.prim == Prim::kScan;
}

class Parser {
 public:
  Parser(std::string_view text, Graph& graph) : in_(text), graph_(graph) {}

  void run() {
    sym::parse_sizes(in_, graph_.context());
    while (in_.peek() != '\0') node();
  }

 private:
  Exprs exprs(const sym::VariableLookup& variable = {}) {
    Exprs list;
    in_.list("[", "]", [&] { list.push_back(sym::parse(in_, graph_.context(), variable)); });
    return list;
  }

  void node() {
    if (in_.integer_after("%") != std::ssize(graph_))
      in_.reject("values must be numbered in order");
    in_.expect("=");
    Node node{.prim = in_.named<Prim>(kPrims)};
    if (node.prim == Prim::kPointwise || has_reducer(node)) in_.expect(".");
    if (node.prim == Prim::kPointwise) node.op = in_.named<Op>(kOps);
    if (has_reducer(node)) node.reducer = in_.named<Reducer>(kReducers);
    if (in_.accept(".")) node.heavy = in_.named<Heavy>(kHeavies);
    node.dtype = in_.named<DType>(kDTypes);
    node.shape = exprs();
    node.device = parse_device(in_);
    in_.list("(", ")", [&] {
      const int64_t id = in_.integer_after("%");
      if (id < 0 || id >= std::ssize(graph_)) in_.reject("operand is not defined yet");
      node.operands.push_back(graph_.nodes()[id].get());
    });
    attributes(node);
    const std::string op = in_.accept("from") ? in_.string_literal() : "";
    graph_.set_origin({op, in_.accept("at") ? static_cast<int>(in_.integer()) : kNoSite});
    graph_.add(std::move(node));
  }

  void attributes(Node& node) {
    const bool over_updates = node.prim == Prim::kScatter && node.operands.size() > 1;
    const auto variable = [&](sym::Role role, int64_t number) -> Expr {
      if (role != sym::Role::kDim && role != sym::Role::kIndirect) return {};
      const Shape& domain = over_updates ? node.operands[1]->shape : node.shape;
      const Exprs& extents = role == sym::Role::kDim ? domain : node.bounds;
      if (number >= std::ssize(extents)) return {};
      return graph_.context().index(role, number, extents[number]);
    };
    if (in_.accept("number")) node.number = static_cast<int>(in_.integer());
    if (in_.accept("scalar")) node.scalar = parse_scalar(in_, node.dtype);
    if (in_.accept("expr")) node.expr = sym::parse(in_, graph_.context(), variable);
    if (in_.accept("dims")) {
      in_.list("[", "]", [&] { node.dims.push_back(static_cast<int>(in_.integer())); });
    }
    for (const auto& [name, member] : kLists) {
      if (in_.accept(name)) node.*member = exprs(variable);
    }
    if (in_.accept("roles")) {
      in_.list("[", "]", [&] {
        node.roles.push_back({in_.named<Role>(kRoles), static_cast<int>(in_.integer())});
      });
    }
    in_.flags(node, kFlags);
    if (node.accumulates) node.reducer = in_.named<Reducer>(kReducers);
    if (in_.accept("strides")) node.strides = exprs();
    if (in_.accept("call")) node.call = std::make_shared<Call>(parse_call(in_, graph_.context()));
  }

  Scanner in_;
  Graph& graph_;
};

}  // namespace

std::string print(const Node& node) {
  std::string line = cat('%', node.id, " = ", kPrims[static_cast<int>(node.prim)].name);
  if (node.prim == Prim::kPointwise) line += cat('.', traits(node.op).name);
  if (has_reducer(node)) line += cat('.', traits(node.reducer).name);
  if (node.heavy != Heavy::kNone) line += cat('.', traits(node.heavy).name);
  line += cat(' ', node.dtype, '[', join(node.shape), "] ", node.device, " (",
              join(node.operands, ", ", [](Value operand) { return cat('%', operand->id); }), ')');
  if (node.is_external()) line += cat(" number ", node.number);
  if (node.prim == Prim::kConstant || !node.conditions.empty()) {
    line += cat(" scalar ", scalar_text(node.scalar, node.dtype));
  }
  if (node.expr) line += cat(" expr ", node.expr);
  if (!node.dims.empty()) line += cat(" dims [", join(node.dims), ']');
  for (const auto& [name, member] : kLists) {
    if (!(node.*member).empty()) line += cat(' ', name, " [", join(node.*member), ']');
  }
  const auto role_text = [](OperandRole own) {
    return cat(kRoles[static_cast<int>(own.role)].name, ' ', own.position);
  };
  if (!node.roles.empty()) line += cat(" roles [", join(node.roles, ", ", role_text), ']');
  line += print_flags(node, kFlags);
  if (node.accumulates) line += cat(' ', traits(node.reducer).name);
  if (node.strides) line += cat(" strides [", join(*node.strides), ']');
  if (node.call) line += cat(" call ", *node.call);
  if (!node.origin.op.empty()) line += cat(" from ", quoted(node.origin.op));
  if (node.origin.site != kNoSite) line += cat(" at ", node.origin.site);
  return line + '\n';
}

std::string print(const Graph& graph) {
  std::string text = sym::print_sizes(graph.context());
  for (const auto& node : graph.nodes()) text += print(*node);
  return text;
}

std::unique_ptr<Graph> parse(std::string_view text) {
  auto graph = std::make_unique<Graph>();
  Parser(text, *graph).run();
  return graph;
}

}  // namespace kiln::ir
