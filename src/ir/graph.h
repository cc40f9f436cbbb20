// Tensor IR: a list of immutable values in an order where operands come first.
#pragma once

#include <memory>
#include <unordered_set>
#include <utility>

#include "ir/heavy.h"
#include "ir/scalar.h"
#include "runtime/call.h"

namespace kiln::ir {

enum class Prim : uint8_t {
  // Argument `number`. A Python number has the opaque type, and binds the size in `expr`.
  kInput,
  // `scalar` everywhere.
  kConstant,
  // The integer `expr`, over the result's dimensions.
  kIndex,
  // `op` on operands of the result's shape.
  kPointwise,
  // Element i is operand 0 at `map`(i), or `scalar` where one of `conditions` is negative.
  // Further operands, of the result's shape, give the variables x0, x1, ... of `map`, each checked
  // against its entry in `bounds`.
  kView,
  // The operands joined along dims[0].
  kConcat,
  // `reducer` over `dims`, which stay as size one.
  kReduce,
  // The sum over `dims` of the products of two float32 operands, each of which may have size one
  // where the other does not. If it `allows_tf32`, a target may first round them to that. The
  // operands may also be
  // int32 that were widened from bytes.
  kProduct,
  // The running `reducer` along dims[0].
  kScan,
  // Operand 0 with element i of operand 1 stored at `map`(i), or, if it `accumulates`, combined by
  // `reducer` with what is there. Further operands are indices, as for a view.
  kScatter,
  // Memory whose content is never read.
  kEmpty,
  // The operand in memory. If `fresh`, it shares that memory with no input or other fresh copy.
  kCopy,
  // Overwrites operand 0, an input, with operand 1. Every other use of the input sees the old
  // value.
  kWrite,
  // Has the host make `call`. Its operands are in memory. If `heavy` is set, the target has a
  // kernel of its own for that op, which takes these arguments instead.
  kCall,
  // Result `number` of a call; `fresh` as for a copy. A Python number binds the size in `expr`.
  kResult,
  // A result of the op `heavy`, with its `parameters`. Operand 0 is that result as PyTorch would
  // make it, and the others have the `roles`. None is left after selection.
  kHeavy,
  // Ends the graph, or a phase of a joint one; the results are the arguments of `call`. A forward
  // phase lists in `dims` the operands that the caller may change before a backward one, and in
  // `parameters` the sizes that it passes on.
  kReturn,
};

struct PrimTraits {
  std::string_view name;
};

inline constexpr std::array<PrimTraits, 17> kPrims{{{"input"},
                                                    {"constant"},
                                                    {"index"},
                                                    {"pointwise"},
                                                    {"view"},
                                                    {"concat"},
                                                    {"reduce"},
                                                    {"product"},
                                                    {"scan"},
                                                    {"scatter"},
                                                    {"empty"},
                                                    {"copy"},
                                                    {"write"},
                                                    {"call"},
                                                    {"result"},
                                                    {"heavy"},
                                                    {"return"}}};

inline constexpr int kNoSite = -1;

// The ATen call that a node came from.
struct Origin {
  std::string_view op;
  int site = kNoSite;  // its position among the importer's calls
};

class Graph;

struct Node {
  Prim prim = Prim::kConstant;
  DType dtype = DType::kOpaque;
  Device device;
  Shape shape;
  std::vector<Node*> operands;

  Op op = Op::kNeg;
  Reducer reducer = Reducer::kSum;
  Heavy heavy = Heavy::kNone;
  Scalar scalar;
  Expr expr;
  int number = 0;
  std::vector<int> dims;
  Exprs map;
  Exprs conditions;
  Exprs bounds;
  Exprs parameters;
  std::vector<OperandRole> roles;
  bool accumulates = false;
  bool allows_tf32 = false;
  bool fresh = false;
  bool unaligned = false;   // an input or result that may not start on a 16-byte boundary
  bool stable = false;      // an input, such as a parameter, whose address seldom changes
  bool may_change = false;  // an input that the caller may change before the backward pass
  // It holds the weights of attention that PyTorch has spelled out, or the gradient of its scores.
  bool weighs_attention = false;
  bool is_softmax = false;  // or the gradient of one's input
  std::shared_ptr<Call> call;

  // A value with strides is computed once, and lives in memory unless fusion finds no need.
  // One without is recomputed by each kernel that uses it.
  std::optional<Exprs> strides;

  // Set by the planner: the value whose memory this one takes over, element by element.
  const Node* overwrites = nullptr;

  Origin origin;
  Graph* graph = nullptr;
  int id = 0;  // its position in the graph

  // With a call of its own.
  Node duplicate() const;
  int rank() const { return static_cast<int>(shape.size()); }
  bool applies(Op wanted) const { return prim == Prim::kPointwise && op == wanted; }
  bool is_plain_view() const {
    return prim == Prim::kView && operands.size() == 1 && conditions.empty();
  }
  bool is_kernel_call() const { return prim == Prim::kCall && heavy != Heavy::kNone; }
  // Whether its memory is filled by someone other than Kiln's kernels.
  bool is_external() const { return prim == Prim::kInput || prim == Prim::kResult; }
};

using Value = Node*;

class Graph {
 public:
  explicit Graph(std::shared_ptr<sym::Context> context = std::make_shared<sym::Context>())
      : context_(std::move(context)) {}
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() = default;

  sym::Context& context() const { return *context_; }
  const std::shared_ptr<sym::Context>& shared_context() const { return context_; }
  const std::vector<std::unique_ptr<Node>>& nodes() const { return nodes_; }
  size_t size() const { return nodes_.size(); }

  Value add(Node node);
  // Adds a node that may come from another graph. Later nodes get its origin too.
  Value adopt(Node node);
  // Names the origin of the nodes added from now on.
  void set_origin(Origin origin);
  Origin origin() const { return origin_; }
  // Returns a copy of `name` that lasts as long as the graph.
  std::string_view intern_op_name(std::string_view name) { return *op_names_.emplace(name).first; }

  // PyTorch's releases differ on what a number too large for E4M3 becomes. In this IR it is NaN, so
  // for those that give the largest number instead, the builder of a cast clamps first.
  bool saturates_float8() const { return saturates_float8_; }
  void set_saturates_float8(bool saturates) { saturates_float8_ = saturates; }

  // A pass that inserts or drops nodes takes them all out, and puts back those it keeps.
  std::vector<std::unique_ptr<Node>> take_nodes() { return std::exchange(nodes_, {}); }
  Value put_back(std::unique_ptr<Node> node);

 private:
  std::shared_ptr<sym::Context> context_;
  std::vector<std::unique_ptr<Node>> nodes_;
  std::unordered_set<std::string> op_names_;
  Origin origin_;
  bool saturates_float8_ = false;
};

// What a product's operand is read from: all that a product does to an element is find and widen
// it.
const Node* factor_behind(const Node* operand);

// Looks through copies and plain views, which only move elements.
const Node* unmoved_source(const Node* value);

// Gives the results of a call that are still in the graph, in order.
std::vector<const Node*> results_of(const Node& call);
// Gives a heavy node's operand, or null if the role is not filled.
const Node* operand_in_role(const Node& heavy, Role role);

inline sym::Context& context_of(const Node* value) { return value->graph->context(); }
inline Expr element_count(const Node* value) {
  return kiln::element_count(context_of(value), value->shape);
}
inline Expr span_of(const Node& buffer) {
  return kiln::span_of(context_of(&buffer), buffer.shape, buffer.strides.value());
}
// The variables i0, i1, ... that range over `shape`.
inline Exprs dim_variables(sym::Context& context, const Shape& shape) {
  return context.indices(sym::Role::kDim, shape);
}

std::string print(const Node& node);
std::string print(const Graph& graph);
std::unique_ptr<Graph> parse(std::string_view text);
// Throws if the graph is malformed, naming the node and the stage that produced it.
void verify(const Graph& graph, std::string_view stage);
// The same for a joint graph, which has a return for the forward and for each backward pass.
void verify_joint(const Graph& graph, std::string_view stage);

}  // namespace kiln::ir
