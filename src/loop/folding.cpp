#include "loop/folding.h"

#include <algorithm>
#include <cmath>

namespace kiln::loop {
namespace {

using ir::Op;

Interval whole(DType dtype) { return {lowest(dtype), highest(dtype)}; }
bool fits(DType dtype, const Interval& x) { return whole(dtype).contains(x); }

bool holds_exactly(DType floats, const Interval& x) {
  const int64_t most = int64_t{1} << traits(floats).format.digits;
  return Interval{-most, most}.contains(x);
}

template <typename Function>
Interval corners(const Interval& a, const Interval& b, const Function& function) {
  const auto [lo, hi] = std::minmax(
      {function(a.lo, b.lo), function(a.lo, b.hi), function(a.hi, b.lo), function(a.hi, b.hi)});
  return {lo, hi};
}

// Gives the bounds of the result before it wraps, for operands of at most 32 bits.
std::optional<Interval> interval_of(Op op, const Interval& a, const Interval& b) {
  const bool are_natural = a.lo >= 0 && b.lo >= 0;
  const bool is_count = Interval{0, 31}.contains(b);
  switch (op) {
    case Op::kNeg:
      return Interval{-a.hi, -a.lo};
    case Op::kNot:
      return Interval{~a.hi, ~a.lo};
    case Op::kAdd:
      return corners(a, b, std::plus());
    case Op::kSub:
      return corners(a, b, std::minus());
    case Op::kMul:
      return corners(a, b, std::multiplies());
    case Op::kMax:
      return Interval{std::max(a.lo, b.lo), std::max(a.hi, b.hi)};
    case Op::kMin:
      return Interval{std::min(a.lo, b.lo), std::min(a.hi, b.hi)};
    case Op::kAnd:
      if (a.lo < 0 && b.lo < 0) return whole(DType::kI32);
      return Interval{0, std::min(a.lo < 0 ? b.hi : a.hi, b.lo < 0 ? a.hi : b.hi)};
    case Op::kOr:
    case Op::kXor:
      if (!are_natural) return whole(DType::kI32);
      return Interval{
          0, static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(a.hi | b.hi) + 1)) - 1};
    case Op::kShiftLeft:
      if (!is_count) return std::nullopt;
      return corners(a, b, [](int64_t x, int64_t count) { return x * (int64_t{1} << count); });
    case Op::kShiftRight:
      if (!is_count) return Interval{std::min<int64_t>(a.lo, 0), std::max<int64_t>(a.hi, 0)};
      return corners(a, b, [](int64_t x, int64_t count) { return x >> count; });
    default:
      return std::nullopt;
  }
}

}  // namespace

int Folding::copy(const Kernel& from, int id, const Exprs& axes, std::map<int, int> given) {
  Source source{from, axes, std::move(given)};
  return copy(source, id);
}

std::optional<Interval> Folding::interval(int id) const {
  if (const auto found = intervals_.find(id); found != intervals_.end()) return found->second;
  return is_float(type_of(id)) ? std::nullopt : std::optional(whole(type_of(id)));
}

int Folding::known(int id, std::optional<Interval> interval) {
  if (interval) intervals_[id] = *interval;
  return id;
}

int Folding::number(int64_t value) {
  const DType dtype = fits(DType::kI32, {value, value}) ? DType::kI32 : DType::kI64;
  return known(out_.constant(dtype, {value}), Interval{value, value});
}

int Folding::truth(bool value) {
  const int64_t bit = value ? 1 : 0;
  return known(out_.constant(DType::kBool, {bit}), Interval{bit, bit});
}

int Folding::index(Expr value) {
  if (value.constant()) return number(value->value);
  const Interval bounds{value->lo, value->hi};
  return known(out_.index(value, fits(DType::kI32, bounds) ? DType::kI32 : DType::kI64), bounds);
}

std::optional<int64_t> Folding::constant(int id) const {
  const Instruction& own = into_.body[id];
  if (own.code != Code::kConstant || is_float(own.dtype)) return std::nullopt;
  return own.scalar.bits;
}

// The value must be one that `dtype` holds.
int Folding::as(DType dtype, int x) {
  if (type_of(x) == dtype) return x;
  if (const auto value = constant(x))
    return known(out_.constant(dtype, ir::Scalar::of_integer(dtype, *value)), interval(x));
  return known(out_.apply(Op::kCast, dtype, x), interval(x));
}

int Folding::copy(Source& from, int id) {
  if (id == kNone) return kNone;
  if (const auto found = from.copies.find(id); found != from.copies.end()) return found->second;
  const Instruction own = from.kernel.body[id];  // The body may grow.
  const auto made = [&] {
    switch (own.code) {
      case Code::kConstant: {
        if (own.dtype == DType::kBool) return truth(own.scalar.bits != 0);
        if (is_integer(own.dtype)) return number(own.scalar.bits);
        const int value = out_.constant(math_type(own.dtype), own.scalar);
        const double real = own.scalar.real();
        if (real != std::floor(real) || std::abs(real) > INT32_MAX) return value;
        return known(value, Interval{static_cast<int64_t>(real), static_cast<int64_t>(real)});
      }
      case Code::kIndex:
        return index(position(from, own.expr));
      case Code::kCondition: {
        const Expr margin = position(from, own.expr);
        if (sym::is_nonnegative(margin)) return truth(true);
        if (sym::is_nonnegative(-margin - 1)) return truth(false);
        return out_.add({.code = Code::kCondition, .expr = margin});
      }
      case Code::kLoad:
        return load(from, own);
      case Code::kBind:
        return bind(from, own);
      default:
        return apply(from, own);
    }
  };
  const int result = made();
  return from.copies[id] = result;
}

Expr Folding::position(Source& from, Expr e) {
  return sym::substitute(e, [&](Expr variable) -> Expr {
    if (variable->role == sym::Role::kAxis) return from.axes[variable->value];
    if (variable->role != sym::Role::kIndirect) return {};
    const int place = copy(from, static_cast<int>(variable->value));
    if (const auto value = constant(place)) return into_.context->constant(*value);
    const Instruction& own = into_.body[place];
    return own.code == Code::kIndex ? own.expr : out_.variable_of(place);
  });
}

int Folding::load(Source& from, Instruction own) {
  own.mask = copy(from, own.mask);
  if (own.mask != kNone && constant(own.mask) == 1) own.mask = kNone;
  own.expr = position(from, own.expr);
  const int loaded = out_.add(own);
  if (is_float(own.dtype)) return as(math_type(own.dtype), loaded);
  return is_integer(own.dtype) && own.dtype != DType::kI64 ? as(DType::kI32, loaded) : loaded;
}

// A position that is known, and within its bound, needs no check.
int Folding::bind(Source& from, Instruction own) {
  const int place = copy(from, own.arguments[0]);
  const Code code = into_.body[place].code;
  if ((code == Code::kConstant || code == Code::kIndex) &&
      Interval{0, own.expr->lo - 1}.contains(interval(place).value()))
    return place;
  own.arguments[0] = as(DType::kI64, place);
  own.mask = copy(from, own.mask);
  if (own.mask != kNone && constant(own.mask) == 1) own.mask = kNone;
  return out_.add(own);
}

int Folding::apply(Source& from, const Instruction& own) {
  Operands x{copy(from, own.arguments[0]), kNone, kNone};
  // The other branch may read where it must not, so it is not even copied.
  if (own.op == Op::kWhere && constant(x[0]))
    return copy(from, own.arguments[constant(x[0]) != 0 ? 1 : 2]);
  for (int k = 1; k < 3; ++k) x[k] = copy(from, own.arguments[k]);
  const DType operands = from.kernel.body[own.arguments[0]].dtype;
  if (own.op == Op::kCast && is_float8(operands) && is_half(own.dtype)) return x[0];
  if (own.op == Op::kCast) return cast(x[0], own.dtype);
  if (own.op == Op::kWhere) return choose(x);
  if (operands == DType::kBool) return logic(own.op, x);
  if (is_integer(operands) && traits(own.op).gives_bool) return compare(own.op, x[0], x[1]);
  if (is_integer(own.dtype)) return integer_op(own.op, own.dtype, x);

  const int result =
      out_.apply(own.op, own.dtype, is_integer(operands) ? as(operands, x[0]) : x[0], x[1], x[2]);
  if (own.op != Op::kAdd && own.op != Op::kSub && own.op != Op::kMul) return result;
  const auto a = interval(x[0]);
  const auto b = interval(x[1]);
  if (!a || !b || !fits(DType::kI32, *a) || !fits(DType::kI32, *b)) return result;
  const Interval bounds = interval_of(own.op, *a, *b).value();
  return holds_exactly(own.dtype, bounds) ? known(result, bounds) : result;
}

int Folding::cast(int x, DType to) {
  const DType from = type_of(x);
  const std::optional<Interval> bounds = interval(x);
  if (to == DType::kBool) return from == to ? x : out_.apply(Op::kCast, to, x);
  if (is_float(to)) {
    if (bounds && holds_exactly(to, *bounds)) return as(math_type(to), x);
    return as(math_type(to), from == to ? x : out_.apply(Op::kCast, to, x));
  }
  if (!is_float(from)) return wrap(from == DType::kBool ? as(DType::kI32, x) : x, to);
  const int converted = out_.apply(Op::kCast, to, x);
  return to == DType::kI64 ? converted : as(DType::kI32, converted);
}

// Gives the value that `dtype` makes of the integer's low bits.
int Folding::wrap(int x, DType dtype) {
  const Interval bounds = interval(x).value();
  if (fits(dtype, bounds)) return fits(DType::kI32, bounds) ? as(DType::kI32, x) : x;
  if (type_of(x) == DType::kI64) x = out_.apply(Op::kCast, DType::kI32, x);
  if (dtype == DType::kI32) return x;
  if (!is_signed_integer(dtype))
    return integer_op(Op::kAnd, DType::kI32, {x, number(highest(dtype)), kNone});
  const int unused = number(32 - bits_in(dtype));
  const int raised = integer_op(Op::kShiftLeft, DType::kI32, {x, unused, kNone});
  const int extended = integer_op(Op::kShiftRight, DType::kI32, {raised, unused, kNone});
  low_bytes_.emplace(extended, x);
  return extended;
}

int Folding::logic(Op op, const Operands& x) {
  if (op == Op::kNot && constant(x[0])) return truth(constant(x[0]) == 0);
  for (int k = 0; k < 2 && (op == Op::kAnd || op == Op::kOr); ++k) {
    if (constant(x[k])) return (constant(x[k]) != 0) == (op == Op::kAnd) ? x[1 - k] : x[k];
  }
  if (op == Op::kNe && constant(x[0]) && constant(x[1]))
    return truth(constant(x[0]) != constant(x[1]));
  return out_.apply(op, DType::kBool, x[0], x[1]);
}

int Folding::compare(Op op, int a, int b) {
  const Interval left = interval(a).value();
  const Interval right = interval(b).value();
  if (left.hi < right.lo) return truth(op != Op::kEq);
  if (left.lo > right.hi) return truth(op == Op::kNe);
  if (op == Op::kLt && left.lo >= right.hi) return truth(false);
  if (op == Op::kLe && left.hi <= right.lo) return truth(true);
  if (constant(a) && constant(b)) return truth(op == Op::kEq);
  const DType common = type_of(a) == type_of(b) ? type_of(a) : DType::kI64;
  return out_.apply(op, DType::kBool, as(common, a), as(common, b));
}

int Folding::choose(const Operands& x) {
  const DType common = type_of(x[1]) == type_of(x[2]) ? type_of(x[1]) : DType::kI64;
  const int result = out_.apply(Op::kWhere, common, x[0], as(common, x[1]), as(common, x[2]));
  const auto a = interval(x[1]);
  const auto b = interval(x[2]);
  return a && b ? known(result, Interval{std::min(a->lo, b->lo), std::max(a->hi, b->hi)}) : result;
}

int Folding::integer_op(Op op, DType dtype, const Operands& x) {
  const Interval a = interval(x[0]).value();
  const Interval b = x[1] != kNone ? interval(x[1]).value() : a;
  const auto second = x[1] != kNone ? constant(x[1]) : std::nullopt;
  if ((op == Op::kDiv || op == Op::kFmod) && a.lo >= 0 && second > 0 &&
      std::has_single_bit(static_cast<uint64_t>(b.lo))) {
    return op == Op::kDiv
               ? integer_op(Op::kShiftRight, dtype,
                            {x[0], number(std::countr_zero(static_cast<uint64_t>(b.lo))), kNone})
               : integer_op(Op::kAnd, dtype, {x[0], number(b.lo - 1), kNone});
  }
  if (const auto same = low_bytes_.find(x[0]);
      op == Op::kAnd && same != low_bytes_.end() && fits(DType::kU8, b))
    return integer_op(op, dtype, {same->second, x[1], kNone});
  const bool keeps_all_bits =
      op == Op::kAnd && second > 0 && (b.lo & (b.lo + 1)) == 0 && Interval{0, b.lo}.contains(a);
  const bool is_step =
      op == Op::kShiftLeft || op == Op::kShiftRight || op == Op::kAdd || op == Op::kSub;
  if (keeps_all_bits || (is_step && second == 0)) return x[0];

  const bool are_narrow = fits(DType::kI32, a) && fits(DType::kI32, b) && x[2] == kNone;
  const std::optional<Interval> bounds = are_narrow ? interval_of(op, a, b) : std::nullopt;
  if (bounds && bounds->lo == bounds->hi) return wrap(number(bounds->lo), dtype);
  const bool is_bounded = bounds && fits(DType::kI32, *bounds);
  const DType wide = is_bounded || dtype != DType::kI64 ? DType::kI32 : DType::kI64;
  const auto operand = [&](int k) { return x[k] == kNone ? kNone : as(wide, x[k]); };
  const int result = out_.apply(op, wide, operand(0), operand(1), operand(2));
  return wrap(is_bounded ? known(result, bounds) : result, dtype);
}

}  // namespace kiln::loop
