#include "loop/group.h"

#include <algorithm>

#include "loop/axes.h"

namespace kiln::loop {
namespace {

// Larger kernels run out of registers, and gain little over two.
constexpr size_t kMaxInstructions = 1000;
constexpr size_t kMaxAccesses = 128;

}  // namespace

Group::Group(const Kernel& kernel, int position)
    : instruction_count_(kernel.body.size()),
      order_(kernel),
      is_product_(kernel.is_product()),
      has_checks_(std::ranges::any_of(kernel.body, &Instruction::is_check)) {
  Member member{&kernel, position};
  for (const Axis& axis : kernel.axes) {
    member.loops.push_back({static_cast<int>(loops_.size())});
    loops_.push_back({axis.extent, axis.reduced});
  }
  members_.push_back(std::move(member));
  for (const Instruction& instruction : kernel.body) {
    if (!instruction.is_access()) continue;
    Access access{instruction.buffer,
                  instruction.expr,
                  {},
                  instruction.code == Code::kStore,
                  instruction.per_row};
    for (const Axis& axis : kernel.axes) {
      const Expr stride = stride_along(instruction.expr, axis.variable);
      access.strides.push_back(stride ? stride : kernel.context->constant(0));
      access.offset = access.offset - access.strides.back() * axis.variable;
    }
    if (access.offset.uses_indices()) access.offset = {};
    accesses_.push_back(std::move(access));
  }
}

// The inner part becomes a new last loop.
void Group::split_loop(int which, Expr outer, Expr inner) {
  const int added = static_cast<int>(loops_.size());
  loops_.push_back({inner, loops_[which].reduced});
  loops_[which].extent = outer;
  for (Member& member : members_) {
    for (std::vector<int>& loops : member.loops) {
      const auto found = std::ranges::find(loops, which);
      if (found != loops.end()) loops.insert(found + 1, added);
    }
  }
  for (Access& access : accesses_) {
    access.strides.push_back(access.strides[which]);
    access.strides[which] = access.strides[which] * inner;
  }
}

Expr Group::extent_product(bool reduced) const {
  Expr total = members_[0].kernel->context->constant(1);
  for (const Loop& loop : loops_) {
    if (loop.reduced == reduced) total = total * loop.extent;
  }
  return total;
}

bool Group::reduces() const { return std::ranges::any_of(loops_, &Loop::reduced); }

// Pairs the loops of a guest with those of a host, which has a reduction if either does. Two loops
// pair up when they step through a buffer that both groups access by the same stride.
class Group::Matching {
 public:
  Matching(Group host, Group guest) : host_(std::move(host)), guest_(std::move(guest)) {
    partner_.assign(guest_.loops_.size(), kNone);
    for (size_t h = 0; h < host_.accesses_.size(); ++h) {
      for (size_t g = 0; g < guest_.accesses_.size(); ++g) {
        if (host_.accesses_[h].buffer == guest_.accesses_[g].buffer) links_.emplace_back(h, g);
      }
    }
    std::ranges::stable_partition(links_, [&](const Link& link) { return is_dependence(link); });
  }

  std::optional<Group> run(const TargetTraits& target) {
    for (const Link& link : links_) {
      while (pair_next(link)) {
      }
    }
    const bool per_row = std::ssize(partner_) < std::ssize(host_.loops_);
    if (!is_complete(per_row)) return std::nullopt;
    // A product takes only what can be done with each of its sums.
    if ((host_.is_product_ || guest_.is_product_) && !per_row) return std::nullopt;
    // A failed check calls out of the kernel, and then registers cannot move between warpgroups.
    if (host_.is_product_ && guest_.has_checks_ && target.has_warpgroups) return std::nullopt;
    host_.has_checks_ |= guest_.has_checks_;
    adopt_guest_loops(per_row);
    for (const Link& link : links_) {
      if (!is_dependence(link)) continue;
      const Access& a = host_.accesses_[link.first];
      const Access& b = guest_.accesses_[link.second];
      if (!a.offset || a.offset != b.offset || a.strides != b.strides) return std::nullopt;
      host_.needs_whole_rows_ |= a.per_row != b.per_row && (a.writes ? a : b).per_row;
    }
    host_.needs_whole_rows_ |= guest_.needs_whole_rows_;
    if (host_.needs_whole_rows_ &&
        parts_per_row(target, host_.extent_product(false)->hint, host_.extent_product(true)->hint,
                      host_.order_) > 1) {
      return std::nullopt;
    }
    host_.instruction_count_ += guest_.instruction_count_;
    std::ranges::move(guest_.accesses_, std::back_inserter(host_.accesses_));
    std::ranges::move(guest_.members_, std::back_inserter(host_.members_));
    std::ranges::sort(host_.members_, {}, &Member::position);
    return std::move(host_);
  }

 private:
  using Link = std::pair<size_t, size_t>;

  bool is_dependence(const Link& link) const {
    return host_.accesses_[link.first].writes || guest_.accesses_[link.second].writes;
  }

  bool is_paired(int host_loop) const { return std::ranges::count(partner_, host_loop) != 0; }

  bool pair_next(const Link& link) {
    const Access& a = host_.accesses_[link.first];
    const Access& b = guest_.accesses_[link.second];
    if (!a.offset || a.offset != b.offset) return false;
    for (int g = 0; g < std::ssize(partner_); ++g) {
      if (partner_[g] != kNone || b.strides[g].is(0)) continue;
      for (int h = 0; h < std::ssize(host_.loops_); ++h) {
        if (a.strides[h] == b.strides[g] && !is_paired(h) && pair(h, g)) return true;
      }
    }
    return false;
  }

  bool pair(int h, int g) {
    const Expr host_extent = host_.loops_[h].extent;
    const Expr guest_extent = guest_.loops_[g].extent;
    if (host_extent == guest_extent) {
      partner_[g] = h;
    } else if (const auto host_outer = sym::exact_div(host_extent, guest_extent)) {
      partner_[g] = static_cast<int>(host_.loops_.size());
      host_.split_loop(h, *host_outer, guest_extent);
    } else if (const auto guest_outer = sym::exact_div(guest_extent, host_extent)) {
      partner_.push_back(h);
      guest_.split_loop(g, *guest_outer, host_extent);
    } else {
      return false;
    }
    return true;
  }

  // The guest must cover all of the host's loops, or exactly its parallel ones.
  bool is_complete(bool per_row) const {
    const bool guest_reduces = guest_.reduces();
    if (std::ranges::count(partner_, kNone) != 0 || (per_row && guest_reduces)) return false;
    for (int g = 0; g < std::ssize(partner_); ++g) {
      if (guest_reduces && guest_.loops_[g].reduced != host_.loops_[partner_[g]].reduced) {
        return false;
      }
    }
    for (int h = 0; h < std::ssize(host_.loops_); ++h) {
      if (per_row && is_paired(h) == host_.loops_[h].reduced) return false;
    }
    return true;
  }

  void adopt_guest_loops(bool per_row) {
    for (Member& member : guest_.members_) {
      member.per_row |= per_row;
      for (std::vector<int>& loops : member.loops) {
        for (int& loop : loops) loop = partner_[loop];
      }
    }
    for (Access& access : guest_.accesses_) {
      Exprs strides(host_.loops_.size(), context_of(access.buffer).constant(0));
      for (size_t g = 0; g < partner_.size(); ++g) strides[partner_[g]] = access.strides[g];
      access.strides = std::move(strides);
      access.per_row |= per_row;
    }
  }

  Group host_;
  Group guest_;
  std::vector<int> partner_;  // for each guest loop
  std::vector<Link> links_;   // pairs of accesses to one buffer
};

std::optional<Group> Group::join(const Group& first, const Group& second,
                                 const TargetTraits& target) {
  if (first.instruction_count_ + second.instruction_count_ > kMaxInstructions ||
      first.accesses_.size() + second.accesses_.size() > kMaxAccesses) {
    return std::nullopt;
  }
  const Group& host = second.reduces() && !first.reduces() ? second : first;
  const Group& guest = &host == &first ? second : first;
  const Expr rows = host.extent_product(false);
  const Expr elements = guest.extent_product(false) * guest.extent_product(true);
  if (elements != rows && elements != rows * host.extent_product(true)) return std::nullopt;
  return Matching(host, guest).run(target);
}

Kernel Group::assemble(const std::function<bool(const ir::Node*)>& is_needed,
                       const TargetTraits& target) const {
  const Kernel& first = *members_[0].kernel;
  if (members_.size() == 1) return first;
  Kernel kernel{.context = first.context, .device = first.device};
  for (const auto& [extent, reduced] : loops_) {
    const Expr variable = kernel.context->index(sym::Role::kAxis, std::ssize(kernel.axes), extent);
    kernel.axes.push_back({variable, extent, reduced});
  }
  Builder builder(kernel);
  std::unordered_map<const ir::Node*, int> computed;
  for (const Member& member : members_) {
    Exprs axes;
    for (const std::vector<int>& loops : member.loops) {
      Expr index = kernel.context->constant(0);
      for (const int loop : loops) index = index * loops_[loop].extent + kernel.axes[loop].variable;
      axes.push_back(index);
    }
    const auto forward = [&](Transplant& transplant, const Instruction& instruction) {
      if (instruction.code == Code::kStore) {
        const int value = computed[instruction.buffer] = transplant.copy(instruction.arguments[0]);
        return is_needed(instruction.buffer) ? kNone : value;
      }
      const auto found = computed.find(instruction.buffer);
      return found != computed.end() ? found->second : kNone;
    };
    const size_t before = kernel.body.size();
    Transplant(*member.kernel, builder, std::move(axes), forward).copy_effects();
    for (size_t id = before; id < kernel.body.size() && member.per_row; ++id) {
      kernel.body[id].per_row = kernel.body[id].code == Code::kStore;
    }
  }
  normalize_axes(kernel, target);
  return kernel;
}

}  // namespace kiln::loop
