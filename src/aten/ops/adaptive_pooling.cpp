// Pooling to a given size. Of m elements over n, element i covers from floor(i n / m) up to
// ceil((i + 1) n / m). The relation is symmetric, so the same rule finds a gradient's windows.
#include "aten/compose.h"
#include "aten/taps.h"

namespace kiln::aten {
namespace {

struct Span {
  Span(Expr i, Expr m, Expr n) : begin(i * n / m), end(sym::ceil_div((i + 1) * n, m)) {}

  Expr begin;
  Expr end;
};

Expr longest_span(Expr m, Expr n) {
  if (const auto even = sym::exact_div(n, m)) return *even;
  return sym::exact_div(m, n) ? m.context().constant(1) : sym::min(sym::ceil_div(n, m) + 1, n);
}

Taps covering(const Args& a, const Shape& result, const Shape& source, int rank) {
  if (element_count(a.context(), result).is(0) || element_count(a.context(), source).is(0)) {
    throw Unsupported{"a tensor is empty"};
  }
  const size_t first = result.size() - rank;
  Shape window;
  for (size_t dim = first; dim < result.size(); ++dim)
    window.push_back(longest_span(result[dim], source[dim]));
  return {a, result, window, [&](const Exprs& index, const Exprs& position) {
            Reach reach{index};
            for (size_t dim = first; dim < result.size(); ++dim) {
              const Span span(index[dim], result[dim], source[dim]);
              reach.map[dim] = span.begin + position[dim - first];
              reach.conditions.push_back(span.end - 1 - reach.map[dim]);
            }
            return reach;
          }};
}

Term window_sizes(const Args& a, const Shape& output, const Shape& input, int rank) {
  const Exprs index = a.indices(output);
  Expr count = a.number(1);
  for (size_t dim = output.size() - rank; dim < output.size(); ++dim) {
    const Span span(index[dim], output[dim], input[dim]);
    count = count * (span.end - span.begin);
  }
  return a.index_value(math_type(a.dtype()), count, output);
}

}  // namespace

void add_adaptive_pooling(Registry& ops) {
  for (const int rank : {2, 3}) {
    ops.add(cat("_adaptive_avg_pool", rank, 'd'), [rank](const Args& a) {
      const Term x = a.operand(0);
      return covering(a, a.shape(), x->shape, rank).sum(x) /
             window_sizes(a, a.shape(), x->shape, rank);
    });
    ops.add(cat("_adaptive_avg_pool", rank, "d_backward"), [rank](const Args& a) {
      const Term gradient = a.operand(0);
      return covering(a, a.shape(), gradient->shape, rank)
          .sum(gradient / window_sizes(a, gradient->shape, a.shape(), rank));
    });
    ops.add(cat("adaptive_max_pool", rank, 'd'), [rank](const Args& a) {
      return covering(a, a.shape(), a.tensor(0)->shape, rank).pick_maximum(a.operand(0), rank);
    });
    ops.add(cat("adaptive_max_pool", rank, "d_backward"), [rank](const Args& a) {
      return covering(a, a.shape(), a.tensor(0)->shape, rank)
          .sum_where_picked(a.operand(0), a.tensor(2), rank);
    });
  }
}

}  // namespace kiln::aten
