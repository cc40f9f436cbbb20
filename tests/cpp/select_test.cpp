// Heavy ops in tensor IR, and what becomes of them for each choice that a target can make.
#include "select/select.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "base/error.h"
#include "compile/compiler.h"
#include "select/products.h"

namespace kiln {
namespace {

using ir::Prim;
using select::HeavyOp;
using select::Results;

// The importer's graph for `y = x.exp()`, returning `y @ w` and `y`.
constexpr std::string_view kGraph = R"(%0 = input f32[4, 8] cpu () number 0 strides [8, 1]
%1 = input f32[8, 6] cpu () number 1 strides [6, 1]
%2 = pointwise.exp f32[4, 8] cpu (%0)
%3 = copy f32[4, 8] cpu (%2) strides [8, 1]
%4 = call opaque[] cpu (%3, %1) call "aten.mm.default" (#0 [4, 8][8, 1] + 0, #1) from "mm" at 7
%5 = result f32[4, 6] cpu (%4) number 0 strides [6, 1]
%6 = heavy.matrix_product f32[4, 6] cpu (%5, %2, %1) roles [left 0, right 1]
%7 = copy f32[4, 6] cpu (%5) fresh strides [6, 1]
%8 = copy f32[4, 8] cpu (%2) fresh strides [8, 1]
%9 = return opaque[] cpu (%7, %8) call "" (#0 [4, 6][6, 1] + 0, #1 [4, 8][8, 1] + 0)
)";

select::Selection selected(const select::Chooser& choose) {
  const auto graph = ir::parse(kGraph);
  select::Selection selection = select::select_heavy_ops(*graph, {{Device(), {}}}, {}, choose);
  EXPECT_EQ(print(*graph), kGraph);
  verify(*selection.graph, "select");
  return selection;
}

int64_t count(const ir::Graph& graph, Prim prim) {
  return std::ranges::count(graph.nodes(), prim, [](const auto& node) { return node->prim; });
}

TEST(Select, AKernelLeavesNoCallAndNoCopyForIt) {
  const auto [graph, refusals] = selected(select::as_product);
  EXPECT_TRUE(refusals.empty());
  EXPECT_EQ(count(*graph, Prim::kProduct), 1);
  EXPECT_EQ(count(*graph, Prim::kHeavy) + count(*graph, Prim::kCall), 0);
  EXPECT_EQ(count(*graph, Prim::kCopy), 2);  // These are the two results.
}

TEST(Select, ARefusedOpIsAsIfItHadNoLowering) {
  const auto [graph, refusals] =
      selected([](const HeavyOp&) -> Results { throw ir::Unsupported{"no"}; });
  ASSERT_EQ(refusals.size(), 1);
  EXPECT_EQ(std::pair(refusals[0].site, refusals[0].why), std::pair(7, std::string("no")));
  // One copy is both the operand and a result, and PyTorch's own tensor is returned as it is.
  EXPECT_EQ(print(*graph), R"(%0 = input f32[4, 8] cpu () number 0 strides [8, 1]
%1 = input f32[8, 6] cpu () number 1 strides [6, 1]
%2 = pointwise.exp f32[4, 8] cpu (%0)
%3 = copy f32[4, 8] cpu (%2) fresh strides [8, 1]
%4 = call opaque[] cpu (%3, %1) call "aten.mm.default" (#0 [4, 8][8, 1] + 0, #1) from "mm" at 7
%5 = result f32[4, 6] cpu (%4) number 0 fresh strides [6, 1]
%6 = return opaque[] cpu (%5, %3) call "" (#0, #1 [4, 8][8, 1] + 0)
)");
}

TEST(Select, VerifierRejectsAHeavyOpWithoutItsOperands) {
  for (const auto& [old_text, new_text] : {std::pair("right 1]", "bias 1]"),
                                           {"right 1]", "right 2]"},
                                           {"(%5, %2, %1)", "(%5, %2)"},
                                           {"(%5, %2, %1)", "(%3, %2, %1)"}}) {
    std::string text(kGraph);
    text.replace(text.find(old_text), std::string_view(old_text).size(), new_text);
    const auto graph = ir::parse(text);
    EXPECT_THROW(verify(*graph, "a test"), Error) << new_text;
  }
}

TEST(Compiler, SplitsAJointGraphAndSavesACopyOfWhatMayChange) {
  const auto steps_of_forward = [](std::string_view flag) {
    const auto joint = ir::parse(cat("%0 = input f32[8] cpu () number 0 ", flag, R"( strides [1]
%1 = return opaque[] cpu () call "" ()
%2 = input f32[8] cpu () number 1 strides [1]
%3 = pointwise.mul f32[8] cpu (%0, %2)
%4 = copy f32[8] cpu (%3) fresh strides [1]
%5 = return opaque[] cpu (%4) call "" (#0)
)"));
    const Compilation made = Compiler().compile(*joint, {});
    EXPECT_EQ(made.parts.size(), 2);
    EXPECT_EQ(made.parts.at(1).sources, (std::vector{1, ~0}));
    return made.parts.at(0).compiled.program.steps.size();
  };
  EXPECT_EQ(steps_of_forward(""), 1);
  EXPECT_EQ(steps_of_forward("may_change"), 2);
}

}  // namespace
}  // namespace kiln
