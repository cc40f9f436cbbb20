// The printed form of loop IR, and its parser:
//
//   kernel on cpu over (a0 < s0, reduced a1 < 32) computes (%4)
//     t0 = load f32 () %0 expr 32*a0 + a1
//     t1 = reduce.max f32 (t0)
//     t2 = store f32 (t1) %4 expr a0 per_row
//   call %5
#include "loop/schedule.h"

namespace kiln::loop {
namespace {

using ir::Node;

constexpr std::array<Flag<Instruction>, 5> kFlags{{{"per_row", &Instruction::per_row},
                                                   {"carried", &Instruction::is_carried},
                                                   {"aside", &Instruction::is_set_aside},
                                                   {"tf32", &Instruction::allows_tf32},
                                                   {"accumulates", &Instruction::accumulates}}};

bool has_op(Code code) { return code == Code::kApply || code == Code::kNonzero; }
bool has_reducer(Code code) { return code == Code::kReduce || code == Code::kScan; }

std::string print(const Instruction& instruction) {
  std::string text(traits(instruction.code).name);
  if (has_op(instruction.code)) text += cat('.', traits(instruction.op).name);
  if (has_reducer(instruction.code)) text += cat('.', traits(instruction.reducer).name);
  const auto arguments = std::span(instruction.arguments).first(instruction.argument_count());
  text += cat(' ', instruction.dtype, " (",
              join(arguments, ", ", [](int id) { return cat('t', id); }), ')');
  if (instruction.code == Code::kConstant)
    text += cat(' ', scalar_text(instruction.scalar, instruction.dtype));
  if (instruction.is_access()) text += cat(" %", instruction.buffer->id);
  if (instruction.expr) text += cat(" expr ", instruction.expr);
  if (instruction.mask != kNone) text += cat(" if t", instruction.mask);
  text += print_flags(instruction, kFlags);
  if (instruction.accumulates) text += cat(' ', traits(instruction.reducer).name);
  if (!instruction.origin.empty()) text += cat(" from ", quoted(instruction.origin));
  return text;
}

std::string print(const Kernel& kernel, const std::vector<const Node*>& values) {
  const auto axis_text = [](const Axis& axis) {
    return cat(axis.reduced ? "reduced " : "", axis.variable, " < ", axis.extent);
  };
  std::string text = cat(
      "kernel on ", kernel.device, " over (", join(kernel.axes, ", ", axis_text), ") computes (",
      join(values, ", ", [](const Node* value) { return cat('%', value->id); }), ')');
  if (kernel.parts != 0) text += cat(" parts ", kernel.parts);
  for (size_t id = 0; id < kernel.body.size(); ++id)
    text += cat("\n  t", id, " = ", print(kernel.body[id]));
  return text + '\n';
}

class Parser {
 public:
  Parser(std::string_view text, ir::Graph& graph) : in_(text), graph_(graph) {}

  Schedule run() {
    while (in_.accept("partial")) partial_result();
    while (in_.peek() != '\0') {
      if (in_.accept("call")) {
        const Node* call = value();
        schedule_.steps.emplace_back(call);
        schedule_.values.push_back({call});
      } else {
        schedule_.steps.emplace_back(kernel());
      }
    }
    return std::move(schedule_);
  }

 private:
  const Node* value() {
    const int64_t id = in_.integer_after("%");
    const int64_t in_graph = std::ssize(graph_);
    if (id < 0 || id >= in_graph + std::ssize(schedule_.partial_results))
      in_.reject("there is no such value");
    return id < in_graph ? graph_.nodes()[id].get() : &schedule_.partial_results[id - in_graph];
  }

  // It may use the axes and the indices that the kernel has defined so far.
  Expr expr(const Kernel& kernel) {
    return sym::parse(in_, graph_.context(), [&](sym::Role role, int64_t number) -> Expr {
      if (role == sym::Role::kAxis && number < std::ssize(kernel.axes))
        return kernel.axes[number].variable;
      const bool is_bound = role == sym::Role::kIndirect && number < std::ssize(kernel.body) &&
                            kernel.body[number].code == Code::kBind && kernel.body[number].expr;
      return is_bound ? graph_.context().index(role, number, kernel.body[number].expr) : Expr();
    });
  }

  int earlier_instruction(const Kernel& kernel) {
    const std::string_view name = in_.word();
    const char* end = name.data() + name.size();
    int id = kNone;
    if (name[0] != 't' || std::from_chars(name.data() + 1, end, id).ptr != end || id < 0 ||
        id >= std::ssize(kernel.body))
      in_.reject(cat(name, " is not defined yet"));
    return id;
  }

  void partial_result() {
    in_.expect(cat('%', graph_.size() + schedule_.partial_results.size()));
    const auto dtype = in_.named<DType>(kDTypes);
    in_.expect("[");
    const Expr elements = expr({});
    in_.expect("]");
    schedule_.add_partial_result(graph_, dtype, parse_device(in_), elements);
  }

  Kernel kernel() {
    in_.expect("kernel on");
    Kernel kernel{.context = &graph_.context(), .device = parse_device(in_)};
    in_.list("over (", ")", [&] {
      const bool reduced = in_.accept("reduced");
      const int64_t number = std::ssize(kernel.axes);
      in_.expect(cat('a', number, " <"));
      const Expr extent = expr(kernel);
      kernel.axes.push_back(
          {kernel.context->index(sym::Role::kAxis, number, extent), extent, reduced});
    });
    std::vector<const Node*>& values = schedule_.values.emplace_back();
    in_.list("computes (", ")", [&] { values.push_back(value()); });
    if (in_.accept("parts")) kernel.parts = in_.integer();
    while (in_.accept(cat('t', kernel.body.size(), " =")))
      kernel.body.push_back(instruction(kernel));
    return kernel;
  }

  Instruction instruction(const Kernel& kernel) {
    Instruction own{.code = in_.named<Code>(kCodes)};
    if (has_op(own.code) || has_reducer(own.code)) in_.expect(".");
    if (has_op(own.code)) own.op = in_.named<ir::Op>(ir::kOps);
    if (has_reducer(own.code)) own.reducer = in_.named<ir::Reducer>(ir::kReducers);
    own.dtype = in_.named<DType>(kDTypes);
    in_.list("(", ")", [&] {
      const size_t position = own.argument_count();
      if (position == own.arguments.size()) in_.reject("too many arguments");
      own.arguments[position] = earlier_instruction(kernel);
    });
    if (own.code == Code::kConstant) own.scalar = ir::parse_scalar(in_, own.dtype);
    if (own.is_access()) own.buffer = value();
    if (in_.accept("expr")) own.expr = expr(kernel);
    if (in_.accept("if")) own.mask = earlier_instruction(kernel);
    in_.flags(own, kFlags);
    if (own.accumulates) own.reducer = in_.named<ir::Reducer>(ir::kReducers);
    if (in_.accept("from")) own.origin = graph_.intern_op_name(in_.string_literal());
    return own;
  }

  Scanner in_;
  ir::Graph& graph_;
  Schedule schedule_;
};

}  // namespace

std::string print(const Schedule& schedule) {
  std::string text;
  for (const Node& buffer : schedule.partial_results)
    text += cat("partial %", buffer.id, ' ', buffer.dtype, '[', buffer.shape[0], "] ",
                buffer.device, '\n');
  for (size_t step = 0; step < schedule.steps.size(); ++step) {
    const auto* call = std::get_if<const Node*>(&schedule.steps[step]);
    text += call != nullptr ? cat("call %", (*call)->id, '\n')
                            : print(std::get<Kernel>(schedule.steps[step]), schedule.values[step]);
  }
  return text;
}

Schedule parse(std::string_view text, ir::Graph& graph) { return Parser(text, graph).run(); }

}  // namespace kiln::loop
