#include "capture/result_shapes.h"

#include <algorithm>

namespace kiln::capture {
namespace {

// "aten.t_.default" has the rule of "t".
std::string_view rule_name(std::string_view name) {
  if (!name.starts_with("aten.") && !name.starts_with("kiln.")) return "";
  name.remove_prefix(name.find('.') + 1);
  name = name.substr(0, name.find('.'));
  return name.ends_with('_') && !name.ends_with("__") ? name.substr(0, name.size() - 1) : name;
}

bool agree(const Shape& sizes, const Geometry& example) {
  return std::ranges::equal(sizes, example.sizes,
                            [](Expr size, Expr real) { return !size || size->hint == real->hint; });
}

SizeRule size_rule(const Shaping& op) {
  const std::string_view name = rule_name(op.call.name);
  if (const SizeRule* rule = size_rules().find(name)) return *rule;
  if (name.starts_with("_foreach_")) return *size_rules().find("_foreach");
  return op.is_pointwise ? pointwise : SizeRule();
}

std::optional<Shapes> by_rule(Symbols& symbols, const Shaping& op, const Geometries& results) {
  const SizeRule rule = size_rule(op);
  if (!rule) return std::nullopt;
  ShapeArgs args(symbols, op.call, op.operands, results);
  args.masks = op.masks;
  try {
    Shapes shapes = rule(args);
    for (size_t k = 0; k < results.size(); ++k) {
      const auto& result = results[k];
      if (k == shapes.size()) shapes.push_back(result ? result->sizes : Shape());
      if (result && !agree(shapes[k], *result)) return std::nullopt;
    }
    args.pin_other_numbers();
    return shapes;
  } catch (const NoRule&) {
    return std::nullopt;
  }
}

std::optional<Shapes> by_oracle(const Shaping& op, const Geometries& results) {
  const std::vector<Shape> told = op.oracle ? op.oracle() : std::vector<Shape>();
  Shapes shapes;
  shapes.reserve(results.size());
  auto next = told.begin();
  for (const auto& result : results) {
    if (result && (next == told.end() || !agree(*next, *result))) return std::nullopt;
    shapes.push_back(result ? *next++ : Shape());
  }
  return shapes;
}

// The one size among the arguments that has this value, or else null.
Expr guess(const Shaping& op, int64_t value) {
  Exprs alike;
  const auto note = [&](Expr e) {
    if (e->hint == value && std::ranges::count(alike, e) == 0) alike.push_back(e);
  };
  for (const Geometry& operand : op.operands) std::ranges::for_each(operand.sizes, note);
  for_each_leaf(op.call.arguments, [&](const Argument& argument) {
    if (argument.kind == Argument::Kind::kInt && !argument.expr.constant()) note(argument.expr);
  });
  return alike.size() == 1 ? alike[0] : Expr();
}

// A trace for any data cannot afford a wrong guess, so it takes each size for a new one.
Shapes guesses(const Shaping& op, const Geometries& results, bool is_for_any_data) {
  Shapes shapes;
  for (const auto& result : results) {
    Shape& sizes = shapes.emplace_back();
    for (int dim = 0; result && dim < result->rank(); ++dim) {
      const bool is_from_data = op.has_sizes_from_data && dim == 0;
      const Expr example = result->sizes[dim];
      if (is_from_data) {
        sizes.emplace_back();
      } else if (is_for_any_data) {
        sizes.push_back(example->hint < 2 ? example : Expr());
      } else {
        sizes.push_back(guess(op, example->hint));
      }
    }
  }
  return shapes;
}

void pin_all(Symbols& symbols, const Geometry& geometry) {
  geometry.map([&](Expr e) { return symbols.context().constant(symbols.pin(e)); });
}

}  // namespace

bool shape_results(Symbols& symbols, const Shaping& op, Geometries& results, size_t own) {
  // A view that reads its memory as another type is a step, and still has its operand's strides.
  if (view_rules().find(rule_name(op.call.name)) != nullptr) {
    shape_views(symbols, op, results);
    return true;
  }
  std::optional<Shapes> ruled = by_rule(symbols, op, results);
  if (!ruled) ruled = by_oracle(op, results);
  Shapes shapes = ruled ? *ruled : guesses(op, results, symbols.holds_for_any_data());
  const bool finds_nothing = op.has_sizes_from_data && op.operands[0].is_empty();
  bool is_certain = ruled.has_value();
  std::map<int64_t, Expr> fresh;
  for (size_t k = 0; k < (ruled ? results.size() : own); ++k) {
    auto& result = results[k];
    if (!result) continue;
    Shape& sizes = shapes[k];
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      const int64_t value = result->sizes[dim]->hint;
      is_certain &= static_cast<bool>(sizes[dim]);
      if (!sizes[dim] && (!fresh[value] || (!ruled && symbols.holds_for_any_data()))) {
        fresh[value] = finds_nothing && value < 2 ? result->sizes[dim]
                                                  : symbols.new_size(Symbol::Source::kStep, value);
      }
      sizes[dim] = symbols.settle_size(sizes[dim] ? sizes[dim] : fresh[value]);
    }
    *result = with_sizes(*result, sizes, [&](int dim, Expr least) {
      // Nothing says how the gaps of a result grow.
      if (least && !result->is_empty())
        std::ranges::for_each(sizes, [&](Expr e) { symbols.pin(e); });
      return result->strides[dim];
    });
  }
  return is_certain;
}

void shape_views(Symbols& symbols, const Shaping& op, Geometries& results) {
  ShapeArgs args(symbols, op.call, op.operands, results);
  const auto matches = [](const Geometry& view, const std::optional<Geometry>& example) {
    if (!example || !agree(view.sizes, *example)) return false;
    return example->is_empty() ||
           (view.offset->hint == example->offset->hint &&
            same_strides(example->sizes, view.example().strides, example->strides));
  };
  try {
    const ViewRule* rule = view_rules().find(rule_name(op.call.name));
    const Views views = rule != nullptr ? (*rule)(args) : throw NoRule();
    if (!std::ranges::equal(views, results, matches)) throw NoRule();
    args.pin_other_numbers();
    for (size_t k = 0; k < views.size(); ++k) {
      const Geometry& example = args.example(k);
      Geometry view = views[k].map([&](Expr e) { return symbols.known(e); });
      for (int dim = 0; dim < view.rank(); ++dim) {
        view.sizes[dim] = symbols.settle_size(view.sizes[dim]);
        // No element depends on such a stride.
        if (view.strides[dim]->hint != example.strides[dim]->hint)
          view.strides[dim] = example.strides[dim];
      }
      if (view.offset->hint != example.offset->hint) view.offset = example.offset;
      results[k] = std::move(view);
    }
  } catch (const NoRule&) {
    for (const Geometry& operand : op.operands) pin_all(symbols, operand);
    ShapeArgs(symbols, op.call, op.operands, results).pin_other_numbers();
  }
}

}  // namespace kiln::capture
