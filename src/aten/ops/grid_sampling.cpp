// Sampling an image or a volume at the points of a grid, by the nearest element or linearly.
#include "aten/compose.h"

namespace kiln::aten {
namespace {

// The values of PyTorch's arguments.
constexpr int64_t kLinear = 0;
constexpr int64_t kNearest = 1;
constexpr int64_t kZeros = 0;
constexpr int64_t kReflection = 2;

struct Mode {
  int64_t interpolation = kLinear;
  int64_t padding = kZeros;
  bool aligns_corners = true;
};

Mode mode_at(const Args& a, size_t first) {
  return {a.integer(first), a.integer(first + 1), a.flag(first + 2)};
}

// A position along one dimension, in elements, and its derivative by the grid's number.
struct Coordinate {
  Term value;
  Term slope;
};

Coordinate locate(const Args& a, Term number, Expr size, Mode mode) {
  const Term span = a.index_value(number->dtype, mode.aligns_corners ? size - 1 : size);
  const double start = mode.aligns_corners ? 0 : -0.5;
  Coordinate at{mode.aligns_corners ? (number + 1) / 2 * span : ((number + 1) * span - 1) / 2,
                span / 2};
  if (mode.padding == kZeros) return at;
  if (mode.padding == kReflection) {
    const Term distance = abs(at.value - start);
    const Term rest = ir::apply(Op::kFmod, {distance, span});
    const Term is_flipped = eq(ir::apply(Op::kFmod, {floor(distance / span), 2}), 1);
    at = {where(is_flipped, span - rest, rest) + start,
          where(ne(is_flipped, lt(at.value, start)), -at.slope, at.slope)};
  }
  return {where(gt(at.value, 0), minimum(at.value, size - 1), 0),
          where(gt(at.value, 0) & lt(at.value, size - 1), at.slope, 0)};
}

class Sampling {
 public:
  Sampling(const Args& a, Term input, Term grid, Mode mode) : a_(a), input_(input), mode_(mode) {
    if (mode.interpolation > kNearest) throw Unsupported{"the interpolation is cubic"};
    if (element_count(input).is(0)) throw Unsupported{"the input is empty"};
    shape_.assign(grid->shape.begin(), grid->shape.end() - 1);
    shape_.insert(shape_.begin() + 1, a.number(1));
    // The grid lists the last dimension first.
    for (int dim = 2; dim < input->rank(); ++dim) {
      const Term number =
          slice(grid, grid->rank() - 1, a.number(input->rank() - 1 - dim), a.number(1));
      coordinates_.push_back(locate(a, reshape(number, shape_), input->shape[dim], mode));
    }
    shape_[1] = input->shape[1];
  }

  Term forward() const {
    Term total = a_.constant(input_->dtype, 0);
    for (const Corner& corner : corners()) total = total + scaled(read(corner), weight(corner));
    return total;
  }

  Results backward(Term gradient) const {
    Term by_input = a_.constant(input_->dtype, 0, input_->shape);
    std::vector<Term> by_grid(coordinates_.size(), a_.constant(input_->dtype, 0, shape_));
    for (const Corner& corner : corners()) {
      const Term share = where(corner.is_inside, scaled(gradient, weight(corner)), 0);
      by_input = scatter_reduce(a_, Reducer::kSum, by_input, share, corner.map, corner.indirect);
      for (size_t k = 0; k < corner.weights.size(); ++k) {
        const Term part = scaled(read(corner) * gradient, weight(corner, k));
        by_grid[k] = corner.is_upper[k] ? by_grid[k] + part : by_grid[k] - part;
      }
    }
    Shape one_number = a_.shape(1);
    one_number.back() = a_.number(1);
    std::vector<Term> parts;
    for (size_t k = by_grid.size(); k-- > 0;)
      parts.push_back(reshape(sum(by_grid[k], {1}) * coordinates_[k].slope, one_number));
    return {by_input, concat(parts, static_cast<int>(one_number.size()) - 1)};
  }

 private:
  // One of the elements around each point.
  struct Corner {
    Exprs map;
    std::vector<ir::Indirect> indirect;
    Term is_inside;
    std::vector<Term> weights;  // by dimension
    std::vector<bool> is_upper;
  };

  std::vector<Corner> corners() const {
    const bool is_linear = mode_.interpolation == kLinear;
    std::vector<Corner> all(is_linear ? 1 << coordinates_.size() : 1);
    for (size_t which = 0; which < all.size(); ++which) {
      Corner& corner = all[which] = {a_.indices(shape_), {}, a_.constant(DType::kBool, 1)};
      for (int k = 0; k < std::ssize(coordinates_); ++k) {
        const Term at = coordinates_[k].value;
        const bool is_upper = (which >> k & 1) != 0;
        const Term position =
            is_linear ? floor(at) + (is_upper ? 1 : 0) : ir::apply(Op::kRint, {at});
        const Expr size = input_->shape[k + 2];
        const Term is_inside = ge(position, 0) & lt(position, size);
        corner.indirect.push_back({where(is_inside, position, 0), size});
        corner.map[k + 2] = indirect_variable(corner.indirect, k);
        corner.is_inside = corner.is_inside & is_inside;
        if (is_linear) corner.weights.push_back(is_upper ? at - floor(at) : floor(at) + 1 - at);
        corner.is_upper.push_back(is_upper);
      }
    }
    return all;
  }

  Term read(const Corner& corner) const {
    return where(corner.is_inside, gather(input_, shape_, corner.map, corner.indirect), 0);
  }

  Term weight(const Corner& corner, std::optional<size_t> without = {}) const {
    Term product;
    for (size_t k = 0; k < corner.weights.size(); ++k) {
      if (k != without) product = scaled(corner.weights[k], product);
    }
    const bool skips_outside = !a_.rules().samples_nan_at_infinity || coordinates_.size() == 3;
    return product != nullptr && skips_outside ? where(corner.is_inside, product, 0) : product;
  }

  const Args& a_;
  Term input_;
  Mode mode_;
  Shape shape_;  // of the samples
  std::vector<Coordinate> coordinates_;
};

Term affine_grid(const Args& a) {
  const Term theta = a.operand(0);
  const Shape& shape = a.shape();
  const int rank = static_cast<int>(shape.size());
  Shape per_batch(rank, a.number(1));
  per_batch.front() = shape.front();
  per_batch.back() = shape.back();
  const auto column = [&](int k) {
    return reshape(slice(theta, 2, a.number(k), a.number(1)), per_batch);
  };
  Term total = broadcast(column(rank - 2), shape);
  for (int dim = 1; dim + 1 < rank; ++dim) {
    const Term own = a.index_value(theta->dtype, a.indices(shape)[dim] * 2 + 1 - shape[dim], shape);
    total = total + column(rank - 2 - dim) *
                        (own / sym::max(shape[dim] - (a.flag(2) ? 1 : 0), a.number(1)));
  }
  return total;
}

}  // namespace

void add_grid_sampling(Registry& ops) {
  ops.add("grid_sampler_2d grid_sampler_3d", [](const Args& a) {
    return Sampling(a, a.operand(0), a.operand(1), mode_at(a, 2)).forward();
  });
  ops.add("grid_sampler_2d_backward grid_sampler_3d_backward", [](const Args& a) {
    return Sampling(a, a.operand(1), a.operand(2), mode_at(a, 3)).backward(a.operand(0));
  });
  ops.add("cudnn_grid_sampler",
          [](const Args& a) { return Sampling(a, a.operand(0), a.operand(1), {}).forward(); });
  ops.add("cudnn_grid_sampler_backward", [](const Args& a) {
    return Sampling(a, a.operand(0), a.operand(1), {}).backward(a.operand(2));
  });
  ops.add("affine_grid_generator", affine_grid);
}

}  // namespace kiln::aten
