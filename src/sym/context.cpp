// Interning, with the bounds and hint of each new node.
#include <algorithm>
#include <deque>
#include <unordered_set>

#include "base/hash.h"
#include "sym/expr.h"
#include "sym/terms.h"

namespace kiln::sym {
namespace {

struct Range {
  int64_t lo;
  int64_t hi;
};

int64_t saturate(__int128 value) {
  return static_cast<int64_t>(std::clamp<__int128>(value, -kInfinity, kInfinity));
}

Range operator+(Range a, Range b) {
  const bool open_below = a.lo <= -kInfinity || b.lo <= -kInfinity;
  const bool open_above = a.hi == kInfinity || b.hi == kInfinity;
  return {open_below ? -kInfinity : saturate(__int128{a.lo} + b.lo),
          open_above ? kInfinity : saturate(__int128{a.hi} + b.hi)};
}

Range operator*(Range a, Range b) {
  const auto [lo, hi] = std::minmax(
      {__int128{a.lo} * b.lo, __int128{a.lo} * b.hi, __int128{a.hi} * b.lo, __int128{a.hi} * b.hi});
  return {saturate(lo), saturate(hi)};
}

Range range_of(Expr e) { return {e->lo, e->hi}; }

Range quotient_range(Range a, Range divisor) {
  if (divisor.lo < 0) return {-kInfinity, kInfinity};
  const int64_t least = std::max<int64_t>(divisor.lo, 1);
  return {a.lo <= -kInfinity ? a.lo : floor_div(a.lo, a.lo < 0 ? least : divisor.hi),
          a.hi == kInfinity ? a.hi : floor_div(a.hi, a.hi < 0 ? divisor.hi : least)};
}

Range derive_range(const Node& node) {
  if (node.kind == Kind::kConst) return {node.value, node.value};
  if (node.kind == Kind::kVar) {
    if (!node.extent) return {node.lo, node.hi};
    const int64_t end = node.extent->hi;
    return {0, end == kInfinity ? end : std::max<int64_t>(end - 1, 0)};
  }
  if (node.kind == Kind::kSum) {
    Range total{node.value, node.value};
    for (const auto& [factor, e] : node.terms) total = total + range_of(e) * Range{factor, factor};
    return total;
  }
  if (node.kind == Kind::kProduct) {
    Range total{1, 1};
    for (const ScaledExpr& term : node.terms) total = total * range_of(term.expr);
    return total;
  }
  const Range a = range_of(node.operand(0));
  const Range b = range_of(node.operand(1));
  if (node.kind == Kind::kFloorDiv) return quotient_range(a, b);
  if (node.kind == Kind::kMin) return {std::min(a.lo, b.lo), std::min(a.hi, b.hi)};
  if (node.kind == Kind::kMax) return {std::max(a.lo, b.lo), std::max(a.hi, b.hi)};
  if (b.lo < 0) return {-kInfinity, kInfinity};
  const int64_t largest = b.hi == kInfinity ? b.hi : b.hi - 1;
  return {0, a.lo >= 0 ? std::min(a.hi, largest) : largest};
}

struct NodeHash {
  size_t operator()(const Node* node) const {
    uint64_t hash = mix(static_cast<int>(node->kind) * 8 + static_cast<int>(node->role), 0);
    hash = mix(mix(hash, node->value), node->extent ? node->extent->id : 0);
    for (const auto& [factor, e] : node->terms) hash = mix(mix(hash, factor), e->id);
    return hash;
  }
};

struct NodeEqual {
  bool operator()(const Node* a, const Node* b) const {
    return a->kind == b->kind && a->role == b->role && a->value == b->value &&
           a->extent == b->extent && a->terms == b->terms;
  }
};

}  // namespace

struct Context::Table {
  std::deque<Node> nodes;
  std::unordered_set<const Node*, NodeHash, NodeEqual> known;
};

Context::Context() : table_(std::make_unique<Table>()) {}
Context::~Context() = default;

Expr Context::intern(Node node) {
  if (const auto found = table_->known.find(&node); found != table_->known.end()) {
    return Expr(*found);
  }
  const Range range = derive_range(node);
  node.lo = range.lo;
  node.hi = range.hi;
  node.context = this;
  node.id = table_->nodes.size();
  if (node.kind == Kind::kVar) {
    node.roles = 1 << static_cast<int>(node.role);
  } else {
    for (const ScaledExpr& term : node.terms) node.roles |= term.expr->roles;
    node.hint = combine(node, [](Expr operand) { return operand->hint; });
  }
  const Node* stored = &table_->nodes.emplace_back(std::move(node));
  table_->known.insert(stored);
  return Expr(stored);
}

Expr Context::constant(int64_t value) { return intern({.value = value}); }

Exprs Context::constants(std::span<const int64_t> values) {
  Exprs result;
  for (const int64_t value : values) result.push_back(constant(value));
  return result;
}

Expr Context::new_size(int64_t lo, int64_t hi, int64_t hint) {
  return sizes_.emplace_back(
      intern({.kind = Kind::kVar, .value = std::ssize(sizes_), .lo = lo, .hi = hi, .hint = hint}));
}

Expr Context::index(Role role, int64_t number, Expr extent) {
  if (extent.is(1) && role != Role::kIndirect) return constant(0);
  return intern({.kind = Kind::kVar, .role = role, .value = number, .extent = extent});
}

Exprs Context::indices(Role role, std::span<const Expr> extents) {
  Exprs result;
  for (const Expr extent : extents) result.push_back(index(role, std::ssize(result), extent));
  return result;
}

}  // namespace kiln::sym
