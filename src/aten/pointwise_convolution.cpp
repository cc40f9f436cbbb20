#include "aten/pointwise_convolution.h"

#include "aten/compose.h"
#include "aten/cublas.h"

namespace kiln::aten {
namespace {

constexpr int64_t kAlignedChannels = 8;

// A row for each pixel or filter, and a column for each channel.
Argument matrix(Term x) {
  Argument operand = channels_last(x);
  Layout& layout = operand.layout.value();
  layout.sizes = {x->shape[0] * x->shape[2] * x->shape[3], x->shape[1]};
  layout.strides = contiguous_strides(layout.sizes);
  return operand;
}

Argument transposed(Argument operand) {
  Layout& layout = operand.layout.value();
  std::swap(layout.sizes[0], layout.sizes[1]);
  std::swap(layout.strides[0], layout.strides[1]);
  return operand;
}

// As a channels-last value of this shape, but for its channels.
Term multiply(const Args& a, Argument left, Argument right, const Shape& like) {
  const Shape shape{left.layout.value().sizes[0], right.layout.value().sizes[1]};
  Call call = has_cublas(a) ? cublas_call(a, {std::move(left), std::move(right)}, shape)
                            : Call{.name = "aten.mm.default",
                                   .arguments = {std::move(left), std::move(right)},
                                   .borrows = true,
                                   .writes_out = true};
  const Term rows = a.importer().emit_call(
      std::move(call), {library_result(a.tensor(0), shape, dim_range(0, 2))})[0];
  return permute(reshape(rows, {like[0], like[2], like[3], shape[1]}), std::array{0, 3, 1, 2});
}

}  // namespace

bool is_pointwise(const Args& a, Term image, Term weight, size_t first) {
  const auto all_are = [&](size_t i, int64_t value) {
    return a.integers(i, 2) == std::vector{value, value};
  };
  const Shape& filters = weight->shape;
  // In float32, PyTorch's settings for TF32 differ between the two.
  return a.targets_gpu() && is_half(a.dtype()) && image->dtype == a.dtype() &&
         weight->dtype == a.dtype() && filters[2].is(1) && filters[3].is(1) &&
         sym::is_multiple(filters[0], kAlignedChannels) &&
         sym::is_multiple(filters[1], kAlignedChannels) && element_count(image)->lo > 0 &&
         element_count(weight)->lo > 0 && all_are(first, 1) && all_are(first + 1, 0) &&
         !a.flag(first + 3) && a.integer(first + 5) == 1;
}

Term pointwise_features(const Args& a, Term image, Term weight) {
  return multiply(a, matrix(image), transposed(matrix(weight)), image->shape);
}

Term pointwise_image(const Args& a, Term features, Term weight) {
  return multiply(a, matrix(features), matrix(weight), features->shape);
}

Term pointwise_weight(const Args& a, Term features, Term image) {
  const Expr one = a.number(1);
  return multiply(a, transposed(matrix(features)), matrix(image),
                  {features->shape[1], one, one, one});
}

}  // namespace kiln::aten
