#include "targets/cuda/attention/writer.h"

#include "targets/cuda/calls.h"

namespace kiln::cuda {

AttentionWriter::AttentionWriter(const ir::Node& call)
    : node_(call),
      call_(AttentionCall::from(call.call->arguments)),
      out_({.context = &context_of(&call)}) {}

const ir::Node* AttentionWriter::result(int number) const {
  const std::vector<const ir::Node*> all = results_of(node_);
  const auto found = std::ranges::find(all, number, &ir::Node::number);
  return found != all.end() ? *found : nullptr;
}

Expr AttentionWriter::group_of(Expr heads) const {
  return heads.is(1) ? call_.queries()[1] : call_.queries()[1] / heads;
}

std::string_view AttentionWriter::bias_type() const {
  return loop::memory_type(buffer(is_given(call_.bias) ? call_.bias : call_.query)->dtype);
}

void AttentionWriter::require_equal_lengths() {
  const Expr surplus = call_.value.layout.value().sizes[2] - call_.keys()[2];
  if (!surplus.is(0))
    require(out_, node_, out_.index(surplus) + " == 0", "the keys and the values differ in length");
}

std::string AttentionWriter::number(Expr e) { return cat("(i32)(", out_.index(e), ')'); }

std::string AttentionWriter::scale() const {
  return loop::literal(ir::Scalar::of_real(DType::kF32, call_.scale), DType::kF32);
}

std::string AttentionWriter::heads(const ir::Node* value, const Layout& layout,
                                   const std::string& type, bool is_written) {
  const std::string pointer = out_.add_pointer(value, is_written);
  return cat("Heads<", type, ">{(", type, "*)", pointer, " + (", out_.index(layout.offset), "), ",
             join(std::span(layout.strides).first(3), ", ", [&](Expr e) { return out_.index(e); }),
             ", ", number(group_of(layout.sizes[1])), '}');
}

std::string AttentionWriter::heads(const Argument& operand, std::string_view type) {
  if (!is_given(operand)) return cat("Heads<const ", type, ">{}");
  return heads(buffer(operand), operand.layout.value(), cat("const ", type), false);
}

std::string AttentionWriter::result_heads(int number, std::string_view type) {
  const ir::Node* own = result(number);
  if (own == nullptr) return cat("Heads<", type, ">{}");
  return heads(own, {own->shape, own->strides.value(), own->shape[0] * 0}, std::string(type), true);
}

std::string AttentionWriter::sight() {
  std::string text = cat('{', heads(call_.bits, "u32"));
  text += cat(", ", heads(call_.cells, "u8"), ", ");
  if (is_given(call_.may_skip)) text += out_.add_pointer(buffer(call_.may_skip), false);
  return text + '}';
}

std::string AttentionWriter::saved_numbers() {
  return cat('{',
             join(std::array{call_.log_sum, call_.log_rest, call_.overlap}, ", ",
                  [&](const Argument& own) { return heads(own, "f32"); }),
             '}');
}

// The text's own names hide the kernel's, so their values pass through others.
void AttentionWriter::write_function(std::string_view name, const Argument& function) {
  const std::vector<Argument>& tensors = function.items.at(1).items;
  const std::vector<Argument>& sizes = function.items.at(2).items;
  out_.block(
      cat("const auto ", name,
          " = [&](f32& result, i32 head, i32 query, i32 key, f32 score, f32 slope, i32 is_seen)"),
      [&] {
        for (size_t k = 0; k < tensors.size(); ++k) {
          out_.line("const auto* const tensor", k, " = ",
                    out_.add_pointer(buffer(tensors[k]), false), " + (",
                    out_.index(tensors[k].layout.value().offset), ");");
        }
        for (size_t k = 0; k < sizes.size(); ++k)
          out_.line("const i64 size", k, " = ", out_.index(sizes[k].expr), ';');
        out_.block("", [&] {
          for (size_t k = 0; k < tensors.size(); ++k)
            out_.line("const auto* const p", k, " = tensor", k, ';');
          for (size_t k = 0; k < sizes.size(); ++k) out_.line("const i64 s", k, " = size", k, ';');
          out_.lines(function.items[0].text);
        });
      });
  out_.line(';');
}

void AttentionWriter::write_modifier() {
  if (!is_given(call_.function)) return out_.line("const Unmodified modifier{};");
  write_function("function", call_.function);
  if (is_given(call_.derivative)) write_function("derivative", call_.derivative);
  out_.line("const auto modifier = modified_by(function, ",
            is_given(call_.derivative) ? "derivative" : "function", ");");
}

}  // namespace kiln::cuda
