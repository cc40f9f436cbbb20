// Recurrent layers: the single steps that eager fuses on a GPU, and the loop over time that
// python/kiln/_symbolic/recurrence.py makes an op of.
#include "aten/compose.h"

namespace kiln::aten {
namespace {

// The gates lie side by side, each as wide as the state.
Term gate(Term gates, int number, Expr width) { return slice(gates, 1, width * number, width); }

Term plus(const Args& a, Term x, size_t bias) { return a.has(bias) ? x + a.operand(bias) : x; }

// Eager adds up the gradients that it has rounded.
Term bias_gradient(const Args& a, Term gates) { return sum(widen(cast(gates, a.dtype())), {0}); }

Term slope_of_sigmoid(Term y) { return (1 - y) * y; }
Term slope_of_tanh(Term y) { return 1 - y * y; }

// The last result of each cell is for its backward op, and is laid out as eager's.
Results lstm_cell(const Args& a) {
  const Expr width = a.shape()[1];
  const Term gates = plus(a, plus(a, a.operand(0) + a.operand(1), 3), 4);
  const Term admit = sigmoid(gate(gates, 0, width));
  const Term keep = sigmoid(gate(gates, 1, width));
  const Term news = tanh(gate(gates, 2, width));
  const Term show = sigmoid(gate(gates, 3, width));
  const Term cell = keep * a.operand(2) + admit * news;
  return {show * tanh(cell), cell, ir::concat({admit, keep, news, show}, 1)};
}

Results lstm_cell_backward(const Args& a) {
  const Term old_cell = a.operand(2);
  const auto saved = [&](int number) { return gate(a.operand(4), number, old_cell->shape[1]); };
  const auto given = [&](size_t i) {
    return a.has(i) ? a.operand(i) : a.constant(old_cell->dtype, 0, old_cell->shape);
  };
  const auto [admit, keep, news, show] = std::array{saved(0), saved(1), saved(2), saved(3)};
  const Term shown = tanh(a.operand(3));
  const Term of_cell = given(0) * show * slope_of_tanh(shown) + given(1);
  const Term gates = ir::concat(
      {of_cell * news * slope_of_sigmoid(admit), of_cell * old_cell * slope_of_sigmoid(keep),
       of_cell * admit * slope_of_tanh(news), given(0) * shown * slope_of_sigmoid(show)},
      1);
  return {gates, of_cell * keep, bias_gradient(a, gates)};
}

Results gru_cell(const Args& a) {
  const Term hidden = a.operand(2);
  const Expr width = hidden->shape[1];
  const Term inward = plus(a, a.operand(0), 3);
  const Term around = plus(a, a.operand(1), 4);
  const Term reset = sigmoid(gate(inward, 0, width) + gate(around, 0, width));
  const Term keep = sigmoid(gate(inward, 1, width) + gate(around, 1, width));
  const Term fed_back = gate(around, 2, width);
  const Term news = tanh(gate(inward, 2, width) + reset * fed_back);
  return {news + keep * (hidden - news), ir::concat({reset, keep, news, hidden, fed_back}, 1)};
}

Results gru_cell_backward(const Args& a) {
  const Term gradient = a.operand(0);
  const auto saved = [&](int number) { return gate(a.operand(1), number, gradient->shape[1]); };
  const auto [reset, keep, news, hidden, fed_back] =
      std::array{saved(0), saved(1), saved(2), saved(3), saved(4)};
  const Term of_news = gradient * (1 - keep) * slope_of_tanh(news);
  const Term of_reset = of_news * fed_back * slope_of_sigmoid(reset);
  const Term of_keep = gradient * (hidden - news) * slope_of_sigmoid(keep);
  const Term inward = ir::concat({of_reset, of_keep, of_news}, 1);
  const Term around = ir::concat({of_reset, of_keep, of_news * reset}, 1);
  return {inward, around, gradient * keep, bias_gradient(a, inward), bias_gradient(a, around)};
}

}  // namespace

void add_recurrence(Registry& ops) {
  ops.add("_thnn_fused_lstm_cell", lstm_cell);
  ops.add("_thnn_fused_lstm_cell_backward_impl", lstm_cell_backward);
  ops.add("_thnn_fused_gru_cell", gru_cell);
  ops.add("_thnn_fused_gru_cell_backward", gru_cell_backward);
  ops.add_heavy("kiln.recur.default", [](const Args& a) {
    return a.heavy(Heavy::kRecurrence,
                   {{Role::kInput, 0},
                    {Role::kWeight, 1},
                    {Role::kBias, 2},
                    {Role::kHidden, 3},
                    {Role::kCell, 4}},
                   {a.size(5), a.size(6)});
  });
}

}  // namespace kiln::aten
