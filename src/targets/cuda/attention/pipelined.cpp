// The barriers and the loops are in prelude/head_pipeline.cu and pipelined_heads.cu.
#include "base/integers.h"
#include "targets/cuda/attention/head_tiles.h"
#include "targets/cuda/attention/writer.h"
#include "targets/cuda/calls.h"
#include "targets/cuda/products/warpgroup_source.h"

namespace kiln::cuda {
namespace {

using Work = AttentionCall::Work;

constexpr size_t kInlinedBytes = 16'000;

class Pipelined {
 public:
  Pipelined(const ir::Node& call, const TargetTraits& target)
      : writer_(call),
        out_(writer_.out()),
        own_(writer_.call()),
        owns_keys_(own_.work == Work::kOfKeys),
        element_(writer_.buffer(own_.query)->dtype),
        members_(owns_keys_ ? writer_.group_of(results_of(call).at(0)->shape[1])
                            : context_of(&call).constant(1)),
        tile_(choose_head_tile(own_, members_->hint, target)),
        rows_(kRowsOfAGroup * tile_.groups) {
    const Shape& queries = own_.queries();
    const Expr parts = sym::ceil_div((owns_keys_ ? own_.keys() : queries)[2], rows_);
    blocks_ = sym::min(queries[0] * (queries[1] / members_) * parts,
                       context_of(&call).constant(target.processors));
  }

  loop::Source run() {
    write_form();
    write_job();
    writer_.write_modifier();
    out_.line("HeadPipeline<Form> pipeline(job);");
    out_.line("wait_for_earlier_kernels();");
    out_.block(cat("if (pipeline.group < ", tile_.groups, ')'), [&] {
      out_.line("take_registers<", tile_.registers(), ">();");
      out_.line("pipeline.each_own([&](HeadPlace head, i32 first) { ",
                own_.work == Work::kForward ? "PipelinedAttention" : "PipelinedBackward",
                "<Form, decltype(modifier)>{pipeline, modifier, head, first}.run(", results(),
                "); });");
    });
    out_.block("else", [&] {
      out_.line("yield_registers<", tile_.fetching_registers(), ">();");
      out_.line("pipeline.fetch_all();");
    });
    loop::Source source =
        finish_call(out_, "attention", (tile_.groups + 1) * kGroupThreads, blocks_);
    source.shared_bytes = tile_.shared_bytes;
    source.inlined_bytes = kInlinedBytes;
    return source;
  }

 private:
  void write_form() {
    const bool is_plain =
        !is_given(own_.bias) && !is_given(own_.function) && !own_.keeps_rest && own_.scale > 0;
    const int width = static_cast<int>(own_.queries()[3]->hint);
    const std::array<std::pair<std::string_view, int>, 14> constants{
        {{"kWidth", width},
         {"kGroups", tile_.groups},
         {"kLines", tile_.lines},
         {"kStages", tile_.stages},
         {"kOwnStages", tile_.own_stages},
         {"kIsCausal", own_.is_causal},
         {"kIsPlain", is_plain},
         {"kIsPrecise", own_.is_precise},
         {"kHasRest", own_.keeps_rest},
         {"kHasBias", is_given(own_.bias)},
         {"kRoundsBiased", own_.rounds_biased},
         {"kIsUnsafe", own_.is_unsafe},
         {"kHasBits", is_given(own_.bits)},
         {"kHasCells", is_given(own_.cells)}}};
    const std::string_view side = own_.work == Work::kForward ? "kForward"
                                  : owns_keys_                ? "kOfKeys"
                                                              : "kOfQueries";
    out_.block("struct Form", [&] {
      out_.line(
          "enum { kElement = ", element_name(element_), ", kSide = ", side, ", ",
          join(constants, ", ", [](const auto& own) { return cat(own.first, " = ", own.second); }),
          " };");
      out_.block("KILN_INLINE void score(f32* sums, u64 left, u64 right, u32 adds)",
                 [&] { out_.line(spell_multiply(element_, false, false, 0, tile_.lines)); });
      out_.block(
          "KILN_INLINE void add_weighted(f32* sums, const u32* left, u64 right, u32 adds)", [&] {
            out_.line(spell_multiply_held(
                element_, true, static_cast<int>(round_up(width, TensorMap::kLineElements))));
          });
    });
    out_.line(';');
  }

  std::string mapped(const Argument& operand, int lines) {
    if (!is_given(operand)) return "{}";
    const auto& [sizes, strides, offset] = operand.layout.value();
    const auto stride = [&](int dim) { return sizes[dim].is(1) ? strides[2] : strides[dim]; };
    const std::string map = declare_map(
        out_, writer_.buffer(operand), lines,
        {offset, sizes[3], sizes[2], sizes[1], sizes[0], strides[2], stride(1), stride(0)});
    return cat("{&", map, ", ", writer_.number(writer_.group_of(sizes[1])), ", ",
               sizes[0].is(1) ? "false}" : "true}");
  }

  std::string mapped_pair(bool are_keys, int lines) {
    const std::string first = mapped(are_keys ? own_.key : own_.query, lines);
    return cat('{', first, ", ", mapped(are_keys ? own_.value : own_.gradient, lines), '}');
  }

  void write_job() {
    const Shape& queries = own_.queries();
    const std::array fields{
        join(Exprs{queries[0], queries[1], queries[2], own_.keys()[2], blocks_, members_}, ", ",
             [&](Expr e) { return writer_.number(e); }),
        writer_.scale(),
        mapped_pair(owns_keys_, rows_),
        mapped_pair(!owns_keys_, tile_.lines),
        mapped(own_.bias, owns_keys_ ? tile_.lines : rows_),
        writer_.sight(),
        writer_.saved_numbers()};
    out_.line("const HeadJob job{", join(fields), "};");
  }

  std::string results() {
    const ir::Node* first = writer_.result(0);
    std::vector all{writer_.result_heads(0, loop::memory_type(first ? first->dtype : element_)),
                    writer_.result_heads(1, owns_keys_ ? "u16" : "f32")};
    if (own_.work == Work::kForward) all.push_back(writer_.result_heads(2, "f32"));
    return join(all);
  }

  AttentionWriter writer_;
  loop::SourceWriter& out_;
  const AttentionCall& own_;
  bool owns_keys_;
  DType element_;
  Expr members_;
  HeadTile tile_;
  int rows_;
  Expr blocks_;
};

}  // namespace

loop::Source write_pipelined_attention(const ir::Node& call, const TargetTraits& target) {
  return Pipelined(call, target).run();
}

}  // namespace kiln::cuda
