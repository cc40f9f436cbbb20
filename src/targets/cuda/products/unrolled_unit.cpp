#include "targets/cuda/products/unrolled_unit.h"

#include <algorithm>
#include <cmath>

#include "base/integers.h"
#include "targets/cuda/products/warpgroup_source.h"
#include "targets/cuda/tuning.h"

namespace kiln::cuda {
namespace {

using ir::Op;
using loop::Code;
using loop::Instruction;
using loop::kNone;

constexpr int kWidestPack = 16;
constexpr int kWordBits = 32;
// With these, a field and its offset are exact in the digits that prelude/fields.cu leaves them.
constexpr int kWidestInFloat = 8;
constexpr int64_t kLargestOffset = 1 << 12;

int64_t constant_term(Expr e) {
  return e->kind == sym::Kind::kSum || e->kind == sym::Kind::kConst ? e->value : 0;
}

std::optional<int64_t> whole_constant(const Instruction& own) {
  if (own.code != Code::kConstant) return std::nullopt;
  if (!is_float(own.dtype)) return own.scalar.bits;
  const double real = own.scalar.real();
  if (!(std::abs(real) <= kLargestOffset) || real != std::floor(real)) return std::nullopt;
  return static_cast<int64_t>(real);
}

}  // namespace

UnrolledUnit::UnrolledUnit(const loop::Kernel& kernel, int value, const std::vector<Exprs>& places,
                           std::string name)
    : unit_{kernel.context, kernel.device, kernel.axes}, name_(std::move(name)) {
  loop::Folding folding(unit_);
  for (const Exprs& axes : places) elements_.push_back(folding.copy(kernel, value, axes));
  needed_ = loop::Sweeps(unit_).needed(elements_, [](int) { return false; });
  find_packs();
  for (const int id : needed_) {
    if (const std::optional<Field> field = as_field(id)) fields_[id] = *field;
  }
}

std::optional<int64_t> UnrolledUnit::position(size_t element) const {
  const std::optional<Field> field = loaded(elements_[element]);
  if (!field) return std::nullopt;
  return static_cast<int64_t>(field->pack) * kWidestPack * 8 + field->shift;
}

void UnrolledUnit::find_packs() {
  std::vector<std::map<int64_t, int>> runs;  // of loads, by the constant in their addresses
  for (const int id : needed_) {
    const Instruction& own = unit_.body[id];
    if (own.code != Code::kLoad || !loop::dependencies(own).empty() || own.dtype == DType::kBool ||
        bits_in(own.dtype) > kWordBits)
      continue;
    auto run = std::ranges::find_if(runs, [&](const auto& known) {
      const Instruction& other = unit_.body[known.begin()->second];
      return other.buffer == own.buffer && (other.expr - own.expr).constant();
    });
    (run != runs.end() ? *run : runs.emplace_back())[constant_term(own.expr)] = id;
  }
  for (const auto& run : runs) add_packs(run);
}

void UnrolledUnit::add_packs(const std::map<int64_t, int>& loads) {
  for (auto next = loads.begin(); next != loads.end();) {
    const auto [start, id] = *next;
    const Instruction& first = unit_.body[id];
    const int bits = bits_in(first.dtype);
    // A pack ends with an element that is needed, and so stays within its buffer.
    int count = first.buffer->unaligned ? 1 : kWidestPack * 8 / bits;
    while (count > 1 && !(sym::is_multiple(first.expr, count) && loads.contains(start + count - 1)))
      count /= 2;
    for (; next != loads.end() && next->first < start + count; ++next) {
      fields_[next->second] = {packs_.size(), static_cast<int>(next->first - start) * bits, bits,
                               is_signed_integer(first.dtype)};
    }
    packs_.push_back({id, count * bits / 8});
  }
}

std::optional<UnrolledUnit::Field> UnrolledUnit::as_field(int id) const {
  const Instruction& own = unit_.body[id];
  const bool is_whole = own.dtype == DType::kI32 || own.dtype == DType::kI64;
  if (own.code != Code::kApply || !(is_whole || own.dtype == DType::kF32)) return std::nullopt;
  const auto found = fields_.find(own.arguments[0]);
  const Instruction& source = unit_.body[own.arguments[0]];
  if (found == fields_.end() ||
      (is_float(source.dtype) && (source.code == Code::kLoad || is_whole)))
    return std::nullopt;
  Field field = found->second;
  if (own.op == Op::kCast)
    return field.raised == 0 && (is_whole || field.bits <= kWidestInFloat) ? std::optional(field)
                                                                           : std::nullopt;
  const auto second =
      own.arguments[1] == kNone ? std::nullopt : whole_constant(unit_.body[own.arguments[1]]);
  if (!second) return std::nullopt;
  const int64_t number = *second;
  if (own.op == Op::kAdd || own.op == Op::kSub) {
    if (std::abs(number) > kLargestOffset) return std::nullopt;
    field.offset += own.op == Op::kAdd ? number : -number;
    const bool fits = field.raised == 0 && field.bits <= kWidestInFloat &&
                      std::abs(field.offset) <= kLargestOffset;
    return fits ? std::optional(field) : std::nullopt;
  }
  if (own.dtype != DType::kI32 || field.offset != 0 || number < 0 || number > INT32_MAX)
    return std::nullopt;
  const int count = static_cast<int>(std::min<int64_t>(number, kWordBits));
  if (own.op == Op::kShiftLeft && field.raised + count < kWordBits) {
    field.raised += count;
    // What reaches the top of the word becomes its sign.
    if (field.raised + field.bits >= kWordBits) {
      field.bits = kWordBits - field.raised;
      field.is_signed = true;
    }
  } else if (own.op == Op::kShiftRight && count < field.raised + field.bits) {
    const int dropped = std::max(count - field.raised, 0);
    field.raised -= count - dropped;
    field.shift += dropped;
    field.bits -= dropped;
  } else if (const int kept = std::countr_one(static_cast<uint64_t>(number));
             own.op == Op::kAnd && field.raised == 0 && kept > 0 && number >> kept == 0 &&
             kept <= field.bits) {
    field.bits = kept;
    field.is_signed = false;
  } else {
    return std::nullopt;
  }
  return field;
}

// Gives the bits that a value only widens.
std::optional<UnrolledUnit::Field> UnrolledUnit::loaded(int value) const {
  const Instruction& own = unit_.body[value];
  const int id = own.applies(Op::kCast) ? own.arguments[0] : value;
  const auto found = fields_.find(id);
  const bool is_half_load = unit_.body[id].code == Code::kLoad && is_half(unit_.body[id].dtype);
  return is_half_load && found != fields_.end() ? std::optional(found->second) : std::nullopt;
}

bool UnrolledUnit::loads_only_weights() const {
  return std::ranges::all_of(
      packs_, [&](const Pack& pack) { return is_weight(*unit_.body[pack.first].buffer); });
}

void UnrolledUnit::declare_packs(int places, loop::SourceWriter& out) const {
  for (size_t k = 0; k < packs_.size(); ++k) {
    out.line("Pack<u32, ", ceil_div(packs_[k].bytes, 4), "> ", name_, k, '[', places, "];");
  }
}

void UnrolledUnit::load_packs(const std::string& place, const LaunchShape& shape,
                              loop::SourceWriter& out, bool reads_once) const {
  const loop::Sweeps sweeps(unit_);
  Statements scalars(unit_, sweeps, shape, out);
  for (size_t k = 0; k < packs_.size(); ++k) {
    const auto [first, bytes] = packs_[k];
    const std::string address = scalars.element(first, {});
    if (bytes < 4) {
      out.line(name_, k, '[', place, "].lane[0] = *(const u", 8 * bytes, "*)&", address, ';');
    } else if (reads_once && bytes == kWidestPack && is_large_weight(*unit_.body[first].buffer)) {
      out.line(name_, k, '[', place, "] = load_in_passing((const Pack<u32, 4>*)&", address, ");");
    } else {
      out.line(name_, k, '[', place, "] = *(const Pack<u32, ", bytes / 4, ">*)&", address, ';');
    }
  }
}

void UnrolledUnit::move_packs(const std::string& from, const std::string& to,
                              loop::SourceWriter& out) const {
  for (size_t k = 0; k < packs_.size(); ++k)
    out.line(name_, k, '[', to, "] = ", name_, k, '[', from, "];");
}

void UnrolledUnit::prefetch_packs(const LaunchShape& shape, loop::SourceWriter& out) const {
  const loop::Sweeps sweeps(unit_);
  Statements scalars(unit_, sweeps, shape, out);
  for (const Pack& pack : packs_) out.line("prefetch(&", scalars.element(pack.first, {}), ");");
}

std::string UnrolledUnit::word_of(const Field& field, const std::string& place) const {
  return cat(name_, field.pack, '[', place, "].lane[", field.shift / kWordBits, ']');
}

std::string UnrolledUnit::spell(int id, const Field& field, const std::string& place) const {
  const Instruction& own = unit_.body[id];
  const std::string word = word_of(field, place);
  const int shift = field.shift % kWordBits;
  if (own.code == Code::kLoad && is_float(own.dtype)) {
    if (own.dtype == DType::kF8E4M3) return cat("field_as_f8e4m3<", shift, ">(", word, ')');
    if (own.dtype == DType::kF32) return cat("f32_from_bits(", word, ')');
    return loop::from_memory(own.dtype, cat(word, " >> ", shift));
  }
  const std::string bits =
      cat('<', shift, ", ", field.bits, ", ", field.is_signed ? 1 : 0, ">(", word);
  if (is_float(own.dtype)) return cat("field_as_float", bits, ", ", field.offset, ')');
  return cat("((", loop::value_type(own.dtype), ")((i32)((u32)field", bits, ") << ", field.raised,
             ") + ", field.offset, "))");
}

std::optional<std::string> UnrolledUnit::field_pair(int low, int high, Pairing how) const {
  if (!fields_.contains(low) || !fields_.contains(high)) return std::nullopt;
  const Field& a = fields_.at(low);
  const Field& b = fields_.at(high);
  const std::string words = cat('(', word_of(a, how.place), ", ", word_of(b, how.place));
  if (const Instruction& own = unit_.body[low]; own.code == Code::kLoad && is_float(own.dtype)) {
    if (own.dtype != how.dtype || unit_.body[high].dtype != how.dtype) return std::nullopt;
    return cat("half_pair<", a.shift % kWordBits, ", ", b.shift % kWordBits, '>', words, ')');
  }
  // The field becomes the last digits of this number, and the zero point must be exact as well.
  const int digits = traits(how.dtype).format.digits - 1;
  const int64_t zero = (int64_t{1} << digits) + (a.is_signed ? 1 << (a.bits - 1) : 0) - a.offset;
  const bool is_byte = a.bits == 8 && a.is_signed && a.offset == 0;
  const auto is_alike = [&](const Field& own) {
    return own.raised == 0 && own.shift % 8 + own.bits <= 8 && own.bits == a.bits &&
           own.is_signed == a.is_signed && own.offset == a.offset;
  };
  if (!is_alike(a) || !is_alike(b) ||
      !(is_byte || (a.bits <= digits && zero >= 1 << digits && zero <= 2 << digits)))
    return std::nullopt;
  return cat("field_pair<", element_name(how.dtype), ", ", a.shift % kWordBits, ", ",
             b.shift % kWordBits, ", ", a.bits, ", ", a.is_signed ? 1 : 0, ", ", zero, '>', words,
             ')');
}

std::optional<std::string> UnrolledUnit::exact_pair(int low, int high, Pairing how) const {
  if (std::optional<std::string> fields = field_pair(low, high, how)) return fields;
  const Instruction& a = unit_.body[low];
  const Instruction& b = unit_.body[high];
  if (!a.applies(Op::kCast) || !b.applies(Op::kCast) || a.dtype != b.dtype) return std::nullopt;
  const DType from = unit_.body[a.arguments[0]].dtype;
  if (from != unit_.body[b.arguments[0]].dtype) return std::nullopt;
  if (a.dtype == how.dtype) return rounded_pair(a.arguments[0], b.arguments[0], how);
  return a.dtype == DType::kF32 ? exact_pair(a.arguments[0], b.arguments[0], how) : std::nullopt;
}

std::optional<std::string> UnrolledUnit::rounded_pair(int low, int high, Pairing how) const {
  if (std::optional<std::string> exact = exact_pair(low, high, how)) return exact;
  const Instruction& a = unit_.body[low];
  const Instruction& b = unit_.body[high];
  constexpr std::array kPaired{Op::kAdd, Op::kSub, Op::kMul, Op::kFma};
  if (a.code != Code::kApply || !b.applies(a.op) || a.dtype != DType::kF32 || b.dtype != a.dtype ||
      std::ranges::count(kPaired, a.op) == 0)
    return std::nullopt;
  std::vector<std::string> operands;
  for (int k = 0; k < traits(a.op).arity; ++k) {
    std::optional<std::string> operand = exact_pair(a.arguments[k], b.arguments[k], how);
    if (!operand) return std::nullopt;
    operands.push_back(std::move(*operand));
  }
  return cat(traits(a.op).name, "_pairs<", element_name(how.dtype), ">(", join(operands), ')');
}

std::vector<std::string> UnrolledUnit::write_pairs(const std::vector<std::array<size_t, 2>>& pairs,
                                                   DType dtype, const std::string& place,
                                                   const LaunchShape& shape,
                                                   loop::SourceWriter& out) const {
  Names names(unit_.body.size());
  for (const auto& [id, field] : fields_) names[id] = spell(id, field, place);
  const loop::Sweeps sweeps(unit_);
  Statements scalars(unit_, sweeps, shape, out);
  std::vector<std::string> words;
  for (const auto& [first, second] : pairs) {
    const std::optional<Field> low = loaded(elements_[first]);
    if (low && low->shift % kWordBits == 0 &&
        position(second) == position(first).value() + kWordBits / 2) {
      words.push_back(word_of(*low, place));
      continue;
    }
    if (auto word = rounded_pair(elements_[first], elements_[second], {dtype, place})) {
      words.push_back(std::move(*word));
      continue;
    }
    scalars.write({elements_[first], elements_[second]}, names, {});
    words.push_back(cat("narrow_pair<", dtype == DType::kF16 ? "kF16" : "kBf16", ">(",
                        names[elements_[first]], ", ", names[elements_[second]], ')'));
  }
  return words;
}

}  // namespace kiln::cuda
