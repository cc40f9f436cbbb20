#include <algorithm>

#include "base/error.h"
#include "runtime/program.h"

namespace kiln {
namespace {

using Storage = Buffer::Storage;

class Verifier {
 public:
  explicit Verifier(const Program& program)
      : program_(program),
        is_alive_(program.buffers.size()),
        is_bound_(program.context->sizes().size()),
        is_occupied_(program.slots.size()) {}

  void run() {
    check_numbers();
    for (const int id : program_.arguments) receive(id);
    for (const int id : program_.arguments) check_received(id);
    for (const Slot& slot : program_.slots) require_bound(slot.bytes);
    for (const Segment& segment : program_.segments) {
      KILN_CHECK(
          segment.begin == step_ && segment.end > step_ && segment.end < std::ssize(program_.steps),
          "the segments do not cover step ", step_);
      for (; step_ < segment.end; ++step_) check(program_.steps[step_]);
      ++segment_;
    }
    KILN_CHECK(step_ + 1 == std::ssize(program_.steps), "the segments stop at step ", step_);
    check(program_.steps.back());
    KILN_CHECK(std::ranges::count(is_alive_, true) == 0, "the plan never releases a buffer");
  }

 private:
  static bool is_below(int number, size_t count) {
    return number >= 0 && static_cast<size_t>(number) < count;
  }

  void check_numbers() const {
    const auto is_buffer = [&](int id) { return is_below(id, program_.buffers.size()); };
    KILN_CHECK(std::ranges::all_of(program_.arguments, is_buffer), "an argument names no buffer");
    KILN_CHECK(
        !program_.steps.empty() && std::holds_alternative<Call>(program_.steps.back().action),
        "the program has no results");
    for (const Buffer& buffer : program_.buffers) {
      KILN_CHECK(
          buffer.sizes.size() == buffer.strides.size() &&
              (!buffer.number || buffer.number->kind == sym::Kind::kVar) &&
              (buffer.storage != Storage::kScratch || is_below(buffer.slot, program_.slots.size())),
          "a buffer is malformed");
    }
    for (const Step& step : program_.steps) {
      const auto is_result = [&](int id) { return id == kNoBuffer || is_buffer(id); };
      KILN_CHECK(std::ranges::all_of(step.operands, is_buffer) &&
                     std::ranges::all_of(step.creates, is_buffer) &&
                     std::ranges::all_of(step.releases, is_buffer) &&
                     std::ranges::all_of(step.results, is_result),
                 "a step names no buffer");
      if (const auto* launch = std::get_if<Launch>(&step.action)) {
        KILN_CHECK(launch->work && launch->cost, "a launch has no extent");
        for (const TensorMap& map : launch->maps) {
          KILN_CHECK(is_below(map.operand, step.operands.size()) &&
                         map.geometry.size() == TensorMap::kGeometry,
                     "a tensor map is malformed");
        }
        continue;
      }
      for_each_leaf(std::get<Call>(step.action).arguments, [&](const Argument& argument) {
        KILN_CHECK(argument.kind != Argument::Kind::kTensor ||
                       is_below(argument.number, step.operands.size()),
                   "an argument names no operand");
        KILN_CHECK(
            !argument.layout || argument.layout->sizes.size() == argument.layout->strides.size(),
            "a window is malformed");
      });
    }
  }

  void require_bound(const Exprs& exprs) const {
    for (const Expr whole : exprs) {
      if (!whole || whole.constant()) continue;
      sym::visit(whole, [&](Expr e) {
        KILN_CHECK(
            e->kind != sym::Kind::kVar || (e->role == sym::Role::kSize && is_bound_[e->value]),
            "step ", step_, " needs ", e, ", which nothing has bound");
      });
    }
  }

  void receive(int id) {
    const Buffer& buffer = program_.buffers[id];
    const auto bind = [&](Expr e) {
      if (e && e->kind == sym::Kind::kVar) is_bound_[e->value] = true;
    };
    bind(buffer.number);
    std::ranges::for_each(buffer.sizes, bind);
    std::ranges::for_each(buffer.strides, bind);
    is_alive_[id] = true;
  }

  void check_received(int id) const {
    const Buffer& buffer = program_.buffers[id];
    if (!buffer.is_addressed) return;
    require_bound(buffer.sizes);
    require_bound(buffer.strides);
  }

  void create(int id) {
    const Buffer& buffer = program_.buffers[id];
    require_bound(buffer.sizes);
    require_bound(buffer.strides);
    is_alive_[id] = true;
    if (buffer.storage != Storage::kScratch) return;
    KILN_CHECK(!is_occupied_[buffer.slot] && program_.slots[buffer.slot].device == buffer.device,
               "step ", step_, " puts b", id, " in a slot that is not free");
    is_occupied_[buffer.slot] = true;
  }

  bool has_memory(int id) const {
    const Buffer& buffer = program_.buffers[id];
    if (buffer.storage != Storage::kScratch) return true;
    const int segment = program_.slots[buffer.slot].segment;
    return segment == Slot::kWholeCall || segment == segment_;
  }

  void check(const Step& step) {
    for (const int id : step.creates) create(id);
    for (const int id : step.operands) {
      KILN_CHECK(is_alive_[id] && has_memory(id), "step ", step_, " uses b", id,
                 ", which is not alive");
    }
    if (const auto* launch = std::get_if<Launch>(&step.action)) {
      require_bound(launch->sizes);
      require_bound({launch->work, launch->cost});
      for (const TensorMap& map : launch->maps) require_bound(map.geometry);
    } else {
      check_call(step, std::get<Call>(step.action));
    }
    for (const int id : step.releases) {
      KILN_CHECK(is_alive_[id], "step ", step_, " releases b", id, ", which is not alive");
      is_alive_[id] = false;
      const Buffer& buffer = program_.buffers[id];
      if (buffer.storage == Storage::kScratch) is_occupied_[buffer.slot] = false;
    }
  }

  void check_call(const Step& step, const Call& call) {
    for (const int id : step.operands) {
      KILN_CHECK(call.borrows || program_.buffers[id].storage != Storage::kScratch, call.name,
                 " may keep b", id, ", which is scratch memory");
    }
    for_each_leaf(call.arguments, [&](const Argument& argument) {
      require_bound({argument.expr});
      if (!argument.layout) return;
      require_bound(argument.layout->sizes);
      require_bound(argument.layout->strides);
      require_bound({argument.layout->offset});
    });
    for (const int id : step.results) {
      if (id == kNoBuffer || call.writes_out) continue;
      receive(id);
      check_received(id);
    }
  }

  const Program& program_;
  std::vector<bool> is_alive_;
  std::vector<bool> is_bound_;
  std::vector<bool> is_occupied_;
  int step_ = 0;
  int segment_ = 0;
};

}  // namespace

void verify(const Program& program) {
  for_each_program(program, [](const Program& own) { Verifier(own).run(); });
}

}  // namespace kiln
