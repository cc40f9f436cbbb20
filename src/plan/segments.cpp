// A run of steps that only enqueue work on one GPU can be a CUDA graph.
#include <algorithm>
#include <climits>
#include <numeric>

#include "plan/plan.h"
#include "plan/rounded_rows.h"
#include "runtime/room.h"

namespace kiln::plan {
namespace {

// A single launch gains nothing from a graph.
constexpr int kFewestSteps = 2;

// A graph holds all of its arguments and results from start to end. So that a backward pass can
// still free as it goes, a long run that turns over much memory is cut into a few parts.
constexpr int kMostParts = 6;
constexpr int kFewestStepsInPart = 16;
constexpr int64_t kFewestBytesInPart = int64_t{64} << 20;

// In training, what the graphs hold comes on top of all that is saved, so they hold less.
constexpr int64_t kHeavyTurnoverBytes = int64_t{1} << 30;

int64_t bytes_in(const Program& program, const Buffer& buffer) {
  return element_count(*program.context, buffer.sizes)->hint * bytes_of(buffer.dtype);
}

std::string_view obstacle(const Program& program, const Step& step, int64_t largest_held) {
  const auto is_too_large = [&](int id) {
    if (id == kNoBuffer) return false;
    const Buffer& buffer = program.buffers[id];
    const bool would_be_held =
        buffer.storage == Buffer::Storage::kScratch || buffer.storage == Buffer::Storage::kResult;
    return would_be_held && bytes_in(program, buffer) > largest_held;
  };
  if (std::ranges::any_of(step.operands, is_too_large) ||
      std::ranges::any_of(step.results, is_too_large))
    return "it uses a buffer too large for a graph to hold";
  const auto* call = std::get_if<Call>(&step.action);
  if (call == nullptr) return "";
  if (call->name == builtin::kRead) return "it reads a tensor's value";
  if (call->has_effect) return "it has an effect, or takes its sizes from data";
  if (!call->borrows) return "it may keep or return an operand";
  if (step.operands.empty()) return "it takes no tensor";
  const Device device = device_of(program, step);
  const auto is_plain = [&](int id) {
    return id == kNoBuffer ||
           (program.buffers[id].device == device && program.buffers[id].dtype != DType::kOpaque);
  };
  const bool uses_all = call->live_results == Call::kAllResults;
  std::span results(step.results);
  if (!uses_all) results = results.first(std::min<size_t>(results.size(), call->live_results));
  const bool are_plain = std::ranges::all_of(results, is_plain) &&
                         (!uses_all || std::ranges::all_of(step.operands, is_plain));
  return are_plain ? "" : "it uses two devices, or a type that Kiln has no kernels for";
}

// For each step, the bytes of the results that it starts and of the arguments that it finishes
// with.
std::vector<int64_t> turnover(const Program& program) {
  std::vector<int> step_of(program.buffers.size(), kNoBuffer);
  std::vector<bool> is_returned(program.buffers.size());
  for (const int id : program.steps.back().operands) is_returned[id] = true;
  for (int k = 0; k + 1 < std::ssize(program.steps); ++k) {
    for (const auto* used : {&program.steps[k].operands, &program.steps[k].results}) {
      for (const int id : *used) {
        if (id == kNoBuffer) continue;
        const Buffer& buffer = program.buffers[id];
        const bool is_argument = buffer.storage == Buffer::Storage::kArgument;
        if (is_argument ? !buffer.is_stable : is_returned[id] && step_of[id] == kNoBuffer)
          step_of[id] = k;
      }
    }
  }
  std::vector<int64_t> bytes(program.steps.size());
  for (size_t id = 0; id < step_of.size(); ++id) {
    if (step_of[id] != kNoBuffer) bytes[step_of[id]] += bytes_in(program, program.buffers[id]);
  }
  return bytes;
}

// Before a graph starts, the host makes its results and patches its kernels. Where those are many,
// as with a growing cache, short graphs come first, and each runs while the next is prepared.
void add_head_starts(Program& program, Segment& run) {
  constexpr int kFewestVaryingResults = 16;
  constexpr int kGrowth = 4;
  const auto varies = [&](int id) {
    return !element_count(*program.context, program.buffers[id].sizes).constant();
  };
  const auto is_launch = [](const Step& step) {
    return std::holds_alternative<Launch>(step.action);
  };
  const int begin = run.begin;
  const int count = run.end - begin;
  if (std::ranges::count_if(program.steps.back().operands, varies) < kFewestVaryingResults ||
      !std::ranges::all_of(std::span(program.steps).subspan(begin, count), is_launch))
    return;
  for (const int share : {kGrowth * kGrowth, kGrowth}) {
    const int end = begin + count / share;
    if (end - run.begin >= kFewestStepsInPart)
      program.segments.push_back({std::exchange(run.begin, end), end, run.copier});
  }
}

void add_parts(Program& program, Segment run, const std::vector<int64_t>& bytes) {
  add_head_starts(program, run);
  int64_t total = 0;
  for (int k = run.begin; k < run.end; ++k) total += bytes[k];
  program.segments.push_back(run);
  int64_t so_far = 0;
  for (int k = run.begin; k + kFewestStepsInPart < run.end; ++k) {
    Segment& part = program.segments.back();
    if (so_far >= std::max(total / kMostParts, kFewestBytesInPart) &&
        k - part.begin >= kFewestStepsInPart) {
      part.end = k;
      program.segments.push_back({k, run.end, run.copier});
      so_far = 0;
    }
    so_far += bytes[k];
  }
}

using Range = std::pair<int, int>;

// By buffer, from its first use to just past its last.
std::vector<Range> find_uses(const Program& program) {
  std::vector<Range> uses(program.buffers.size(), {INT_MAX, 0});
  for (int k = 0; k < std::ssize(program.steps); ++k) {
    for (const auto* used : {&program.steps[k].operands, &program.steps[k].results}) {
      for (const int id : *used) {
        if (id != kNoBuffer) uses[id] = {std::min(uses[id].first, k), k + 1};
      }
    }
  }
  return uses;
}

// A buffer that outlives its segment will be a tensor, which has no spare rows.
bool is_exact_within(const Program& program, const Step& step, const std::vector<Range>& uses,
                     Range segment) {
  const auto crosses = [&](int id) {
    return id != kNoBuffer &&
           !element_count(*program.context, program.buffers[id].sizes).constant() &&
           (uses[id].first < segment.first || uses[id].second > segment.second);
  };
  return std::holds_alternative<Call>(step.action) &&
         (needs_exact_sizes(program, step) || std::ranges::any_of(step.operands, crosses) ||
          std::ranges::any_of(step.results, crosses));
}

// A few steps at the ends of a run, such as a model's head, must not tie all of it to exact sizes.
// Returns the steps between them, or else the whole run.
Range find_elastic_middle(const Program& program, const std::vector<Range>& uses, Range run) {
  const int most_at_an_end = (run.second - run.first) / kFewestStepsInPart * 2;
  Range middle = run;
  // A cut may leave more steps exact.
  for (Range tried; std::exchange(tried, middle) != middle;) {
    for (int k = tried.first; k < tried.second; ++k) {
      if (!is_exact_within(program, program.steps[k], uses, tried)) continue;
      if (k < run.first + most_at_an_end) {
        middle.first = k + 1;
      } else if (k >= run.second - most_at_an_end) {
        middle.second = std::min(middle.second, k);
      } else {
        return run;
      }
    }
  }
  return middle;
}

void add_uncaptured(Program& program, int begin, int end) {
  if (!program.segments.empty() && !program.segments.back().copier) {
    program.segments.back().end = end;
  } else {
    program.segments.push_back({begin, end});
  }
}

}  // namespace

std::vector<std::string_view> capture_obstacles(const Program& program) {
  const std::vector<int64_t> bytes = turnover(program);
  const bool is_heavy = std::reduce(bytes.begin(), bytes.end()) > kHeavyTurnoverBytes;
  std::vector<std::string_view> obstacles;
  obstacles.reserve(program.steps.size());
  for (const Step& step : program.steps)
    obstacles.push_back(obstacle(program, step, kLargestHeldBytes / (is_heavy ? 2 : 1)));
  return obstacles;
}

void cut_segments(Program& program, const std::map<Device, Launch>& copiers) {
  const std::vector<int64_t> bytes = turnover(program);
  const std::vector<std::string_view> obstacles = capture_obstacles(program);
  const auto capturable_on = [&](int step) {
    return obstacles[step].empty() ? std::optional(device_of(program, program.steps[step]))
                                   : std::nullopt;
  };
  const std::vector<Range> uses = find_uses(program);
  const int count = static_cast<int>(program.steps.size()) - 1;
  for (int begin = 0, end = 0; begin < count; begin = end) {
    const std::optional<Device> device = capturable_on(begin);
    while (end < count && capturable_on(end) == device) ++end;
    if (!device || !copiers.contains(*device)) {
      add_uncaptured(program, begin, end);
      continue;
    }
    const auto [first, last] = find_elastic_middle(program, uses, {begin, end});
    for (const auto& [from, to] : {Range(begin, first), {first, last}, {last, end}}) {
      // An end would need a graph for each size, which only many steps repay.
      if (to - from >= (from == first ? kFewestSteps : kFewestStepsInPart)) {
        add_parts(program, {from, to, copiers.at(*device)}, bytes);
      } else if (from < to) {
        add_uncaptured(program, from, to);
      }
    }
  }
}

}  // namespace kiln::plan
