// The sizes of what convolutions, pools, norms, attention and their gradients give.
#include <algorithm>

#include "capture/shape_rules.h"

namespace kiln::capture {
namespace {

using Integers = std::vector<int64_t>;

struct Taps {
  Integers kernel;
  Integers stride;
  Integers padding;
  Integers dilation;
  bool rounds_up = false;
};

// With the last dimensions replaced by how often the window fits along each.
Shape slid(ShapeArgs& a, Shape sizes, const Taps& taps) {
  const size_t count = taps.kernel.size();
  for (size_t k = 0; k < count; ++k) {
    Expr& size = sizes[sizes.size() - count + k];
    const int64_t stride = taps.stride.empty() ? taps.kernel[k] : taps.stride[k];
    const int64_t reach = (taps.dilation.empty() ? 1 : taps.dilation[k]) * (taps.kernel[k] - 1) + 1;
    const Expr room = size + (2 * taps.padding[k] - reach + (taps.rounds_up ? stride - 1 : 0));
    a.require(at_most(a.number(0), room));
    // The last window must start inside the input or its first padding.
    const bool starts_beyond =
        taps.rounds_up && !a.decide(less(room / stride * stride, size + taps.padding[k]));
    size = room / stride + (starts_beyond ? 0 : 1);
  }
  return sizes;
}

// The input and the weight are arguments `first` and the next, and the stride is at `options`.
Shape convolved(ShapeArgs& a, size_t first, size_t options) {
  const Shape weight = a.pin(a.sizes(first + 1));
  Shape sizes = a.sizes(first);
  if (sizes.size() != weight.size()) throw NoRule();
  const size_t count = weight.size() - 2;
  Taps taps{{},
            a.integers(options, count),
            a.integers(options + 1, count),
            a.integers(options + 2, count)};
  for (const Expr size : std::span(weight).last(count)) taps.kernel.push_back(size->value);
  a.pin(sizes[1]);
  if (!a.flag(options + 3)) return slid(a, replaced(sizes, 1, {weight[0]}), taps);
  const Integers extra = a.integers(options + 4, count);
  sizes[1] = weight[1] * a.integer(options + 5);
  for (size_t k = 0; k < count; ++k) {
    sizes[k + 2] = (sizes[k + 2] - 1) * taps.stride[k] +
                   (taps.dilation[k] * (taps.kernel[k] - 1) - 2 * taps.padding[k] + extra[k] + 1);
  }
  return sizes;
}

Shape pooled(ShapeArgs& a, size_t first, size_t count, bool dilates) {
  return slid(
      a, a.sizes(first),
      {a.integers(first + 1, count), a.integers(first + 2, count), a.integers(first + 3, count),
       dilates ? a.integers(first + 4, count) : Integers(), a.flag(first + (dilates ? 5 : 4))});
}

Shape resized(Shape sizes, const Exprs& last) {
  std::ranges::copy(last, sizes.end() - std::ssize(last));
  return sizes;
}

void add_windows(Rules<SizeRule>& rules, size_t count) {
  const std::string dims = std::to_string(count) + 'd';
  for (const bool is_max : {false, true}) {
    const std::string name = is_max ? "max_pool" + dims + "_with_indices" : "avg_pool" + dims;
    rules.add(name,
              [=](ShapeArgs& a) { return Shapes(a.result_count(), pooled(a, 0, count, is_max)); });
    rules.add(name + "_backward", [=](ShapeArgs& a) {
      a.same(a.sizes(0), pooled(a, 1, count, is_max));
      return a.sizes(1);
    });
  }
  const auto to_given_size = [](ShapeArgs& a) {
    return Shapes(a.result_count(), resized(a.sizes(0), a.list(1)));
  };
  for (const char* kind : {"_adaptive_avg_pool", "adaptive_max_pool"}) {
    rules.add(kind + dims, to_given_size);
    rules.add(kind + dims + "_backward", [](ShapeArgs& a) { return a.sizes(1); });
  }
  for (const char* kind : {"upsample_nearest", "_upsample_nearest_exact", "upsample_linear",
                           "upsample_bilinear", "upsample_bicubic", "upsample_trilinear"}) {
    rules.add(kind + dims, to_given_size);
    rules.add(kind + dims + "_backward", [](ShapeArgs& a) {
      a.same(a.sizes(0), resized(a.list(2), a.list(1)));
      return a.list(2);
    });
  }
}

// How often the window of im2col or col2im fits into an image. Its options start at `first`.
Expr patch_count(ShapeArgs& a, const Shape& image, size_t first) {
  return a.product(slid(a, image,
                        {a.integers(first, 2), a.integers(first + 3, 2), a.integers(first + 2, 2),
                         a.integers(first + 1, 2)}));
}

Shape unfolded(ShapeArgs& a) {
  const Shape& sizes = a.sizes(0);
  Shape result(sizes.begin(), sizes.end() - 2);
  const Integers kernel = a.integers(1, 2);
  result.back() = result.back() * (kernel[0] * kernel[1]);
  result.push_back(patch_count(a, Shape(sizes.end() - 2, sizes.end()), 1));
  return result;
}

Shape folded(ShapeArgs& a) {
  const Shape image = a.list(1);
  const Integers kernel = a.integers(2, 2);
  Shape result = replaced(a.sizes(0), a.rank(0) - 1);
  a.same(a.sizes(0).back(), patch_count(a, image, 2));
  result.back() = a.pin(result.back()) / (kernel[0] * kernel[1]);
  result.insert(result.end(), image.begin(), image.end());
  return result;
}

// The input is argument `first`, and the normalized shape follows it.
Shape statistics(ShapeArgs& a, size_t first) {
  const Shape normalized = a.pin(a.list(first + 1));
  a.same(std::span(a.sizes(first)).last(normalized.size()), normalized);
  return resized(a.sizes(first), Exprs(normalized.size(), a.number(1)));
}

// All but the input and its gradient have an element for each channel.
void pin_channels(ShapeArgs& a, size_t inputs) {
  a.pin(a.sizes(0)[1]);
  for (size_t i = inputs; i < a.count(); ++i) a.pin_tensors({i});
}

Shape groups(ShapeArgs& a, size_t first) {
  a.same(a.size(first), a.sizes(0)[0]);
  a.same(a.size(first + 1), a.pin(a.sizes(0)[1]));
  a.same(a.size(first + 2), a.product(std::span(a.sizes(0)).subspan(2)));
  return {a.sizes(0)[0], a.number(a.integer(first + 3))};
}

// The scores are argument `first`, and the targets and the weights of classes follow.
Shape labels(ShapeArgs& a, size_t first) {
  const Shape& scores = a.sizes(first);
  if (scores.size() < 2) throw NoRule();
  a.same(a.sizes(first + 1), replaced(scores, 1));
  if (a.is_tensor(first + 2)) a.same(a.geometry(first + 2).count(), scores[1]);
  return a.integer(first + 3) == 0 ? a.sizes(first + 1) : Shape();
}

// The query is argument `first`. Gives the shape of the result.
Shape attended(ShapeArgs& a, size_t first, std::optional<size_t> bias) {
  const Shape& query = a.sizes(first);
  const Shape& key = a.sizes(first + 1);
  const Shape& value = a.sizes(first + 2);
  if (query.size() != 4) throw NoRule();
  a.same(query[0], key[0]);
  a.same(std::span(key).first(3), std::span(value).first(3));
  a.same(a.pin(query[3]), key[3]);
  if (query[1] != key[1]) a.pin(Shape{query[1], key[1]});
  if (bias && a.is_tensor(*bias)) a.fits(a.sizes(*bias), {query[0], query[1], query[2], key[2]});
  return {query[0], query[1], query[2], a.pin(value[3])};
}

SizeRule attention(std::optional<size_t> bias, int64_t rows_per_block = 1) {
  return [=](ShapeArgs& a) {
    const Shape result = attended(a, 0, bias);
    if (!a.has_result(1)) return Shapes(result);
    Shape sums = a.example(1).sizes;
    if (sums.size() < 3) return Shapes(result);
    std::copy_n(result.begin(), 2, sums.begin());
    if (!sums[2].is(0)) sums[2] = ceil_div(result[2], rows_per_block) * rows_per_block;
    return Shapes{result, sums};
  };
}

SizeRule attention_backward(std::optional<size_t> bias) {
  return [=](ShapeArgs& a) {
    a.same(a.sizes(0), attended(a, 1, bias));
    for (size_t i = 0; i < a.count(); ++i) {
      if (a.at(i).kind == Argument::Kind::kInt) a.let_vary(i);
    }
    Shapes results{a.sizes(1), a.sizes(2), a.sizes(3)};
    if (bias && a.has_result(3)) results.push_back(a.sizes(*bias));
    return results;
  };
}

}  // namespace

void add_layer_rules(Rules<SizeRule>& rules) {
  rules.add("convolution", [](ShapeArgs& a) {
    a.pin_tensors({2});
    return convolved(a, 0, 3);
  });
  rules.add("convolution_backward", [](ShapeArgs& a) {
    a.same(a.sizes(0), convolved(a, 1, 4));
    return a.sizes(1);
  });
  for (const size_t count : {1, 2, 3}) add_windows(rules, count);
  rules.add("grid_sampler_2d grid_sampler_3d cudnn_grid_sampler", [](ShapeArgs& a) {
    const Shape& grid = a.sizes(1);
    a.same(a.sizes(0)[0], grid[0]);
    a.pin(grid.back());
    return resized(a.sizes(0), Exprs(grid.begin() + 1, grid.end() - 1));
  });
  rules.add("grid_sampler_2d_backward grid_sampler_3d_backward",
            [](ShapeArgs& a) { return Shapes{a.sizes(1), a.sizes(2)}; });
  rules.add("im2col", unfolded);
  rules.add("col2im", folded);
  rules.add("glu", [](ShapeArgs& a) {
    const int dim = a.dim(1, a.rank(0));
    a.same(a.sizes(0)[dim] % 2, a.number(0));
    return replaced(a.sizes(0), dim, {a.sizes(0)[dim] / 2});
  });
  rules.add("glu_backward", [](ShapeArgs& a) { return a.sizes(1); });

  rules.add("native_layer_norm _fused_rms_norm", [](ShapeArgs& a) {
    a.pin_tensors({2, 3});
    Shapes results(a.result_count(), statistics(a, 0));
    results[0] = a.sizes(0);
    return results;
  });
  rules.add("native_layer_norm_backward _fused_rms_norm_backward", [](ShapeArgs& a) {
    a.same(a.sizes(0), a.sizes(1));
    a.same(a.geometry(3).count(), a.product(statistics(a, 1)));
    return a.sizes(1);
  });
  rules.add(
      "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional "
      "_native_batch_norm_legit_no_training",
      [](ShapeArgs& a) {
        pin_channels(a, 1);
        return a.sizes(0);
      });
  rules.add("native_batch_norm_backward cudnn_batch_norm_backward", [](ShapeArgs& a) {
    a.same(a.sizes(0), a.sizes(1));
    pin_channels(a, 2);
    return a.sizes(0);
  });
  rules.add("native_group_norm", [](ShapeArgs& a) {
    a.pin_tensors({1, 2});
    return Shapes{a.sizes(0), groups(a, 3), groups(a, 3)};
  });
  rules.add("native_group_norm_backward", [](ShapeArgs& a) {
    a.same(a.sizes(0), a.sizes(1));
    a.same(a.sizes(2), groups(a, 5));
    return a.sizes(1);
  });
  rules.add("nll_loss_forward nll_loss2d_forward", [](ShapeArgs& a) { return labels(a, 0); });
  rules.add("nll_loss_backward nll_loss2d_backward", [](ShapeArgs& a) {
    a.same(a.sizes(0), labels(a, 1));
    return a.sizes(1);
  });

  rules.add("_scaled_dot_product_flash_attention_for_cpu", attention(5));
  rules.add("_scaled_dot_product_flash_attention", attention({}));
  rules.add("_scaled_dot_product_cudnn_attention", attention(3));
  rules.add("_scaled_dot_product_efficient_attention", attention(3, 32));
  rules.add("_scaled_dot_product_flash_attention_for_cpu_backward", attention_backward(8));
  rules.add("_scaled_dot_product_flash_attention_backward", attention_backward({}));
  rules.add("_scaled_dot_product_cudnn_attention_backward", attention_backward(8));
  rules.add("_scaled_dot_product_efficient_attention_backward", attention_backward(4));
}

}  // namespace kiln::capture
