// Python's plain values, as the compiler takes them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include <bit>

#include "runtime/call.h"

namespace kiln::python {

// An integer or a bool as it is, and a float as its bits.
inline int64_t bits_of(nanobind::handle number) {
  if (PyFloat_Check(number.ptr()) != 0)
    return std::bit_cast<int64_t>(nanobind::cast<double>(number));
  return nanobind::cast<int64_t>(nanobind::int_(number));
}

// For None, a string, or a number that fits in 64 bits.
inline std::optional<Argument> plain_argument(sym::Context& context, nanobind::handle value) {
  using Kind = Argument::Kind;
  if (value.is_none()) return Argument();
  if (nanobind::isinstance<nanobind::str>(value))
    return Argument{.kind = Kind::kString, .text = nanobind::cast<std::string>(value)};
  Kind kind = Kind::kFloat;
  if (nanobind::isinstance<nanobind::bool_>(value)) {
    kind = Kind::kBool;
  } else if (int64_t whole = 0; nanobind::isinstance<nanobind::int_>(value)) {
    if (!nanobind::try_cast(value, whole)) return std::nullopt;
    kind = Kind::kInt;
  } else if (!nanobind::isinstance<nanobind::float_>(value)) {
    return std::nullopt;
  }
  return Argument{.kind = kind, .expr = context.constant(bits_of(value))};
}

}  // namespace kiln::python
