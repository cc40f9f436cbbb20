// Checks what the generators take for granted, in one pass over the instructions.
#include <algorithm>

#include "base/error.h"
#include "loop/schedule.h"

namespace kiln::loop {
namespace {

using ir::Node;

// Tracks which buffers have their content.
class Memory {
 public:
  Memory(const Schedule& schedule, const ir::Graph& graph)
      : graph_(graph), made_by_(graph.size() + schedule.partial_results.size(), kNever) {}

  void note_made(const Node& value, size_t step) {
    made_by_[value.id] = std::min(made_by_[value.id], step);
  }

  bool is_ready(const Node& value, size_t step) const {
    if (value.prim == ir::Prim::kResult) return made_by_[value.operands[0]->id] < step;
    const bool needs_no_content = value.prim == ir::Prim::kEmpty && value.id < std::ssize(graph_);
    return made_by_[value.id] < step || value.prim == ir::Prim::kInput || needs_no_content ||
           element_count(&value).is(0);
  }

 private:
  static constexpr size_t kNever = SIZE_MAX;

  const ir::Graph& graph_;
  std::vector<size_t> made_by_;  // the step, by id
};

class KernelVerifier {
 public:
  KernelVerifier(const Kernel& kernel, size_t step, Memory& memory)
      : kernel_(kernel), step_(step), memory_(memory) {}

  void run() {
    const int parallel = kernel_.parallel_count();
    for (int k = 0; k < std::ssize(kernel_.axes); ++k) {
      const auto& [variable, extent, reduced] = kernel_.axes[k];
      require(variable.uses(sym::Role::kAxis) && variable->value == k && variable->extent == extent,
              "an axis has another's variable, or only one position");
      require(reduced == (k >= parallel), "a reduced axis comes before a parallel one");
      variables(extent, reduced ? parallel : 0);
    }
    require(!kernel_.is_product() ||
                std::ranges::count(kernel_.body, Code::kReduce, &Instruction::code) == 1,
            "a product shares its kernel with another reduction");
    for (id_ = 0; id_ < std::ssize(kernel_.body); ++id_) {
      form(kernel_.body[id_]);
      types(kernel_.body[id_]);
    }
  }

 private:
  void require(bool condition, std::string_view what) const {
    KILN_CHECK(condition, "after fuse, step ", step_, id_ == kNone ? "" : cat(", t", id_), ": ",
               what);
  }

  // `e` may use sizes, the first `axis_count` axes, and the indices that are bound so far.
  void variables(Expr e, int64_t axis_count) const {
    if (!e.uses_indices()) return;
    for (const sym::ScaledExpr& term : e->terms) variables(term.expr, axis_count);
    if (e->kind != sym::Kind::kVar) return;
    const int64_t number = e->value;
    const bool is_defined = e->role == sym::Role::kAxis
                                ? number < axis_count && kernel_.axes[number].variable == e
                                : e->role == sym::Role::kIndirect && number < id_ &&
                                      kernel_.body[number].code == Code::kBind;
    require(is_defined, "an expression has a variable that is not defined there");
  }

  DType type_of(int earlier) const {
    require(earlier >= 0 && earlier < id_, "an argument is not defined before it");
    const Instruction& argument = kernel_.body[earlier];
    require(argument.code != Code::kStore && !argument.is_check(), "an argument has no value");
    return argument.dtype;
  }

  void form(const Instruction& own) const {
    const CodeTraits& code = traits(own.code);
    const int count = own.argument_count();
    const bool is_product =
        own.code == Code::kReduce && own.reducer == ir::Reducer::kSum && count == 2;
    require(is_product || count == (own.code == Code::kApply ? traits(own.op).arity : code.arity),
            "wrong argument count");
    require(static_cast<bool>(own.expr) == code.has_expr, "a missing or needless expression");
    if (own.expr) variables(own.expr, std::ssize(kernel_.axes));
    require(own.mask == kNone || (code.takes_mask && type_of(own.mask) == DType::kBool),
            "bad mask");
    require((own.buffer != nullptr) == own.is_access(), "only loads and stores have buffers");
    require(own.code == Code::kStore || !(own.per_row || own.accumulates || own.is_carried),
            "it has a flag that only a store can");
    require(!own.is_carried || kernel_.parts > 0, "a carried sum needs a kernel with parts");
    require(own.dtype != DType::kOpaque, "only the host can make an opaque value");
  }

  void types(const Instruction& own) {
    switch (own.code) {
      case Code::kConstant:
        return;
      case Code::kIndex:
        return require(is_integer(own.dtype), "an index is not an integer");
      case Code::kCondition:
        return require(own.dtype == DType::kBool, "a condition is not a bool");
      case Code::kApply:
        return application(own);
      case Code::kReduce:
      case Code::kScan:
        for (const int argument : std::span(own.arguments).first(own.argument_count()))
          require(type_of(argument) == own.dtype, "its argument has another type");
        return require(accepts(traits(traits(own.reducer).combine).domain, own.dtype),
                       "cannot reduce this type");
      case Code::kBind:
        return require(type_of(own.arguments[0]) == DType::kI64, "an index is not int64");
      case Code::kNonzero:
        return require(!is_float(type_of(own.arguments[0])), "a float is checked for zero");
      case Code::kLoad:
        access(own);
        return require(memory_.is_ready(*own.buffer, step_), "no earlier step makes its buffer");
      case Code::kStore:
        access(own);
        require(type_of(own.arguments[0]) == own.dtype, "its argument has another type");
        return memory_.note_made(*own.buffer, step_);
    }
  }

  void application(const Instruction& own) const {
    std::array<DType, 3> taken{};
    const int count = own.argument_count();
    for (int k = 0; k < count; ++k) taken[k] = type_of(own.arguments[k]);
    require(ir::is_well_typed(own.op, std::span(taken).first(count), own.dtype),
            "the types do not suit the op");
  }

  void access(const Instruction& own) const {
    require(own.buffer->strides.has_value(), "its buffer is not in memory");
    require(own.buffer->dtype == own.dtype && own.buffer->device == kernel_.device,
            "its buffer has another type or device");
  }

  const Kernel& kernel_;
  size_t step_;
  Memory& memory_;
  int id_ = kNone;  // the instruction being checked
};

}  // namespace

void verify(const Schedule& schedule, const ir::Graph& graph) {
  Memory memory(schedule, graph);
  for (size_t step = 0; step < schedule.steps.size(); ++step) {
    if (const auto* kernel = std::get_if<Kernel>(&schedule.steps[step])) {
      KernelVerifier(*kernel, step, memory).run();
      continue;
    }
    const Node& call = *std::get<const Node*>(schedule.steps[step]);
    KILN_CHECK(call.prim == ir::Prim::kCall, "after fuse, step ", step, ": it is not a call");
    for (const Node* operand : call.operands)
      KILN_CHECK(memory.is_ready(*operand, step), "after fuse, step ", step,
                 ": no earlier step makes %", operand->id);
    memory.note_made(call, step);
  }
}

}  // namespace kiln::loop
