#include "runtime/control_flow.h"

#include <algorithm>

#include "base/error.h"
#include "runtime/elements.h"
#include "runtime/executor.h"

namespace kiln {
namespace {

using Kind = Argument::Kind;
using Tensors = std::vector<HostValue>;

bool are_all(const std::vector<Argument>& arguments, Kind kind) {
  return std::ranges::count(arguments, kind, &Argument::kind) == std::ssize(arguments);
}

const std::vector<Argument>& results_of(const Program& program) {
  return std::get<Call>(program.steps.back().action).arguments;
}

bool fits(const Program& body, size_t numbers, size_t tensors) {
  const std::span ids(body.arguments);
  const auto is_number = [&](int id) { return static_cast<bool>(body.buffers[id].number); };
  return ids.size() == numbers + tensors && std::ranges::all_of(ids.first(numbers), is_number) &&
         std::ranges::none_of(ids.last(tensors), is_number) &&
         are_all(results_of(body), Kind::kTensor);
}

bool is_well_formed(const Program& program, const Call& call) {
  const std::vector<Argument>& given = call.arguments;
  if (given.size() != 4 || !given[0].expr || !are_all(given[1].items, Kind::kInt) ||
      !are_all(given[2].items, Kind::kTensor) || !are_all(given[3].items, Kind::kTensor) ||
      std::ranges::count(given, Kind::kList, &Argument::kind) != 3)
    return false;
  const int64_t first = given[0].expr.constant().value_or(-1);
  if (first < 0 || first >= std::ssize(program.bodies) - 1) return false;
  const bool is_loop = call.name == builtin::kWhile;
  const size_t own = given[2].items.size();
  const size_t tensors = (is_loop ? own : 0) + given[3].items.size();
  const Program& one = program.bodies[first];
  const Program& other = program.bodies[first + 1];
  return fits(one, given[1].items.size(), tensors) && fits(other, given[1].items.size(), tensors) &&
         (is_loop ? results_of(one).size() == 1 && results_of(other).size() == own : own == 1);
}

bool is_true(Host& host, const HostValue& condition) {
  const TensorInfo tensor = host.describe(condition.handle());
  if (tensor.dtype != DType::kBool || !tensor.sizes.empty())
    fail(Fault::kInput, "a condition is no single bool");
  return read_element(host, tensor) != 0;
}

}  // namespace

void check_bodies(const Program& program, const Call& call) {
  if (!is_well_formed(program, call)) fail(Fault::kInput, call.name, " does not fit its bodies");
}

std::optional<Tensors> run_control_flow(const LoadedProgram& loaded, const Call& call,
                                        Tensors tensors, Extents sizes) {
  Host& host = *loaded.host;
  std::vector<int64_t> numbers;
  numbers.reserve(call.arguments[1].items.size());
  for (const Argument& size : call.arguments[1].items)
    numbers.push_back(evaluate(size.expr, sizes));
  const auto run = [&](int which, std::span<const HostValue> given) {
    Tensors arguments;
    arguments.reserve(given.size());
    for (const HostValue& tensor : given) arguments.push_back(host.share(tensor.handle()));
    return loaded.bodies[call.arguments[0].expr->value + which]->run_as_body(numbers,
                                                                             std::move(arguments));
  };
  if (call.name == builtin::kIf)
    return run(is_true(host, tensors[0]) ? 0 : 1, std::span(tensors).subspan(1));
  while (true) {
    const std::optional<Tensors> condition = run(0, tensors);
    if (!condition) return {};
    if (!is_true(host, condition->front())) break;
    std::optional<Tensors> next = run(1, tensors);
    if (!next) return {};
    std::ranges::move(*next, tensors.begin());
  }
  tensors.resize(call.arguments[2].items.size());
  return tensors;
}

}  // namespace kiln
