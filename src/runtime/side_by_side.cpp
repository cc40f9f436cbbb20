#include "runtime/side_by_side.h"

#include <algorithm>

namespace kiln {
namespace {

// Each holds its own workspace, and its operands.
constexpr int kMostAtOnce = 3;
// Larger products gain nothing, and each branch makes a graph slower to launch.
constexpr double kMostMultiplyAdds = 1.5e9;

bool is_library_product(const Step& step) {
  const auto* call = std::get_if<Call>(&step.action);
  return call != nullptr && call->name == builtin::kProduct;
}

// Other calls take and free memory of their own, as if all ran in order.
bool may_run_aside(const Program& program, const Step& step) {
  if (const auto* launch = std::get_if<Launch>(&step.action))
    return launch->multiply_adds &&
           static_cast<double>(launch->multiply_adds->hint) <= kMostMultiplyAdds;
  if (!is_library_product(step)) return false;
  const Argument& left = std::get<Call>(step.action).arguments.at(0);
  const Shape& sizes =
      left.layout ? left.layout->sizes : program.buffers[step.operands[left.number]].sizes;
  double multiply_adds = sizes.empty() ? 0 : static_cast<double>(sizes.back()->hint);
  for (const Expr size : program.buffers[step.results.at(0)].sizes)
    multiply_adds *= static_cast<double>(size->hint);
  return multiply_adds <= kMostMultiplyAdds;
}

std::vector<int> written_by(const Step& step) {
  const auto* launch = std::get_if<Launch>(&step.action);
  std::vector<int> written = step.results;
  for (int k = 0; k < std::ssize(step.operands); ++k) {
    // A product's workspace is its own, and a call that a graph can hold writes no other operand.
    if (launch != nullptr && std::ranges::count(launch->only_reads, k) == 0)
      written.push_back(step.operands[k]);
  }
  return written;
}

// Two arguments may share their memory.
bool writes_into(const Program& program, const Step& writer, const Step& user) {
  return std::ranges::any_of(written_by(writer), [&](int id) {
    return (id != kNoBuffer && program.buffers[id].storage == Buffer::Storage::kArgument) ||
           std::ranges::count(user.operands, id) + std::ranges::count(user.results, id) != 0;
  });
}

bool is_on_cpu(const Step& step) {
  const auto* launch = std::get_if<Launch>(&step.action);
  return launch != nullptr && !launch->device.is_cuda();
}

// Unlike a graph's buffers, these take turns in slots. What the program has not allocated may
// share its memory with anything.
bool disturbs(const Program& program, const Step& writer, const Step& user) {
  return std::ranges::any_of(written_by(writer), [&](int written) {
    const Buffer& own = program.buffers[written];
    if (own.storage == Buffer::Storage::kTensor)
      return std::ranges::count(user.operands, written) != 0;
    return own.storage != Buffer::Storage::kScratch ||
           std::ranges::any_of(user.operands, [&](int id) {
             return program.buffers[id].storage == own.storage &&
                    program.buffers[id].slot == own.slot;
           });
  });
}

}  // namespace

std::vector<int> last_together_on_cpu(const Program& program) {
  const std::vector<Step>& steps = program.steps;
  std::vector<int> lasts(steps.size());
  for (const Segment& segment : program.segments) {
    for (int k = segment.end; k-- > segment.begin;) {
      const auto joins = [&](const Step& later) {
        return is_on_cpu(later) && !disturbs(program, steps[k], later) &&
               !disturbs(program, later, steps[k]);
      };
      int& last = lasts[k] = k;
      if (!is_on_cpu(steps[k]) || k + 1 == segment.end) continue;
      while (last < std::min(lasts[k + 1], k + kMostCpuKernelsAtOnce - 1) && joins(steps[last + 1]))
        ++last;
    }
  }
  return lasts;
}

std::vector<int> last_beside_each(const Program& program, const Segment& segment) {
  std::vector<int> lasts;
  for (int k = segment.begin; k < segment.end; ++k) {
    const Step& step = program.steps[k];
    const auto recent = std::span(lasts).last(std::min<size_t>(lasts.size(), kMostAtOnce - 1));
    const auto running = std::ranges::count_if(recent, [&](int last) { return last >= k; });
    const int limit = running + 1 < kMostAtOnce && may_run_aside(program, step)
                          ? std::min(segment.end, k + kMostAtOnce)
                          : k;
    int last = k;
    while (last + 1 < limit && may_run_aside(program, program.steps[last + 1]) &&
           !writes_into(program, step, program.steps[last + 1]) &&
           !writes_into(program, program.steps[last + 1], step))
      ++last;
    lasts.push_back(last);
  }
  return lasts;
}

}  // namespace kiln
