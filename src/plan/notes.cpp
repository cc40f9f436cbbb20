#include "plan/notes.h"

#include <algorithm>
#include <cctype>

#include "loop/sweeps.h"

namespace kiln::plan {
namespace {

using ir::Node;
using loop::Code;

constexpr size_t kOpsInName = 3;
constexpr size_t kLongestOpInName = 32;

// In floating point, since a product of hints may pass 64 bits.
double elements(const Shape& shape) {
  double count = 1;
  for (const Expr size : shape) count *= static_cast<double>(size->hint);
  return count;
}

double bytes_in(const Node& value) { return elements(value.shape) * bytes_of(value.dtype); }

int64_t whole(double amount) { return static_cast<int64_t>(std::clamp(amount, 0.0, 1e18)); }

StepNote measure(const loop::Kernel& kernel) {
  const double iterations = elements({kernel.row_count(), kernel.row_length()});
  const loop::Sweeps sweeps(kernel);
  const auto times = [&](int id) {
    double count = 1;
    for (int axis = 0; axis < std::ssize(kernel.axes); ++axis) {
      if (sweeps.depends_on(id, axis)) count *= static_cast<double>(kernel.axes[axis].extent->hint);
    }
    return count;
  };
  std::map<std::pair<const Node*, Code>, double> touched;
  double operations = 0;
  for (int id = 0; id < std::ssize(kernel.body); ++id) {
    const loop::Instruction& instruction = kernel.body[id];
    const Code code = instruction.code;
    if (code == Code::kApply || code == Code::kScan) operations += times(id);
    if (code == Code::kReduce)
      operations += iterations * (instruction.arguments[1] != loop::kNone ? 2 : 1);
    if (instruction.is_access())
      touched[{instruction.buffer, code}] += times(id) * bytes_of(instruction.dtype);
  }
  double bytes = 0;
  for (const auto& [access, amount] : touched) bytes += std::min(amount, bytes_in(*access.first));
  return {.bytes = whole(bytes), .operations = whole(operations)};
}

// Of the products inside a library's op, and none for other ops.
double multiply_adds(const Node& node, const Shape& result) {
  std::vector<Shape> shapes;
  for_each_leaf(node.call->arguments, [&](const Argument& argument) {
    if (argument.kind != Argument::Kind::kTensor) return;
    shapes.push_back(argument.layout ? argument.layout->sizes
                                     : node.operands[argument.number]->shape);
  });
  const std::string& name = node.call->name;
  const auto says = [&](std::string_view word) { return name.find(word) != std::string::npos; };
  const auto size = [&](size_t operand, int dim) {
    if (operand >= shapes.size() || std::ssize(shapes[operand]) < std::max(-dim, dim + 1))
      return 0.0;
    const Shape& shape = shapes[operand];
    return static_cast<double>(shape[dim < 0 ? std::ssize(shape) + dim : dim]->hint);
  };
  const bool is_backward = says("backward");
  if (shapes.size() < 2) return 0;
  if (name == builtin::kProduct) return elements(result) * size(0, -1);
  if (says("mm.")) return elements(result) * size(shapes.size() - 2, -1);
  if (says("attention")) {
    const size_t keys = is_backward && !node.is_kernel_call() ? 2 : 1;
    return elements(shapes[0]) * size(keys, -2) * (is_backward ? 5 : 2);
  }
  const size_t weight = is_backward ? 2 : 1;
  if (!says("convolution") || size(weight, 0) == 0) return 0;
  return (is_backward ? 2 * elements(shapes[0]) : elements(result)) * elements(shapes[weight]) /
         size(weight, 0);
}

StepNote measure(const Node& call) {
  double bytes = 0;
  for (const Node* operand : call.operands) bytes += bytes_in(*operand);
  Shape first;
  for (const Node* node : results_of(call)) {
    if (node->number == 0) first = node->shape;
    bytes += bytes_in(*node);
  }
  return {.bytes = whole(bytes), .operations = whole(2 * multiply_adds(call, first))};
}

// aten._log_softmax.default gives log_softmax.
std::string short_name(std::string_view op) {
  op.remove_prefix(op.find('.') + 1);
  op = op.substr(0, op.find('.'));
  op.remove_prefix(std::min(op.find_first_not_of('_'), op.size()));
  if (op.starts_with("native_")) op.remove_prefix(op.find('_') + 1);
  std::string name(op.substr(0, kLongestOpInName));
  std::erase_if(name,
                [](unsigned char c) { return c > 127 || (std::isalnum(c) == 0 && c != '_'); });
  while (name.ends_with('_')) name.pop_back();
  return name;
}

}  // namespace

std::vector<ir::Origin> origins_of(const loop::Schedule& schedule, size_t first, size_t count) {
  std::vector<const Node*> pending;
  for (const auto& values : std::span(schedule.values).subspan(first, count))
    pending.insert(pending.end(), values.begin(), values.end());
  std::unordered_set<const Node*> seen(pending.begin(), pending.end());
  std::map<int, ir::Origin> working;
  std::map<int, ir::Origin> idle;
  while (!pending.empty()) {
    const Node* node = pending.back();
    pending.pop_back();
    // Equal constants are one node, whose origin is only the first of its users.
    const bool works = !node->is_plain_view() && node->prim != ir::Prim::kConstant;
    if (node->origin.site != ir::kNoSite)
      (works ? working : idle)[node->origin.site] = node->origin;
    for (const Node* operand : node->operands) {
      if (!operand->strides && !node->call && seen.insert(operand).second)
        pending.push_back(operand);
    }
  }
  std::vector<ir::Origin> origins;
  for (const auto& [site, origin] : working.empty() ? idle : working) origins.push_back(origin);
  return origins;
}

std::string name_after(const std::vector<ir::Origin>& origins) {
  std::vector<std::string> names;
  for (const ir::Origin& origin : origins) {
    std::string name = cat('_', short_name(origin.op));
    if (names.size() < kOpsInName && std::ranges::count(names, name) == 0)
      names.push_back(std::move(name));
  }
  return join(names, "");
}

StepNote take_note(const loop::Schedule& schedule, size_t first, size_t count,
                   const std::vector<ir::Origin>& origins) {
  StepNote note;
  for (size_t step = first; step < first + count; ++step) {
    const auto* kernel = std::get_if<loop::Kernel>(&schedule.steps[step]);
    const StepNote own = kernel != nullptr ? measure(*kernel) : measure(*schedule.values[step][0]);
    note.bytes += own.bytes;
    note.operations += own.operations;
  }
  for (const ir::Origin& origin : origins) note.sites.push_back(origin.site);
  return note;
}

std::vector<int64_t> live_bytes(const Program& program) {
  const auto total = [&](const std::vector<int>& ids) {
    double bytes = 0;
    for (const int id : ids) {
      if (id == kNoBuffer || program.buffers[id].storage == Buffer::Storage::kArgument) continue;
      bytes += elements(program.buffers[id].sizes) * bytes_of(program.buffers[id].dtype);
    }
    return bytes;
  };
  std::vector<int64_t> by_step;
  by_step.reserve(program.steps.size());
  double alive = 0;
  for (const Step& step : program.steps) {
    const auto* call = std::get_if<Call>(&step.action);
    alive += total(step.creates) + (call != nullptr && !call->writes_out ? total(step.results) : 0);
    by_step.push_back(whole(alive));
    alive -= total(step.releases);
  }
  return by_step;
}

std::string print(const Notes& notes) {
  std::string text;
  for (const auto& [sites, bytes, operations] : notes.steps)
    text += cat("sites [", join(sites), "] bytes ", bytes, " operations ", operations, '\n');
  for (const auto& [name, source] : notes.sources)
    text += cat("kernel ", quoted(name), ' ', quoted(source), '\n');
  return text;
}

Notes parse_notes(std::string_view text) {
  Scanner in(text);
  Notes notes;
  while (in.accept("sites")) {
    StepNote& note = notes.steps.emplace_back();
    in.list("[", "]", [&] { note.sites.push_back(static_cast<int>(in.integer())); });
    note.bytes = in.integer_after("bytes");
    note.operations = in.integer_after("operations");
  }
  while (in.accept("kernel")) {
    std::string& source = notes.sources[in.string_literal()];
    source = in.string_literal();
  }
  return notes;
}

}  // namespace kiln::plan
