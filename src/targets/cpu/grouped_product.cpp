// The loops of an ordinary product, with one symbolic size, run for each group in turn. An item is
// one thread's part of a group, so threads stay equally busy however uneven the groups are.
#include "targets/cpu/grouped_product.h"

#include "targets/cpu/generate.h"
#include "targets/cpu/product.h"

namespace kiln::cpu {
namespace {

using loop::Code;
using loop::kNone;

// These number the axes of one group's product.
enum Dimension : uint8_t { kRows, kColumns, kDepth };

// An operand or the result.
struct Matrices {
  const ir::Node* node;
  Layout layout;
  std::array<Dimension, 2> dimensions;  // of its last two

  bool is_stack() const { return layout.sizes.size() == 3; }
  Expr size(int k) const { return layout.sizes.end()[k - 2]; }
  Expr stride(int k) const { return layout.strides.end()[k - 2]; }
};

class GroupedProduct {
 public:
  GroupedProduct(const ir::Node& call, const TargetTraits& target)
      : call_(call),
        target_(target),
        result_(*ir::results_of(call).at(0)),
        all_{{operand(0, {kRows, kDepth}),
              operand(1, {kDepth, kColumns}),
              {&result_,
               {result_.shape, result_.strides.value(), context_of(&call).constant(0)},
               {kRows, kColumns}}}},
        extents_{all_[0].size(0), all_[1].size(1), all_[0].size(1)},
        cut_(all_[0].is_stack() ? kColumns : (all_[1].is_stack() ? kRows : kDepth)),
        offsets_(call.call->arguments[2].layout.value()),
        groups_(offsets_.sizes[0]) {}

  loop::Source run() {
    loop::Source& source = out_.source();
    const ir::Node* offsets = call_.operands[2];
    for (const ir::Node* node : {all_[0].node, all_[1].node, offsets, &result_}) {
      source.buffers.push_back(loop::storage_of(node));
      source.written.push_back(node == &result_);
    }
    source.checks = {{cat(call_.origin.op, ": the offsets must not decrease")}};
    const std::string total = out_.index(extents_[cut_]);
    out_.line("const i32* const offsets = p2 + (", out_.index(offsets_.offset), ");");
    out_.line("const i64 groups = ", out_.index(groups_), ", total = ", total, ';');
    out_.block("for (i64 task = begin; task < end; ++task)", [&] {
      out_.line("const i64 group = task % (groups + 1), share = task / (groups + 1);");
      out_.line("const i64 first = KILN_MIN(group > 0 ? offsets[group - 1] : 0, total);");
      out_.line("const i64 stop = group < groups ? KILN_MIN(offsets[group], total) : total;");
      out_.line("if (first < 0 || stop < first) return 1;");
      out_.block("if (group == groups)", [&] { clear_the_rest(); });
      // A sum of nothing must still be stored.
      out_.block(cut_ == kDepth ? "else" : "else if (stop > first)", [&] { multiply_group(); });
    });
    source.kind = "grouped_product";
    source.work = (groups_ + 1) * target_.processors;
    source.cost = extents_[kRows] * extents_[kColumns] * (extents_[kDepth] + 10) * 4;
    source.needs_products = true;
    return finish(out_, target_.vector_bytes / 4);
  }

 private:
  Matrices operand(size_t k, std::array<Dimension, 2> dimensions) const {
    const Argument& argument = call_.call->arguments[k];
    return {call_.operands[argument.number], argument.layout.value(), dimensions};
  }

  // What lies past the last group is undefined in eager. Zeros are the safest value for it.
  void clear_the_rest() {
    if (cut_ == kDepth) return;
    const int cut = cut_ == kRows ? 0 : 1;
    out_.line("for (i64 i = first; share == 0 && i < stop; ++i) for (i64 j = 0; j < ",
              out_.index(all_[2].size(1 - cut)), "; ++j) p3[i * (", out_.index(all_[2].stride(cut)),
              ") + j * (", out_.index(all_[2].stride(1 - cut)), ")] = 0;");
  }

  // The inner product has symbols of its own, since the program cannot bind a group's size.
  Expr own_size(const std::string& value, int64_t hint) {
    size_values_.push_back(value);
    return inner_.context().new_size(0, sym::kInfinity, hint);
  }

  Expr translated(Expr e) {
    if (const auto fixed = e.constant()) return inner_.context().constant(*fixed);
    return own_size(out_.index(e), e->hint);
  }

  loop::Kernel group_kernel() {
    sym::Context& context = inner_.context();
    loop::Kernel kernel{.context = &context, .device = result_.device};
    for (const Dimension k : {kRows, kColumns, kDepth}) {
      const Expr extent =
          k == cut_ ? own_size("stop - first",
                               std::max<int64_t>(extents_[k]->hint / (groups_->hint + 1), 2))
                    : translated(extents_[k]);
      kernel.axes.push_back({context.index(sym::Role::kAxis, k, extent), extent, k == kDepth});
    }
    const auto access = [&](Code code, const Matrices& own) {
      loop::Instruction made{.code = code, .dtype = own.node->dtype, .expr = context.constant(0)};
      ir::Node buffer{.prim = code == Code::kStore ? ir::Prim::kEmpty : ir::Prim::kInput,
                      .dtype = made.dtype,
                      .strides = Exprs()};
      for (int k = 0; k < 2; ++k) {
        const loop::Axis& axis = kernel.axes[own.dimensions[k]];
        buffer.shape.push_back(axis.extent);
        made.expr = made.expr + axis.variable * translated(own.stride(k));
      }
      made.buffer = inner_.add(std::move(buffer));
      return made;
    };
    loop::Builder out(kernel);
    const auto as = [&](DType dtype, int value) {
      return kernel.body[value].dtype == dtype ? value : out.apply(ir::Op::kCast, dtype, value);
    };
    const int left = as(DType::kF32, out.add(access(Code::kLoad, all_[0])));
    const int right = as(DType::kF32, out.add(access(Code::kLoad, all_[1])));
    const int sum =
        out.add({.code = Code::kReduce, .dtype = DType::kF32, .arguments = {left, right, kNone}});
    loop::Instruction store = access(Code::kStore, all_[2]);
    store.arguments[0] = as(result_.dtype, sum);
    store.per_row = true;
    out.add(store);
    return kernel;
  }

  std::string start_of_group(const Matrices& own) {
    std::string text = out_.index(own.layout.offset);
    if (own.is_stack()) return cat(text, " + group * (", out_.index(own.layout.strides[0]), ')');
    return cat(text, " + first * (", out_.index(own.stride(own.dimensions[0] == cut_ ? 0 : 1)),
               ')');
  }

  void multiply_group() {
    const loop::Kernel kernel = group_kernel();
    ProductLoops loops = write_product_loops(kernel, target_);
    // The inner loops' names hide the outer ones, so their values are worked out first.
    for (size_t k = 0; k < all_.size(); ++k)
      out_.line(loops.source.pointer_type(k), " const start", k, " = p", k == 2 ? 3 : k, " + (",
                start_of_group(all_[k]), ");");
    for (size_t k = 0; k < size_values_.size(); ++k)
      out_.line("const i64 size", k, " = ", size_values_[k], ';');
    out_.block("", [&] {
      for (size_t k = 0; k < all_.size(); ++k)
        out_.line(loops.source.pointer_type(k), " const p", k, " = start", k, ';');
      for (size_t k = 0; k < loops.source.sizes.size(); ++k)
        out_.line("const i64 s", k, " = size", loops.source.sizes[k]->value, ';');
      out_.line("const i64 items = ", loops.items, ", begin = items * share / ", target_.processors,
                ", end = items * (share + 1) / ", target_.processors, ';');
      out_.line("*(i64*)workspace = 0;");
      out_.lines(loops.source.definition);
    });
  }

  const ir::Node& call_;
  const TargetTraits& target_;
  const ir::Node& result_;
  std::array<Matrices, 3> all_;
  std::array<Expr, 3> extents_;
  Dimension cut_;  // into groups
  Layout offsets_;
  Expr groups_;
  loop::SourceWriter out_{loop::Kernel{.context = &context_of(&call_)}};
  ir::Graph inner_;
  std::vector<std::string> size_values_;  // of the inner product's symbols
};

}  // namespace

loop::Source generate_grouped_product(const ir::Node& call, const TargetTraits& target) {
  return GroupedProduct(call, target).run();
}

}  // namespace kiln::cpu
