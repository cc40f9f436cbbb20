// Cutting a tensor into overlapping patches, and summing patches back.
#include "aten/compose.h"
#include "aten/taps.h"

namespace kiln::aten {
namespace {

// The patches of an image with shape (..., channels, rows, columns).
struct Patches {
  // The window, dilation, padding and stride are the arguments from `first` on.
  Patches(const Args& a, const Shape& image, size_t first)
      : window(a.sizes(first, 2)),
        dilation(a.integers(first + 1, 2)),
        padding(a.integers(first + 2, 2)),
        stride(a.integers(first + 3, 2)),
        leading(image.size() - 2),
        shape(image.begin(), image.end() - 2) {
    shape.insert(shape.end(), window.begin(), window.end());
    for (size_t k = 0; k < 2; ++k) {
      shape.push_back((image[leading + k] + 2 * padding[k] - (window[k] - 1) * dilation[k] - 1) /
                          stride[k] +
                      1);
    }
  }

  Shape window;
  std::vector<int64_t> dilation;
  std::vector<int64_t> padding;
  std::vector<int64_t> stride;
  size_t leading;
  Shape shape;  // (..., channels, window rows, window columns, patches down, patches across)
};

Term image_to_columns(const Args& a) {
  const Term x = a.tensor(0);
  const Patches p(a, x->shape, 1);
  const Exprs index = a.indices(p.shape);
  Reach reach{{index.begin(), index.end() - 4}};
  for (size_t k = 0; k < 2; ++k) {
    const size_t dim = p.leading + k;
    const Expr at = index[dim + 2] * p.stride[k] + index[dim] * p.dilation[k] - p.padding[k];
    reach.map.push_back(at);
    reach.conditions.insert(reach.conditions.end(), {at, x->shape[dim] - 1 - at});
  }
  return reshape(view(x, p.shape, reach.map, reach.conditions), a.shape());
}

Term columns_to_image(const Args& a) {
  const Patches p(a, a.shape(), 2);
  const Taps taps(a, a.shape(), p.window, [&](const Exprs& index, const Exprs& position) {
    Reach reach{{index.begin(), index.end() - 2}};
    reach.map.insert(reach.map.end(), position.begin(), position.end());
    for (size_t k = 0; k < 2; ++k) {
      const Expr start = index[p.leading + k] + p.padding[k] - position[k] * p.dilation[k];
      const Expr patch = start / p.stride[k];
      reach.map.push_back(patch);
      reach.conditions.insert(reach.conditions.end(), {start, -(start % p.stride[k]),
                                                       p.shape[p.leading + 2 + k] - 1 - patch});
    }
    return reach;
  });
  return taps.sum(reshape(a.operand(0), p.shape));
}

Term unfold_backward(const Args& a) {
  const Term gradient = a.operand(0);
  if (a.shape().empty()) return sum(gradient, dim_range(0, gradient->rank()));
  const int dim = a.dim(2, gradient->rank() - 1);
  const Expr size = a.size(3);
  const int64_t step = a.integer(4);
  const Taps taps(
      a, a.shape(), {sym::ceil_div(size, step)}, [&](const Exprs& index, const Exprs& back) {
        const Expr patch = index[dim] / step - back[0];
        const Expr within = index[dim] % step + back[0] * step;
        Reach reach{index, {patch, gradient->shape[dim] - 1 - patch, size - 1 - within}};
        reach.map[dim] = patch;
        reach.map.push_back(within);
        return reach;
      });
  return taps.sum(gradient);
}

}  // namespace

void add_patches(Registry& ops) {
  ops.add("im2col", image_to_columns);
  ops.add("col2im", columns_to_image);
  ops.add("unfold_backward", unfold_backward);
}

}  // namespace kiln::aten
