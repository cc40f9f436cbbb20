#include "runtime/bindings.h"

#include <algorithm>

#include "base/error.h"
#include "runtime/room.h"

namespace kiln {
namespace {

constexpr int64_t kSlotAlignment = 256;
constexpr std::string_view kCaller = "the caller";

bool is_size(Expr e) { return e->kind == sym::Kind::kVar; }

bool has_layout(const TensorInfo& actual, const TensorInfo& wanted, bool must_align) {
  if (std::ranges::count(actual.sizes, 0) != 0) return true;
  for (size_t dim = 0; dim < actual.sizes.size(); ++dim) {
    if (actual.sizes[dim] != 1 && actual.strides[dim] != wanted.strides[dim]) return false;
  }
  // A tensor of zeros may have no memory at all.
  return actual.data != nullptr &&
         (!must_align || reinterpret_cast<uintptr_t>(actual.data) % 16 == 0);
}

std::string type_text(const TensorInfo& info) {
  return cat(info.dtype, '[', join(info.sizes), "] on ", info.device);
}

}  // namespace

Bindings::Bindings(const Program& program, const FixedTypes& fixed, Host& host, ScratchPool& pool)
    : program_(program),
      fixed_(fixed),
      host_(host),
      pool_(pool),
      bound_(program.buffers.size()),
      sizes_(program.context->sizes().size()),
      slots_(program.slots.size()),
      slot_offsets_(program.slots.size()) {}

void Bindings::begin(std::vector<HostValue> arguments, Extents numbers) {
  const std::span ids = std::span(program_.arguments).subspan(numbers.size());
  if (arguments.size() != ids.size()) {
    fail(Fault::kInput, "the program takes ", ids.size(), " arguments, but got ", arguments.size());
  }
  is_bound_.assign(sizes_.size(), false);
  for (size_t k = 0; k < numbers.size(); ++k)
    bind_size(program_.buffers[program_.arguments[k]].number, numbers[k], kCaller);
  described_.clear();
  for (size_t k = 0; k < ids.size(); ++k) {
    const int id = ids[k];
    bound_[id].original = std::move(arguments[k]);
    if (const size_t position = numbers.size() + k; fixed_.covers(position)) {
      const TensorInfo actual = host_.describe(original(id));
      bound_[id].data = actual.data;
      if (!fixed_.fits(position, actual)) described_.emplace_back(id, actual);
      continue;
    }
    if (program_.buffers[id].is_written) host_.will_write(original(id));
    if (const auto actual = learn(id, kCaller)) described_.emplace_back(id, *actual);
  }
  // An argument's sizes may be written in terms of later ones'.
  for (const auto& [id, actual] : described_) conform(id, actual, kCaller);
  reserve_scratch(Slot::kWholeCall);
}

void Bindings::end() {
  for (const int id : program_.arguments) release(id);
  for (const int id : program_.steps.back().operands) release(id);
  if (cpu_scratch_) pool_.give_back(std::move(cpu_scratch_));
}

void Bindings::abandon() {
  for (int id = 0; id < std::ssize(bound_); ++id) drop(id);
  leave_segment();
  end();
}

bool Bindings::has_sizes(int id, void* value) {
  const Buffer& buffer = program_.buffers[id];
  if (buffer.number) return true;
  const Extents actual = host_.describe(value).sizes;
  if (actual.size() != buffer.sizes.size()) return false;
  for (size_t dim = 0; dim < actual.size(); ++dim) {
    const Expr size = buffer.sizes[dim];
    if (is_size(size) && is_within_bounds(size, actual[dim])) bind_size(size, actual[dim], kCaller);
    if (is_size(size) && !is_bound_[size->value]) return false;
  }
  return std::ranges::equal(actual, buffer.sizes, {}, {},
                            [&](Expr size) { return evaluate(size, sizes_); });
}

void Bindings::enter_segment(int segment) { reserve_scratch(segment); }

void Bindings::begin_beside(const Bindings& other) {
  sizes_ = other.sizes_;
  is_bound_ = other.is_bound_;
  has_slots_ = false;
}

void Bindings::share(int id, const Bindings& other) {
  const Bound& from = other.bound_[id];
  bound_[id] = {host_.share(from.original.handle()),
                from.stand_in ? host_.share(from.stand_in.handle()) : HostValue(), from.data};
}

void Bindings::assign(int id, HostValue tensor) {
  bound_[id].data = host_.describe(tensor.handle()).data;
  bound_[id].original = std::move(tensor);
}

void Bindings::drop(int id) {
  bound_[id].stand_in.reset();
  bound_[id].original.reset();
}

void Bindings::reserve_scratch(int segment) {
  const std::vector<Slot>& slots = program_.slots;
  // The slots are sorted by segment, and then by device.
  const auto own = std::ranges::equal_range(slots, segment, {}, &Slot::segment);
  const size_t last = own.end() - slots.begin();
  for (size_t begin = last - own.size(), end = begin; begin < last; begin = end) {
    const Device device = slots[begin].device;
    int64_t total = 0;
    for (; end < last && slots[end].device == device; ++end) {
      int64_t bytes = 1;
      for (const Expr e : slots[end].bytes) bytes = std::max(bytes, evaluate(e, sizes_));
      slot_offsets_[end] = total;
      total += (bytes + kSlotAlignment - 1) / kSlotAlignment * kSlotAlignment;
    }
    char* start = nullptr;
    if (segment != Slot::kWholeCall) {
      // The host's allocator knows when a stream has finished with memory.
      if (!sizes_.empty()) total = room_for(total);
      const int64_t stride = 1;
      segment_scratch_.push_back(
          host_.allocate({nullptr, DType::kU8, device, {&total, 1}, {&stride, 1}}));
      start = static_cast<char*>(host_.describe(segment_scratch_.back().handle()).data);
    } else {
      cpu_scratch_ = pool_.take(total);
      start = cpu_scratch_.get();
    }
    for (size_t slot = begin; slot < end; ++slot) slots_[slot] = start + slot_offsets_[slot];
  }
}

TensorInfo Bindings::evaluate_type(const Buffer& buffer, const Shape& sizes, const Exprs& strides,
                                   std::vector<int64_t>& storage) const {
  storage.clear();
  for (const Expr size : sizes) storage.push_back(evaluate(size, sizes_));
  for (const Expr stride : strides) storage.push_back(evaluate(stride, sizes_));
  const Extents both = storage;
  return {nullptr, buffer.dtype, buffer.device, both.first(sizes.size()), both.last(sizes.size())};
}

TensorInfo Bindings::locate(int id, const std::optional<Layout>& layout,
                            std::vector<int64_t>& storage) const {
  const Buffer& buffer = program_.buffers[id];
  TensorInfo info = layout ? evaluate_type(buffer, layout->sizes, layout->strides, storage)
                           : evaluate_type(buffer, buffer.sizes, buffer.strides, storage);
  info.data = static_cast<char*>(data(id)) +
              (layout ? evaluate(layout->offset, sizes_) : 0) * bytes_of(buffer.dtype);
  return info;
}

void Bindings::create(int id) {
  const Buffer& buffer = program_.buffers[id];
  Bound& bound = bound_[id];
  if (buffer.storage == Buffer::Storage::kScratch && has_slots_) {
    bound.data = slots_[buffer.slot];
  } else if (!bound.original) {
    const TensorInfo type = evaluate_type(buffer, buffer.sizes, buffer.strides, geometry_);
    assign(id, host_.allocate(type));
    if (!buffer.device.is_cuda()) ask_for_huge_pages(bound.data, span_bytes(type));
  }
}

void Bindings::adopt(int id, HostValue value, std::string_view from) {
  bound_[id].original = std::move(value);
  if (const auto actual = learn(id, from)) conform(id, *actual, from);
}

void Bindings::release(int id) {
  Bound& bound = bound_[id];
  if (bound.stand_in && program_.buffers[id].is_written) {
    host_.copy(bound.original.handle(), bound.stand_in.handle());
  }
  drop(id);
}

void Bindings::bind_size(Expr size, int64_t value, std::string_view from) {
  if (is_bound_[size->value]) return;
  if (!is_within_bounds(size, value)) {
    fail(Fault::kInput, from, " gave a size of ", value, ", but the program needs it to be ",
         value < size->lo ? cat("at least ", size->lo) : cat("at most ", size->hi));
  }
  sizes_[size->value] = value;
  is_bound_[size->value] = true;
}

std::optional<TensorInfo> Bindings::learn(int id, std::string_view from) {
  const Buffer& buffer = program_.buffers[id];
  if (buffer.number) bind_size(buffer.number, host_.number_bits(original(id)), from);
  const auto is_new = [&](Expr e) { return is_size(e) && !is_bound_[e->value]; };
  if (!buffer.is_addressed && std::ranges::none_of(buffer.sizes, is_new) &&
      std::ranges::none_of(buffer.strides, is_new)) {
    return std::nullopt;
  }
  const TensorInfo actual = host_.describe(original(id));
  for (size_t dim = 0; dim < std::min(buffer.sizes.size(), actual.sizes.size()); ++dim) {
    if (is_size(buffer.sizes[dim])) bind_size(buffer.sizes[dim], actual.sizes[dim], from);
  }
  for (size_t dim = 0; dim < std::min(buffer.sizes.size(), actual.sizes.size()); ++dim) {
    if (is_size(buffer.strides[dim])) bind_size(buffer.strides[dim], actual.strides[dim], from);
  }
  return buffer.is_addressed ? std::optional(actual) : std::nullopt;
}

void Bindings::conform(int id, const TensorInfo& actual, std::string_view from) {
  const Buffer& buffer = program_.buffers[id];
  Bound& bound = bound_[id];
  const TensorInfo wanted = evaluate_type(buffer, buffer.sizes, buffer.strides, geometry_);
  // Tracing is sometimes wrong about the precision of a result.
  const bool converts = actual.dtype != wanted.dtype && is_float(actual.dtype) &&
                        is_float(wanted.dtype) && !buffer.is_written;
  if ((actual.dtype != wanted.dtype && !converts) || actual.device != wanted.device ||
      !std::ranges::equal(actual.sizes, wanted.sizes)) {
    fail(Fault::kInput, from, " gave a tensor ", type_text(actual), " where the program expects ",
         type_text(wanted));
  }
  bound.data = actual.data;
  if (!converts && has_layout(actual, wanted, buffer.is_aligned)) return;
  bound.stand_in = host_.allocate(wanted);
  bound.data = host_.describe(bound.stand_in.handle()).data;
  // A broadcast dimension is copied once.
  std::vector<int64_t> distinct(wanted.sizes.begin(), wanted.sizes.end());
  for (size_t dim = 0; dim < distinct.size(); ++dim) {
    if (wanted.strides[dim] != 0 || distinct[dim] <= 1) continue;
    if (actual.strides[dim] != 0) {
      fail(Fault::kInput, from, " gave a tensor ", type_text(actual),
           " that was traced as expanded along dimension ", dim, ", but is not");
    }
    distinct[dim] = 1;
  }
  host_.copy(host_.view(bound.stand_in.handle(), distinct, wanted.strides, 0).handle(),
             host_.view(bound.original.handle(), distinct, actual.strides, 0).handle());
}

}  // namespace kiln
