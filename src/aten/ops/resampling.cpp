// Resizing by nearest, linear and cubic interpolation, one dimension at a time.
#include <cmath>

#include "aten/compose.h"

namespace kiln::aten {
namespace {

constexpr int64_t kExactPositions = 1 << 23;

enum class Filter : uint8_t { kNearest, kNearestExact, kLinear, kCubic };

// For each position of the output, a position of the input and its weight; null stands for one.
struct Contribution {
  Term position;
  Term weight;
};

std::vector<Contribution> cubic(Term source, Expr last) {
  constexpr double kSharpness = -0.75;
  const auto near = [](Term x) { return ((kSharpness + 2) * x - (kSharpness + 3)) * x * x + 1; };
  const auto far = [](Term x) {
    return ((kSharpness * x - 5 * kSharpness) * x + 8 * kSharpness) * x - 4 * kSharpness;
  };
  const Term t = source - floor(source);
  std::vector<Contribution> parts;
  for (const Term weight : {far(t + 1), near(t), near(1 - t), far(2 - t)}) {
    const int offset = static_cast<int>(parts.size()) - 1;
    parts.push_back({clamp(cast(floor(source), DType::kI64) + offset, 0, last), weight});
  }
  return parts;
}

class Resampling {
 public:
  // `first` is the position of `align_corners` if the op has it, and otherwise of the first scale.
  Resampling(const Args& a, Filter filter, size_t first)
      : a_(a),
        filter_(filter),
        aligns_(filter >= Filter::kLinear && a.flag(first)),
        first_scale_(filter >= Filter::kLinear ? first + 1 : first) {
    if (filter >= Filter::kLinear && !is_float(a.dtype()))
      throw Unsupported{"eager uses fixed point for integers"};
  }

  Term forward() const {
    Term x = widen(a_.tensor(0));
    for (int dim = x->rank() - 1; dim >= 2; --dim) {
      Shape shape = x->shape;
      shape[dim] = a_.shape()[dim];
      if (const int64_t copies = repeats(dim, x->shape[dim], shape[dim])) {
        Exprs map = a_.indices(shape);
        map[dim] = map[dim] / copies;
        x = view(x, shape, std::move(map));
        continue;
      }
      Term total;
      for (const auto& [position, weight] : contributions(dim, x->shape[dim], shape[dim])) {
        const std::vector<ir::Indirect> indirect{{position, x->shape[dim]}};
        Exprs map = a_.indices(shape);
        map[dim] = indirect_variable(indirect, 0);
        const Term part = scaled(gather(x, shape, std::move(map), indirect), weight);
        total = total != nullptr ? total + part : part;
      }
      x = total;
    }
    return x;
  }

  Term backward() const {
    Term gradient = a_.operand(0);
    for (int dim = 2; dim < gradient->rank(); ++dim) {
      Shape shape = gradient->shape;
      shape[dim] = a_.shape()[dim];
      if (const int64_t copies = repeats(dim, shape[dim], gradient->shape[dim])) {
        gradient = sum_of_copies(gradient, shape, dim, copies);
        continue;
      }
      Term total = a_.constant(gradient->dtype, 0, shape);
      for (const auto& [position, weight] : contributions(dim, shape[dim], gradient->shape[dim])) {
        const std::vector<ir::Indirect> indirect{{position, shape[dim]}};
        Exprs map = a_.indices(gradient->shape);
        map[dim] = indirect_variable(indirect, 0);
        total = scatter_reduce(a_, Reducer::kSum, total, scaled(gradient, weight), std::move(map),
                               indirect);
      }
      gradient = total;
    }
    return gradient;
  }

 private:
  // How often each input is repeated, where that is all that happens; or else 0. Only for a power
  // of two is eager's arithmetic on positions exact.
  int64_t repeats(int dim, Expr in, Expr out) const {
    const size_t given = first_scale_ + dim - 2;
    for (const int64_t copies : {1, 2, 4}) {
      if (filter_ < Filter::kLinear && out == in * copies && out->hi < kExactPositions &&
          (!a_.has(given) || a_.real(given) == static_cast<double>(copies)))
        return copies;
    }
    return 0;
  }

  Term sum_of_copies(Term x, const Shape& shape, int dim, int64_t copies) const {
    Term total = a_.constant(x->dtype, 0, shape);
    for (int64_t copy = 0; copy < copies; ++copy)
      total = total + slice(x, dim, a_.number(copy), shape[dim], copies);
    return total;
  }

  // The distance between outputs, in inputs.
  Term step(int dim, Expr in, Expr out, DType dtype) const {
    if (aligns_)
      return a_.index_value(dtype, (in - 1) * sym::min(out - 1, a_.number(1))) /
             sym::max(out - 1, a_.number(1));
    const size_t given = first_scale_ + dim - 2;
    if (!a_.has(given) || a_.real(given) <= 0) return a_.index_value(dtype, in) / out;
    // Eager's kernels disagree among themselves about such sizes.
    const bool has_shortcut = !in.constant() || !out.constant() || out == in || out == in * 2;
    const double scale = a_.real(given);
    if (has_shortcut && (scale != std::floor(scale) || out != in * static_cast<int64_t>(scale))) {
      throw Unsupported{"the scale may not be the ratio of the sizes"};
    }
    return a_.constant(dtype, 1 / scale);
  }

  std::vector<Contribution> contributions(int dim, Expr in, Expr out) const {
    const bool is_nearest = filter_ < Filter::kLinear;
    const DType dtype = is_nearest ? DType::kF32 : math_type(a_.dtype());
    const Term own = along(a_.index_value(dtype, a_.indices({out})[0], {out}), dim,
                           static_cast<int>(a_.shape().size()));
    const Term distance = step(dim, in, out, dtype);
    const auto position = [&](Term source) {
      return minimum(cast(floor(source), DType::kI64), in - 1);
    };
    if (is_nearest) return {{position((filter_ == Filter::kNearest ? own : own + 0.5) * distance)}};
    if (in == out) return {{position(own)}};
    const Term source = aligns_ ? own * distance : (own + 0.5) * distance - 0.5;
    if (filter_ == Filter::kCubic) return cubic(source, in - 1);
    const Term below = position(maximum(source, 0));
    const Term fraction = clamp(source - cast(below, dtype), 0, 1);
    return {{below, 1 - fraction}, {minimum(below + 1, in - 1), fraction}};
  }

  const Args& a_;
  Filter filter_;
  bool aligns_;
  size_t first_scale_;
};

void add_filter(Registry& ops, const std::string& name, Filter filter) {
  ops.add(name, [filter](const Args& a) { return Resampling(a, filter, 2).forward(); });
  ops.add(name + "_backward",
          [filter](const Args& a) { return Resampling(a, filter, 3).backward(); });
}

}  // namespace

void add_resampling(Registry& ops) {
  for (const int rank : {1, 2, 3}) {
    add_filter(ops, cat("upsample_nearest", rank, 'd'), Filter::kNearest);
    add_filter(ops, cat("_upsample_nearest_exact", rank, 'd'), Filter::kNearestExact);
  }
  for (const char* name : {"linear1d", "bilinear2d", "trilinear3d"})
    add_filter(ops, cat("upsample_", name), Filter::kLinear);
  add_filter(ops, "upsample_bicubic2d", Filter::kCubic);
}

}  // namespace kiln::aten
