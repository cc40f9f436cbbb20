#include "loop/source.h"

#include <algorithm>

namespace kiln::loop {

std::string_view complaint(const Instruction& check) {
  if (check.code == Code::kBind) return "index out of range";
  return check.op == ir::Op::kRequire ? "an element is outside the range that the op accepts"
                                      : "ZeroDivisionError";
}

std::string Source::pointer_type(size_t parameter) const {
  return cat(written[parameter] ? "" : "const ", memory_type(buffers[parameter]->dtype), '*');
}

SourceWriter::SourceWriter(const Kernel& kernel) {
  int64_t cost = 0;
  for (const Instruction& instruction : kernel.body) {
    cost += instruction.code == Code::kApply ? traits(instruction.op).cost : 1;
    if (!instruction.is_access()) continue;
    cost += bytes_of(instruction.dtype);
    add_pointer(instruction.buffer, instruction.code == Code::kStore);
  }
  source_.cost = kernel.context->constant(cost);
  for (const Axis& axis : kernel.axes) {
    // A chunk's extent depends on which chunk it is; the first is as long as any.
    source_.cost = source_.cost * substitute(axis.extent, [](Expr variable) {
                     return variable.uses_indices() ? variable * 0 : Expr();
                   });
  }
  source_.kind = kernel.has(Code::kReduce) ? "reduce" : "map";
  if (kernel.has(Code::kScan)) source_.kind = "scan";
}

std::string SourceWriter::pointer(const ir::Node* value) const {
  return cat('p', std::ranges::find(source_.buffers, storage_of(value)) - source_.buffers.begin());
}

std::string SourceWriter::add_pointer(const ir::Node* value, bool is_written) {
  const ir::Node* storage = storage_of(value);
  const size_t position = std::ranges::find(source_.buffers, storage) - source_.buffers.begin();
  if (position == source_.buffers.size()) {
    source_.buffers.push_back(storage);
    source_.written.push_back(false);
  }
  if (is_written) source_.written[position] = true;
  return cat('p', position);
}

void SourceWriter::lines(std::string_view text) {
  for (size_t end = 0; (end = text.find('\n')) != std::string_view::npos;
       text.remove_prefix(end + 1))
    line(text.substr(2, end - 2));
}

Source SourceWriter::take_body() {
  source_.definition = std::move(body_);
  return std::move(source_);
}

std::string SourceWriter::index(Expr e, const Variables& variables, bool narrow) {
  const auto operand = [&](Expr whole, int which) {
    return index(whole->operand(which), variables, narrow);
  };
  const auto call = [&](std::string_view name, Expr whole) {
    const std::string first = operand(whole, 0);
    return cat(name, '(', first, ", ", operand(whole, 1), ')');
  };
  return sym::print(e, [&](Expr part) -> std::string {
    switch (part->kind) {
      case sym::Kind::kVar: {
        if (part->role != sym::Role::kSize) return variables ? variables(part) : "";
        Exprs& sizes = source_.sizes;
        const size_t position = std::ranges::find(sizes, part) - sizes.begin();
        if (position == sizes.size()) sizes.push_back(part);
        return cat(narrow ? "(i32)s" : "s", position);
      }
      case sym::Kind::kFloorDiv:
      case sym::Kind::kMod: {
        const bool divides = part->kind == sym::Kind::kFloorDiv;
        if (part->operand(1)->lo < 1 || !sym::is_nonnegative(part->operand(0))) {
          return call(divides ? "floor_div" : "floor_mod", part);
        }
        const std::string dividend = operand(part, 0);
        return cat(narrow ? "(i32)((u32)(" : "(i64)((u64)(", dividend, divides ? ") / (" : ") % (",
                   operand(part, 1), "))");
      }
      case sym::Kind::kMin:
        return call("KILN_MIN", part);
      case sym::Kind::kMax:
        return call("KILN_MAX", part);
      default:
        return "";
    }
  });
}

}  // namespace kiln::loop
