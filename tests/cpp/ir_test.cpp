// Tensor IR's text, its verifier, and the passes up to fusion.
#include <gtest/gtest.h>

#include <algorithm>

#include "base/error.h"
#include "compile/compiler.h"
#include "loop/fusion.h"
#include "passes/passes.h"
#include "targets/cuda/select/select.h"
#include "targets/cuda/target.h"

namespace kiln {
namespace {

// Picks rows of a table, centres them, and adds them back.
constexpr std::string_view kGraph = R"(size s0 from 2 to 1024 hint 8
%0 = input f32[10, 32] cpu () number 0 stable strides [32, 1]
%1 = input i64[s0] cpu () number 1 strides [1]
%2 = view i64[s0, 32] cpu (%1) map [i0]
%3 = view f32[s0, 32] cpu (%0, %2) bounds [10] map [x0, i1] from "aten.embedding.default"
%4 = reduce.max f32[s0, 1] cpu (%3) dims [1]
%5 = view f32[s0, 32] cpu (%4) map [i0, 0]
%6 = pointwise.sub f32[s0, 32] cpu (%3, %5)
%7 = constant f32[s0, 32] cpu () scalar 1.0
%8 = pointwise.mul f32[s0, 32] cpu (%6, %7)
%9 = pointwise.sub f32[s0, 32] cpu (%3, %5)
%10 = pointwise.exp f32[s0, 32] cpu (%9)
%11 = pointwise.add f32[s0, 32] cpu (%8, %9)
%12 = scatter f32[10, 32] cpu (%0, %11, %2) bounds [10] map [x0, i1] accumulates max
%13 = copy f32[10, 32] cpu (%12) fresh strides [32, 1]
%14 = return opaque[] cpu (%13) call "" (#0, int s0, [none, "text"])
)";

std::string with(std::string_view old_text, std::string_view new_text) {
  std::string text(kGraph);
  return text.replace(text.find(old_text), old_text.size(), new_text);
}

std::string complaint_about(const std::string& text) {
  try {
    verify(*ir::parse(text), "a test");
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

TEST(Ir, PrintsWhatItParsed) { EXPECT_EQ(print(*ir::parse(kGraph)), kGraph); }

TEST(Ir, VerifierNamesTheNodeAndTheStage) {
  EXPECT_EQ(complaint_about(std::string(kGraph)), "");
  EXPECT_NE(complaint_about(with("(%3, %5)", "(%3, %4)")).find("after a test, %6"),
            std::string::npos);
  EXPECT_NE(complaint_about(with("pointwise.exp f32", "pointwise.exp f64")).find("%10"),
            std::string::npos);
  EXPECT_NE(complaint_about(with("map [i0, 0]", "map [i0]")).find("%5"), std::string::npos);
}

TEST(Ir, TruncatedTextIsAnError) {
  for (size_t length = 0; length + 2 < kGraph.size(); ++length) {
    EXPECT_NE(complaint_about(std::string(kGraph.substr(0, length))), "") << length;
  }
}

TEST(Passes, MergeEqualValuesAndDropIdentitiesAndDeadCode) {
  const auto graph = ir::parse(kGraph);
  passes::simplify(*graph);
  passes::remove_dead_code(*graph);
  std::vector<ir::Op> ops;
  for (const auto& node : graph->nodes()) {
    if (node->prim == ir::Prim::kPointwise) ops.push_back(node->op);
  }
  EXPECT_EQ(ops, (std::vector{ir::Op::kSub, ir::Op::kAdd}));
}

// Attention's weights times widened values, whose result is rounded unless `last` says otherwise.
bool uses_tf32(std::string_view flag, std::string_view last) {
  const auto graph = ir::parse(cat(R"(%0 = input f32[2, 8, 8] cuda:0 () number 0 strides [64, 8, 1]
%1 = input bf16[2, 8, 8] cuda:0 () number 1 strides [64, 8, 1]
%2 = pointwise.exp f32[2, 8, 8] cuda:0 (%0) )",
                                   flag, R"(
%3 = pointwise.cast f32[2, 8, 8] cuda:0 (%1)
%4 = copy f32[2, 8, 8] cuda:0 (%2) strides [64, 8, 1]
%5 = copy f32[2, 8, 8] cuda:0 (%3) strides [64, 8, 1]
%6 = call opaque[] cpu (%4, %5) call "kiln.product" (#0, #1, none, none, none, none, bool 0)
%7 = result f32[2, 8, 8] cuda:0 (%6) number 0 strides [64, 8, 1]
%8 = pointwise.cast bf16[2, 8, 8] cuda:0 (%7)
%9 = return opaque[] cpu ()",
                                   last, R"() call "" (#0)
)"));
  cuda::speed_up_spelled_attention(*graph);
  return graph->nodes()[6]->call->arguments.back().expr.is(1);
}

TEST(Passes, OnlyAttentionThatEndsIn16BitsUsesTf32) {
  EXPECT_TRUE(uses_tf32("weighs_attention", "%8"));
  EXPECT_FALSE(uses_tf32("weighs_attention", "%7"));
  EXPECT_FALSE(uses_tf32("", "%8"));
}

TEST(Compiler, ProgramsPrintAndParseBack) {
  Compiler emulated({cuda::make_emulated_target([](const Unit& unit) { return unit.source; }, 4)});
  Compiler native;
  for (Compiler* compiler : {&native, &emulated}) {
    const Program program = compiler->compile(*ir::parse(kGraph), {}).parts.at(0).compiled.program;
    const auto binary = [&](const std::string& id) -> std::shared_ptr<Binary> {
      std::vector<Launch> launches;
      for (const Step& step : program.steps) {
        if (const auto* launch = std::get_if<Launch>(&step.action)) launches.push_back(*launch);
      }
      for (const Segment& segment : program.segments) {
        if (segment.copier) launches.push_back(*segment.copier);
      }
      return std::ranges::find(launches, id,
                               [](const Launch& launch) { return launch.binary->id(); })
          ->binary;
    };
    // The reduction and the base's copy, which share a GPU's launch; the scatter; the return.
    EXPECT_EQ(program.steps.size(), compiler == &native ? 4 : 3);
    EXPECT_EQ(print(parse_program(print(program), binary)), print(program));
  }
}

}  // namespace
}  // namespace kiln
