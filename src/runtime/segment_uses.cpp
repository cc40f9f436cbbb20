#include "runtime/segment_uses.h"

#include <algorithm>

#include "runtime/side_by_side.h"

namespace kiln {
namespace {

void note_sizes(const Exprs& exprs, Exprs& sizes) {
  for (const Expr whole : exprs) {
    if (!whole || whole.constant()) continue;
    sym::visit(whole, [&](Expr e) {
      if (e->kind == sym::Kind::kVar && std::ranges::count(sizes, e) == 0) sizes.push_back(e);
    });
  }
}

void note_sizes(const Step& step, Exprs& sizes) {
  if (const auto* launch = std::get_if<Launch>(&step.action))
    return note_sizes({launch->work}, sizes);
  for_each_leaf(std::get<Call>(step.action).arguments, [&](const Argument& argument) {
    note_sizes({argument.expr}, sizes);
    if (!argument.layout) return;
    note_sizes(argument.layout->sizes, sizes);
    note_sizes(argument.layout->strides, sizes);
    note_sizes({argument.layout->offset}, sizes);
  });
}

}  // namespace

SegmentUses::SegmentUses(const Program& program, const Segment& segment) {
  for (stages = {segment.begin}; stages.back() < segment.end;)
    stages.push_back(end_of_side_by_side(program, stages.back(), segment.end));
  for (int k = segment.begin, stage = 0; k < segment.end; ++k) {
    if (k == stages[stage + 1]) ++stage;
    const Step& step = program.steps[k];
    const bool is_call = std::holds_alternative<Call>(step.action);
    calls_library |= is_call;
    note_sizes(step, shaping_sizes);
    for (const auto* used : {&step.operands, &step.results}) {
      for (const int id : *used) {
        if (id == kNoBuffer) continue;
        const Buffer& buffer = program.buffers[id];
        const auto [entry, is_new] = lifetimes.try_emplace(id, k, stage, stage);
        Lifetime& lifetime = entry->second;
        lifetime.last = stage;
        if (is_new) {
          note_sizes(buffer.sizes, shaping_sizes);
          note_sizes(buffer.strides, shaping_sizes);
          lifetime.escapes = used == &step.results && buffer.storage == Buffer::Storage::kResult;
          if (!lifetime.escapes && buffer.storage != Buffer::Storage::kScratch) {
            lifetime.outside = static_cast<int>(outside.size());
            outside.push_back({id, std::ranges::count(step.creates, id) != 0, false});
          }
        }
        if (lifetime.outside < 0) continue;
        outside[lifetime.outside].is_baked |= is_call && buffer.device.is_cuda();
        outside[lifetime.outside].reaches_kernel |= !is_call;
      }
    }
    for (const int id : step.releases) {
      if (const auto found = lifetimes.find(id); found != lifetimes.end())
        found->second.escapes = false;
    }
  }
}

}  // namespace kiln
