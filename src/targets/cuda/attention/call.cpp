#include "targets/cuda/attention/call.h"

namespace kiln::cuda {
namespace {

using Own = AttentionCall;

constexpr std::array kOperands{&Own::query,       &Own::key,        &Own::value,   &Own::bias,
                               &Own::turned_bias, &Own::bits,       &Own::cells,   &Own::may_skip,
                               &Own::function,    &Own::derivative, &Own::log_sum, &Own::log_rest,
                               &Own::overlap,     &Own::gradient};
constexpr std::array kFlags{&Own::is_causal,  &Own::is_pipelined,  &Own::is_precise,
                            &Own::keeps_rest, &Own::rounds_biased, &Own::is_unsafe};

}  // namespace

AttentionCall AttentionCall::from(const std::vector<Argument>& arguments) {
  AttentionCall call;
  size_t next = 0;
  for (const auto operand : kOperands) call.*operand = arguments.at(next++);
  const auto number = [&] { return arguments.at(next++).expr->value; };
  call.scale = std::bit_cast<double>(number());
  call.work = static_cast<Work>(number());
  for (const auto flag : kFlags) call.*flag = number() != 0;
  return call;
}

std::vector<Argument> AttentionCall::to_arguments(sym::Context& context) const {
  std::vector<Argument> arguments;
  const auto add = [&](Argument::Kind kind, int64_t number) {
    arguments.push_back({.kind = kind, .expr = context.constant(number)});
  };
  arguments.reserve(kOperands.size() + kFlags.size() + 2);
  for (const auto operand : kOperands) arguments.push_back(this->*operand);
  add(Argument::Kind::kFloat, std::bit_cast<int64_t>(scale));
  add(Argument::Kind::kInt, static_cast<int64_t>(work));
  for (const auto flag : kFlags) add(Argument::Kind::kBool, this->*flag ? 1 : 0);
  return arguments;
}

}  // namespace kiln::cuda
