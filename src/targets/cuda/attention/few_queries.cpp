#include "targets/cuda/attention/few_queries.h"

#include <algorithm>

#include "targets/cuda/attention/writer.h"
#include "targets/cuda/calls.h"
#include "targets/cuda/products/warpgroup_source.h"

namespace kiln::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int64_t kKeysOfAWarp = 16;
constexpr int64_t kRowsOfABlock = 8;
constexpr int kJoiningTeams = 8;
constexpr int64_t kWidestInFewRegisters = 128;
constexpr int64_t kMostParts = 64;
constexpr int64_t kBlocksOfAProcessor = 4;
// A second kernel takes as long as this many rounds.
constexpr int64_t kRoundsOfAJoin = 2;

}  // namespace

FewQueries::FewQueries(const AttentionCall& call) : width(call.queries()[3]->hint) {
  const Shape& queries = call.queries();
  const Shape& keys = call.keys();
  members = queries[1] == keys[1] ? keys[1] * 0 + 1 : queries[1] / keys[1];
  blocks_of_a_part = queries[0] * keys[1] * sym::ceil_div(members * queries[2], kRowsOfABlock);
  rounds = sym::ceil_div(keys[2], kWarps * kKeysOfAWarp);
}

int64_t FewQueries::most_parts(const TargetTraits& target) const {
  if (rounds->hi <= kRoundsOfAJoin) return 1;
  const int64_t room = kBlocksOfAProcessor * target.processors;
  return std::clamp<int64_t>(room / std::max<int64_t>(blocks_of_a_part->hint, 1), 1,
                             std::min(rounds->hi, kMostParts));
}

Expr FewQueries::parts(int64_t most) const {
  const Expr zero = rounds * 0;
  return sym::max(sym::min(rounds, zero + most), zero + 1);
}

int64_t FewQueries::floats_of_a_part() const { return width + 4; }

loop::Source write_attention_in_parts(const ir::Node& call) {
  AttentionWriter writer(call);
  loop::SourceWriter& out = writer.out();
  const AttentionCall& own = writer.call();
  const FewQueries plan(own);
  const ir::Node& result = *writer.result(0);
  const bool is_whole = result.dtype != DType::kF32;
  const Expr parts = plan.parts(is_whole ? 1 : result.shape[3]->hint / plan.floats_of_a_part());
  const std::string_view bias_type = writer.bias_type();
  writer.require_equal_lengths();
  const std::array job{writer.heads(own.query, "u16"),  writer.heads(own.key, "u16"),
                       writer.heads(own.value, "u16"),  writer.heads(own.bias, bias_type),
                       writer.number(own.queries()[1]), writer.number(own.queries()[2]),
                       writer.number(own.keys()[2]),    writer.number(parts),
                       writer.number(plan.members),     writer.scale()};
  out.line("const FewQueries<", bias_type, "> job{", join(job), "};");
  out.line("attend_in_parts<", element_name(writer.buffer(own.query)->dtype), ", ", plan.width,
           ", ", kWarps, ", ", is_given(own.bias) ? 1 : 0, ", ", own.is_causal ? 1 : 0, ">(job, ",
           writer.result_heads(0, is_whole ? "u16" : "f32"), ", block);");
  loop::Source source = finish_call(out, "attention", 32 * kWarps, plan.blocks_of_a_part * parts);
  source.is_brief = true;
  source.limits_registers = plan.width <= kWidestInFewRegisters;
  return source;
}

loop::Source write_join_parts(const ir::Node& call) {
  loop::SourceWriter out({.context = &context_of(&call)});
  const std::vector<Argument>& arguments = call.call->arguments;
  const ir::Node& result = *results_of(call).at(0);
  const Shape& shape = result.shape;
  const Exprs& strides = result.strides.value();
  const std::string parts = start_of(out, call, arguments[0]);
  const std::string whole = out.add_pointer(&result, true);
  out.line("const u32 heads = ", out.index(shape[1]), ", queries = ", out.index(shape[2]), ';');
  out.line("const i64 at[] = {block / queries / heads, block / queries % heads, block % queries};");
  const std::string offset = join(std::array{0, 1, 2}, " + ", [&](int dim) {
    return cat("at[", dim, "] * (", out.index(strides[dim]), ')');
  });
  const std::string count = out.index(arguments[1].expr);
  out.line("join_parts<", element_name(result.dtype), ", ", shape[3], ", ", kJoiningTeams, ">(",
           parts, " + (i64)block * ", arguments[0].layout.value().sizes[3], ", ", count, ", ",
           whole, " + ", offset, ");");
  const int threads = kJoiningTeams * static_cast<int>(shape[3]->hint) / 4;
  return finish_call(out, "join", threads, shape[0] * shape[1] * shape[2]);
}

}  // namespace kiln::cuda
