// Loop IR's text and its verifier.
#include <gtest/gtest.h>

#include "base/error.h"
#include "loop/schedule.h"

namespace kiln {
namespace {

// Only the types of these values matter to the kernels.
constexpr std::string_view kBuffers = R"(size s0 from 2 to 1024 hint 8
%0 = input f32[10, 32] cpu () number 0 strides [32, 1]
%1 = input i64[s0] cpu () number 1 strides [1]
%2 = constant f32[s0] cpu () scalar 0.0 strides [1]
%3 = copy f32[10, 32] cpu (%0) strides [32, 1]
%4 = pointwise.exp f32[s0] cpu (%2)
%5 = call opaque[] cpu (%3) call "library" (#0)
%6 = result i64[s0] cpu (%5) number 0 strides [1]
%7 = return opaque[] cpu () call "" ()
)";

// They have every kind of instruction and every flag.
constexpr std::string_view kKernels = R"(partial %8 f32[4*s0] cpu
kernel on cpu over (a0 < s0, reduced a1 < 32) computes (%2) parts 4
  t0 = load i64 () %1 expr a0
  t1 = condition bool () expr a1 + -1
  t2 = bind i64 (t0) expr 10 if t1 from "aten.embedding.default"
  t3 = load f32 () %0 expr a1 + 32*x2 if t1
  t4 = constant f32 () -inf
  t5 = apply.where f32 (t1, t3, t4)
  t6 = reduce.max f32 (t5)
  t7 = store f32 (t6) %2 expr a0 per_row
  t8 = store f32 (t5) %8 expr a1 carried
kernel on cpu over (a0 < 10, reduced a1 < min(4, a0)) computes (%3)
  t0 = load f32 () %8 expr a1
  t1 = reduce.sum f32 (t0, t0) tf32
  t2 = store f32 (t1) %3 expr a0 per_row accumulates prod
call %5
kernel on cpu over (reduced a0 < s0) computes ()
  t0 = load i64 () %6 expr a0
  t1 = nonzero.div bool (t0) from "aten.div.Tensor_mode"
  t2 = index i64 () expr a0
  t3 = apply.div i64 (t2, t0)
  t4 = scan.sum i64 (t3)
  t5 = store i64 (t4) %1 expr a0
)";

std::string complaint_about(std::string_view text) {
  const auto graph = ir::parse(kBuffers);
  try {
    loop::verify(loop::parse(text, *graph), *graph);
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

TEST(LoopIr, PrintsWhatItParsed) {
  const auto graph = ir::parse(kBuffers);
  EXPECT_EQ(print(loop::parse(kKernels, *graph)), kKernels);
  EXPECT_EQ(complaint_about(kKernels), "");
}

TEST(LoopIr, MalformedKernelsAreRejectedByStepAndInstruction) {
  struct Damage {
    std::string_view old_text;
    std::string_view new_text;
    std::string_view complaint;
  };
  for (const auto& [old_text, new_text, complaint] : std::initializer_list<Damage>{
           {"(t1, t3, t4)", "(t1, t3, t6)", "line 8: t6 is not defined yet"},
           {"(t1, t3, t4)", "(t1, t3, t4, t4)", "too many arguments"},
           {"32*x2", "32*x1", "unknown variable x1"},
           {"() %1", "() %9", "no such value"},
           {"(t1, t3, t4)", "(t1, t3)", "step 0, t5: wrong argument count"},
           {"(t1, t3, t4)", "(t3, t3, t4)", "step 0, t5: the types do not suit"},
           {"(t1, t3, t4)", "(t1, t2, t4)", "step 0, t5: an argument has no value"},
           {"max f32 (t5)", "max f32 (t5, t5)", "step 0, t6: wrong argument count"},
           {"max f32", "max f64", "step 0, t6: its argument has another type"},
           {"x2 if t1", "x2 if t0", "step 0, t3: bad mask"},
           {"%1 expr a0", "%1", "step 0, t0: a missing or needless expression"},
           {"load i64", "load i32", "step 0, t0: its buffer has another type"},
           {"(t6) %2", "(t6) %4", "step 0, t7: its buffer is not in memory"},
           {" parts 4", "", "step 0, t8: a carried sum needs"},
           {"a0 < s0, reduced a1", "reduced a0 < s0, a1", "step 0: a reduced axis comes before"},
           {"reduced a1 < min", "a1 < min", "step 1: an expression has a variable"},
           {"() %8", "() %3", "step 1, t0: no earlier step makes its buffer"},
           {"call %5\n", "", "step 2, t0: no earlier step makes its buffer"},
           {"call %5", "call %4", "step 2: it is not a call"},
           {"index i64", "index f32", "step 3, t2: an index is not an integer"}}) {
    std::string text(kKernels);
    const std::string said =
        complaint_about(text.replace(text.find(old_text), old_text.size(), new_text));
    EXPECT_NE(said.find(complaint), std::string::npos) << complaint << " is not in: " << said;
  }
}

TEST(LoopIr, TextThatEndsInAKernelsHeadIsAnError) {
  const size_t start = kKernels.find("kernel");
  for (size_t length = start + 1; length < kKernels.find(" parts"); ++length)
    EXPECT_NE(complaint_about(kKernels.substr(0, length)), "") << length;
}

}  // namespace
}  // namespace kiln
