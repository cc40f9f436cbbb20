// How the sizes of an op's results follow from its arguments, and what those must satisfy.
#pragma once

#include <span>

#include "capture/geometry.h"
#include "runtime/call.h"

namespace kiln::capture {

// Null where an op returns None.
using Geometries = std::vector<std::optional<Geometry>>;

// Thrown by a rule that does not cover a call.
struct NoRule {};

// One call's arguments, by their position in the op's schema. A number that the rule does not ask
// for as an expression is pinned, since the op's lowering may count on its value.
class ShapeArgs {
 public:
  ShapeArgs(Symbols& symbols, const Call& call, std::span<const Geometry> operands,
            const Geometries& examples);

  size_t count() const { return call_.arguments.size(); }
  // A position past the last argument counts as None.
  const Argument& at(size_t i) const;
  bool has(size_t i) const { return at(i).kind != Argument::Kind::kNone; }
  bool is_tensor(size_t i) const { return at(i).kind == Argument::Kind::kTensor; }
  const Geometry& geometry(const Argument& tensor) const;
  const Geometry& geometry(size_t i) const { return geometry(at(i)); }
  const Shape& sizes(size_t i) const { return geometry(i).sizes; }
  int rank(size_t i) const { return geometry(i).rank(); }
  std::span<const Geometry> operands() const { return operands_; }
  bool is_mask(const Argument& tensor) const { return masks.contains(tensor.number); }

  Expr size(size_t i);
  Exprs list(size_t i);
  // Any value will do for this argument, or for all.
  void let_vary(size_t i) { varies_.insert(i); }
  void let_all_vary();
  int64_t integer(size_t i) const;
  // With `count`, a list of one stands for that many.
  std::vector<int64_t> integers(size_t i, size_t count = 0) const;
  bool flag(size_t i) const { return has(i) && integer(i) != 0; }
  // Counted from the front.
  int dim(size_t i, int rank) const;
  Expr number(int64_t value) const { return symbols_.context().constant(value); }
  Expr product(std::span<const Expr> sizes) const {
    return element_count(symbols_.context(), sizes);
  }

  size_t result_count() const { return examples_.size(); }
  bool has_result(size_t k) const { return k < examples_.size() && examples_[k]; }
  // A result as it is in this call.
  const Geometry& example(size_t k) const;

  bool decide(const Condition& condition) const { return symbols_.decide(condition); }
  bool is_open(const Condition& condition) const { return symbols_.is_open(condition); }
  void require(const Condition& condition) const;
  void same(Expr a, Expr b) const { require(equal(a, b)); }
  void same(std::span<const Expr> a, std::span<const Expr> b) const;
  Shape broadcast(const Shape& a, const Shape& b) const;
  // That `from` can be expanded to `to`.
  void fits(const Shape& from, const Shape& to) const { same(broadcast(to, from), to); }
  Expr pin(Expr e) const { return number(symbols_.pin(e)); }
  Shape pin(std::span<const Expr> sizes) const;
  // Pins the sizes of each of these arguments that is a tensor.
  void pin_tensors(std::initializer_list<size_t> positions) const;
  void pin_other_numbers() const;

  // The operands that are boolean, by their number.
  std::set<int> masks;

 private:
  Symbols& symbols_;
  const Call& call_;
  std::span<const Geometry> operands_;
  const Geometries& examples_;
  std::set<size_t> varies_;
};

// The sizes of the first results. Any further ones have the sizes that they have in this call.
struct Shapes : std::vector<Shape> {
  using std::vector<Shape>::vector;
  Shapes(Shape only) : vector{std::move(only)} {}  // NOLINT(google-explicit-constructor)
};

struct Views : std::vector<Geometry> {
  using std::vector<Geometry>::vector;
  Views(Geometry only) : vector{std::move(only)} {}  // NOLINT(google-explicit-constructor)
};

using SizeRule = std::function<Shapes(ShapeArgs&)>;
using ViewRule = std::function<Views(ShapeArgs&)>;

// Names are separated by spaces, and have neither "aten." nor an overload.
template <typename Rule>
class Rules {
 public:
  void add(std::string_view names, const Rule& rule) {
    for (size_t end = 0; !names.empty(); names.remove_prefix(std::min(end + 1, names.size()))) {
      end = std::min(names.find(' '), names.size());
      rules_.emplace(names.substr(0, end), rule);
    }
  }
  const Rule* find(std::string_view name) const {
    const auto found = rules_.find(name);
    return found != rules_.end() ? &found->second : nullptr;
  }

 private:
  std::map<std::string, Rule, std::less<>> rules_;
};

const Rules<ViewRule>& view_rules();
const Rules<SizeRule>& size_rules();
void add_indexing_rules(Rules<SizeRule>& rules);
void add_layer_rules(Rules<SizeRule>& rules);
// For an op on each element, whose operands are broadcast.
Shapes pointwise(ShapeArgs& a);

// With dimension `dim` replaced by these.
Exprs replaced(Exprs sizes, int dim, std::initializer_list<Expr> by = {});
// How many of every `step`th position lie from `start` to `end`, and the first of those.
std::pair<Expr, Expr> slice_of(ShapeArgs& a, Expr size, size_t start, size_t end, size_t step);
// A position that may count from the end.
Expr selected(ShapeArgs& a, Expr size, size_t position);

}  // namespace kiln::capture
