// On random programs and at any size, buffers that are alive together never share memory, and a
// segment that can be captured holds only steps that can.
#include "plan/plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

#include "base/error.h"
#include "runtime/host.h"
#include "runtime/segment_uses.h"
#include "runtime/side_by_side.h"

namespace kiln {
namespace {

using Storage = Buffer::Storage;

constexpr Device kGpu{0};

Program random_program(unsigned seed) {
  std::mt19937 random(seed);
  const auto below = [&](size_t limit) { return static_cast<int>(random() % limit); };
  Program program{.context = std::make_shared<sym::Context>()};
  sym::Context& context = *program.context;
  const Shape free{context.new_size(1, sym::kInfinity, 100),
                   context.new_size(1, sym::kInfinity, 3000)};
  const auto add_buffer = [&](Storage storage, Device device, const Shape& sizes) {
    program.buffers.push_back({storage, below(2) == 0 ? DType::kF32 : DType::kU8, device, sizes,
                               contiguous_strides(sizes)});
    return static_cast<int>(program.buffers.size()) - 1;
  };
  program.arguments = {add_buffer(Storage::kArgument, kGpu, free)};
  for (int k = below(120); k >= 0; --k) {
    const Device device = below(12) == 0 ? Device() : kGpu;
    Step step{Launch{.device = device, .work = free[0], .cost = free[0]}};
    if (below(15) == 0) step.action = Call{.name = "effect", .has_effect = true, .borrows = true};
    for (int operand = below(3); operand >= 0; --operand)
      step.operands.push_back(below(program.buffers.size()));
    const Shape sizes{free[below(2)],
                      below(2) == 0 ? free[below(2)] : context.constant(1 + below(500))};
    step.operands.push_back(
        add_buffer(below(5) == 0 ? Storage::kTensor : Storage::kScratch, device, sizes));
    program.steps.push_back(std::move(step));
  }
  Step last{Call{}};
  for (int id = 0; id < std::ssize(program.buffers); ++id) {
    if (program.buffers[id].storage == Storage::kTensor) last.operands.push_back(id);
  }
  program.steps.push_back(std::move(last));
  plan::cut_segments(program, {{kGpu, Launch{.device = kGpu}}});
  plan::plan_memory(program,
                    {{Device(), TargetTraits()}, {kGpu, TargetTraits{.captures_segments = true}}});
  return program;
}

std::pair<int, int> lifetime(const Program& program, int id) {
  std::pair<int, int> steps{-1, -1};
  for (int k = 0; k < std::ssize(program.steps); ++k) {
    if (std::ranges::count(program.steps[k].operands, id) != 0)
      steps = {steps.first < 0 ? k : steps.first, k};
  }
  return steps;
}

void expect_room(const Program& program, const Buffer& buffer) {
  for (const std::array<int64_t, 2> sizes : {std::array<int64_t, 2>{1, 1}, {9000, 2}, {3, 70000}}) {
    int64_t room = 0;
    for (const Expr bytes : program.slots[buffer.slot].bytes)
      room = std::max(room, evaluate(bytes, sizes));
    EXPECT_GE(room, evaluate(element_count(*program.context, buffer.sizes), sizes) *
                        bytes_of(buffer.dtype));
  }
}

TEST(Plan, LiveBuffersNeverShareMemory) {
  size_t reuses = 0;
  for (unsigned seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE(seed);
    const Program program = random_program(seed);
    verify(program);
    std::vector<int> busy_until(program.slots.size(), -1);
    for (int id = 0; id < std::ssize(program.buffers); ++id) {
      const Buffer& buffer = program.buffers[id];
      if (buffer.storage != Storage::kScratch) continue;
      const auto [first, last] = lifetime(program, id);
      reuses += busy_until[buffer.slot] >= 0 ? 1 : 0;
      ASSERT_LT(std::exchange(busy_until[buffer.slot], last), first);
      expect_room(program, buffer);
      if (!buffer.device.is_cuda()) continue;
      const Segment& home = program.segments.at(program.slots[buffer.slot].segment);
      ASSERT_TRUE(home.begin <= first && last < home.end);
    }
  }
  EXPECT_GT(reuses, 1000);
}

TEST(Plan, SegmentsHoldOnlyWhatCanBeCaptured) {
  for (unsigned seed = 0; seed < 400; ++seed) {
    const Program program = random_program(seed);
    const auto can_capture = [&](int step) {
      const auto* launch = std::get_if<Launch>(&program.steps[step].action);
      return launch != nullptr && launch->device == kGpu;
    };
    for (const auto& [begin, end, copier] : program.segments) {
      for (int step = begin; step < end; ++step) {
        ASSERT_TRUE(copier ? can_capture(step) : !(can_capture(step) && can_capture(step + 1)))
            << seed;
      }
    }
  }
}

TEST(Plan, VerifierRejectsAnEarlyRelease) {
  Program program = random_program(1);
  program.steps[0].releases.push_back(program.steps.back().operands.at(0));
  EXPECT_THROW(verify(program), Error);
}

TEST(Segments, SmallIndependentProductsRunAtOnceAndKeepTheirBuffers) {
  Program program{.context = std::make_shared<sym::Context>()};
  const auto square = [&](int64_t side) {
    const Shape sizes(2, program.context->constant(side));
    program.buffers.push_back(
        {Storage::kScratch, DType::kF32, kGpu, sizes, contiguous_strides(sizes)});
    return static_cast<int>(program.buffers.size()) - 1;
  };
  const auto multiply = [&](int x) {
    const int result = square(program.buffers[x].sizes[0]->hint);
    const Call call{.name = std::string(builtin::kProduct),
                    .arguments = {{Argument::Kind::kTensor}}};
    program.steps.push_back({call, {x}, {result}});
    return result;
  };
  const int small = square(64);
  const int other = square(64);
  const int first = multiply(small);
  const int second = multiply(other);
  multiply(first);
  for (int k = 0; k < 3; ++k) multiply(other);
  multiply(square(4096));
  multiply(other);
  const SegmentUses uses(program, {0, 8});
  EXPECT_EQ(uses.last_beside, (std::vector{1, 3, 4, 3, 5, 5, 6, 7}));
  EXPECT_EQ(uses.lifetimes.at(small).last, uses.lifetimes.at(second).maker);
}

TEST(Segments, CpuKernelsRunTogetherOnlyIfNoneWritesWhatAnotherUses) {
  Program program{.buffers = {{Storage::kArgument}, {Storage::kTensor}, {Storage::kArgument}}};
  for (const int slot : {0, 1, 0, 2})
    program.buffers.push_back({.storage = Storage::kScratch, .slot = slot});
  // The fourth takes the slot that the second writes, the fifth reads what the fourth makes, and
  // the sixth writes an argument.
  for (const auto& [from, to] : {std::pair{0, 1}, {0, 3}, {0, 4}, {0, 5}, {5, 6}, {0, 2}})
    program.steps.push_back({Launch{.only_reads = {0}}, {from, to}});
  program.segments = {{0, 6}};
  EXPECT_EQ(last_together_on_cpu(program), (std::vector{2, 2, 3, 3, 4, 5}));
}

// Kernels and products in turn, each on the one before's `rows` by 64 result.
struct Chain {
  explicit Chain(int pairs, bool has_early_effect = false) {
    program.arguments = {add(Storage::kArgument, rows), add(Storage::kArgument, width)};
    int last = program.arguments[0];
    for (int k = 0; k < pairs; ++k) {
      const int made = add(Storage::kScratch, rows);
      program.steps.push_back({Launch{.device = kGpu, .work = rows, .cost = rows}, {last, made}});
      if (has_early_effect && k == 0)
        program.steps.push_back({Call{.name = "effect", .has_effect = true}});
      last = add(k + 1 == pairs ? Storage::kTensor : Storage::kScratch, rows);
      const Call call{
          .name = std::string(builtin::kProduct),
          .arguments = {{Argument::Kind::kTensor}, {.kind = Argument::Kind::kTensor, .number = 1}},
          .borrows = true,
          .writes_out = true};
      program.steps.push_back({call, {made, program.arguments[1]}, {last}});
    }
    program.steps.push_back({Call{}, {last}});
    plan::cut_segments(program, {{kGpu, Launch{.device = kGpu}}});
    plan::plan_memory(program, {{kGpu, TargetTraits{.captures_segments = true}}});
    verify(program);
  }

  int add(Storage storage, Expr height) {
    const Shape sizes{height, width};
    program.buffers.push_back({storage, DType::kF32, kGpu, sizes, contiguous_strides(sizes)});
    return static_cast<int>(program.buffers.size()) - 1;
  }

  Program program{.context = std::make_shared<sym::Context>()};
  Expr rows = program.context->new_size(2, sym::kInfinity, 100);
  Expr width = program.context->constant(64);
};

TEST(Segments, RoundedRowsHaveRoomAndTakeFewValues) {
  const Chain chain(10);
  const Program& program = chain.program;
  // The last product writes the caller's tensor, which has no spare rows.
  ASSERT_EQ(program.segments.size(), 2);
  EXPECT_EQ(program.segments[0].end, 19);
  const SegmentUses uses(program, program.segments[0]);
  ASSERT_EQ(uses.baked_sizes.size(), 1);
  EXPECT_EQ(uses.grids, Exprs{chain.rows});
  std::set<int64_t> seen;
  for (std::array<int64_t, 1> sizes{2}; sizes[0] <= 1024; ++sizes[0]) {
    const int64_t rounded = evaluate(uses.baked_sizes[0], sizes);
    ASSERT_TRUE(rounded >= sizes[0] && rounded < sizes[0] + (sizes[0] <= 256 ? 16 : 128));
    seen.insert(rounded);
    for (const int id : {program.steps[1].operands[0], program.steps[1].results[0]}) {
      int64_t room = 0;
      for (const Expr bytes : program.slots[program.buffers[id].slot].bytes)
        room = std::max(room, evaluate(bytes, sizes));
      ASSERT_GE(room, rounded * 64 * 4);
    }
  }
  EXPECT_EQ(seen.size(), 16 + 6);
}

TEST(Segments, AProductOfAnEarlierSegmentsBufferIsCutOff) {
  const Chain chain(10, true);
  ASSERT_EQ(chain.program.segments.size(), 3);
  EXPECT_EQ(chain.program.segments[1].begin, 3);
  const Exprs baked = SegmentUses(chain.program, chain.program.segments[1]).baked_sizes;
  EXPECT_TRUE(baked.size() == 1 && baked[0] != chain.rows);
}

TEST(Segments, RowsStayExactBesideAStepThatNeedsThemSo) {
  const Chain chain(3);
  ASSERT_EQ(chain.program.segments.size(), 1);
  EXPECT_EQ(SegmentUses(chain.program, chain.program.segments[0]).baked_sizes, Exprs{chain.rows});
}

}  // namespace
}  // namespace kiln
