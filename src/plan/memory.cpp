// Scratch buffers take turns in slots. A slot's size is the largest of its buffers' sizes, so the
// plan holds for every value of a symbolic size.
#include <algorithm>
#include <map>
#include <numeric>

#include "plan/plan.h"
#include "plan/rounded_rows.h"

namespace kiln::plan {
namespace {

using Storage = Buffer::Storage;

Expr bytes_needed(sym::Context& context, const Buffer& buffer) {
  return span_of(context, buffer.sizes, buffer.strides) * bytes_of(buffer.dtype);
}

void find_lifetimes(Program& program) {
  constexpr int kUnused = -1;
  std::vector<int> last_use(program.buffers.size(), kUnused);
  for (int k = 0; k < std::ssize(program.steps); ++k) {
    Step& step = program.steps[k];
    for (const auto* used : {&step.operands, &step.results}) {
      for (const int id : *used) {
        if (id == kNoBuffer) continue;
        const Storage storage = program.buffers[id].storage;
        const bool is_ours = storage == Storage::kTensor || storage == Storage::kScratch;
        if (is_ours && last_use[id] == kUnused) step.creates.push_back(id);
        last_use[id] = k;
      }
    }
  }
  for (int id = 0; id < std::ssize(last_use); ++id) {
    if (last_use[id] == kUnused && program.buffers[id].storage != Storage::kArgument) continue;
    // An argument that only the caller reads can go at once.
    program.steps[std::max(last_use[id], 0)].releases.push_back(id);
  }
}

class SlotAllocator {
 public:
  explicit SlotAllocator(Program& program) : program_(program) {}

  void take(Buffer& buffer, int segment) {
    const Expr bytes = bytes_needed(*program_.context, buffer);
    auto& idle = idle_[{segment, buffer.device}];
    // The smallest slot that is large enough, and of those the latest freed, which is in cache.
    // One that wastes most of its room is left for a buffer that needs it.
    auto chosen = idle.lower_bound(bytes->hint);
    if (chosen != idle.end() && chosen->first / 8 <= bytes->hint) {
      chosen = std::prev(idle.upper_bound(chosen->first));
    } else if (chosen != idle.begin()) {
      --chosen;
    } else {
      chosen = idle.end();
    }
    if (chosen == idle.end()) {
      buffer.slot = static_cast<int>(program_.slots.size());
      program_.slots.push_back({buffer.device, segment});
    } else {
      buffer.slot = chosen->second;
      idle.erase(chosen);
    }
    Exprs& sizes = program_.slots[buffer.slot].bytes;
    if (std::ranges::any_of(sizes, [&](Expr e) { return sym::is_nonnegative(e - bytes); })) return;
    std::erase_if(sizes, [&](Expr e) { return sym::is_nonnegative(bytes - e); });
    sizes.push_back(bytes);
  }

  void give_back(const Buffer& buffer) {
    const Slot& slot = program_.slots[buffer.slot];
    const Expr largest = std::ranges::max(slot.bytes, {}, [](Expr e) { return e->hint; });
    idle_[{slot.segment, slot.device}].emplace(largest->hint, buffer.slot);
  }

 private:
  Program& program_;
  std::map<std::pair<int, Device>, std::multimap<int64_t, int>> idle_;
};

void group_slots(Program& program) {
  std::vector<int> order(program.slots.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int slot) {
    return std::pair(program.slots[slot].segment, program.slots[slot].device);
  });
  std::vector<Slot> slots;
  std::vector<int> renumbered(order.size());
  for (const int slot : order) {
    renumbered[slot] = static_cast<int>(slots.size());
    slots.push_back(std::move(program.slots[slot]));
  }
  program.slots = std::move(slots);
  for (Buffer& buffer : program.buffers) {
    if (buffer.storage == Storage::kScratch) buffer.slot = renumbered[buffer.slot];
  }
}

// For each buffer, the segment that its slot must last for. A GPU's scratch memory does not outlive
// a segment, so a buffer that does becomes a tensor.
std::vector<int> confine_to_segments(Program& program, const TraitsByDevice& targets) {
  std::vector<int> homes(program.buffers.size(), Slot::kWholeCall);
  for (int segment = 0; segment < std::ssize(program.segments); ++segment) {
    for (int k = program.segments[segment].begin; k < program.segments[segment].end; ++k) {
      for (const int id : program.steps[k].creates) {
        if (targets.at(program.buffers[id].device).captures_segments) homes[id] = segment;
      }
      for (const int id : program.steps[k].releases) {
        if (homes[id] != Slot::kWholeCall && homes[id] != segment)
          program.buffers[id].storage = Storage::kTensor;
      }
    }
  }
  return homes;
}

}  // namespace

void plan_memory(Program& program, const TraitsByDevice& targets) {
  find_lifetimes(program);
  const std::vector<int> homes = confine_to_segments(program, targets);
  for (const Segment& segment : program.segments) {
    if (segment.copier) round_rows(program, segment);
  }
  SlotAllocator slots(program);
  for (const Step& step : program.steps) {
    for (const int id : step.creates) {
      if (program.buffers[id].storage == Storage::kScratch)
        slots.take(program.buffers[id], homes[id]);
    }
    for (const int id : step.releases) {
      if (program.buffers[id].storage == Storage::kScratch) slots.give_back(program.buffers[id]);
    }
  }
  group_slots(program);
}

}  // namespace kiln::plan
