#include "python/symbolic_numbers.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "base/text.h"
#include "python/numbers.h"

namespace kiln::python {

bool Following::is_on() {
  const bool is_own = thread == PyThread_get_thread_ident();
  has_strayed |= thread != 0 && !is_own;
  return is_own;
}

Expr Number::expr() const {
  if (whole.constant()) return whole;
  return following->is_on() ? following->symbols().known(whole)
                            : whole.context().constant(whole->hint);
}

int64_t Number::pin() const {
  if ((whole.constant() && reasons.empty()) || !following->is_on()) return whole->hint;
  for (const Condition& reason : reasons) following->symbols().decide(reason);
  return following->symbols().pin(whole);
}

namespace {

namespace nb = nanobind;
using Kind = Argument::Kind;
using Maybe = std::optional<Number>;

Number beside(const Number& other, Kind kind, Expr e) { return {other.following, kind, e}; }
Number constant(const Number& other, Kind kind, int64_t value) {
  return beside(other, kind, other.whole.context().constant(value));
}

nb::object plain(Kind kind, int64_t value) {
  if (kind == Kind::kFloat) return nb::float_(std::bit_cast<double>(value));
  return kind == Kind::kBool ? nb::object(nb::bool_(value != 0)) : nb::object(nb::int_(value));
}

bool is_constant(const Number& a) {
  return a.expr().constant() && (a.reasons.empty() || !a.following->is_on());
}

bool is_open(const Number& a) {
  return a.following->is_on() && std::ranges::any_of(a.reasons, [&](const Condition& reason) {
           return a.following->symbols().is_open(reason);
         });
}

// One that has outlived an earlier recording is a constant in this one.
Expr operand(const Number& a, const Number& b) {
  if (a.following == b.following && b.kind != Kind::kBool) return b.expr();
  return a.whole.context().constant(b.pin());
}

Expr real_operand(const Number& a, const Number& b) {
  const Expr e = operand(a, b);
  if (b.kind == Kind::kFloat) return e;
  return a.following->symbols().compute(Arithmetic::kFromInteger, e, e.context().constant(0));
}

// Where it gives nothing, both are pinned, and Python works with their values.
Maybe calculate(Arithmetic op, const Number& a, const Number& b) {
  const Expr left = real_operand(a, a);
  const Expr right = real_operand(a, b);
  const Expr result = left && right ? a.following->symbols().compute(op, left, right) : Expr();
  if (result) return beside(a, gives_float(op) ? Kind::kFloat : Kind::kInt, result);
  a.pin();
  b.pin();
  return std::nullopt;
}

Maybe calculate(Arithmetic op, const Number& a) {
  return calculate(op, a, constant(a, Kind::kFloat, 0));
}

Number truth(const Number& beside, const Condition& condition) {
  Number result = constant(beside, Kind::kBool, condition.holds() ? 1 : 0);
  const Condition reason = condition.holds() ? condition : condition.negated();
  if (!reason.is_certain()) result.reasons = {reason};
  return result;
}

Number negation(Number a) {
  a.whole = -a.whole + 1;
  return a;
}

bool are_integers(const Number& a, const Number& b) {
  return a.kind != Kind::kFloat && b.kind != Kind::kFloat;
}

Maybe compare(Arithmetic op, const Number& a, const Number& b, bool swaps = false) {
  if (are_integers(a, b)) {
    const Expr left = operand(a, swaps ? b : a);
    const Expr right = operand(a, swaps ? a : b);
    return truth(a, op == Arithmetic::kEqual  ? capture::equal(left, right)
                    : op == Arithmetic::kLess ? capture::less(left, right)
                                              : capture::at_most(left, right));
  }
  const Number other = beside(a, b.kind == Kind::kFloat ? b.kind : Kind::kInt, operand(a, b));
  Maybe answer = swaps ? calculate(op, other, a) : calculate(op, a, other);
  if (!answer) return answer;
  const Expr bit = answer->whole;
  const Number is_as_recorded = truth(a, capture::equal(bit, bit.context().constant(bit->hint)));
  return bit->hint != 0 ? is_as_recorded : negation(is_as_recorded);
}

// `decisive` is the value of one operand that settles the answer.
Number join(const Number& a, const Number& b, int64_t decisive) {
  const bool first = a.whole->hint == decisive;
  const bool second = b.whole->hint == decisive;
  if (first || second) return first && (!second || a.reasons.size() <= b.reasons.size()) ? a : b;
  Number both = a;
  both.reasons.insert(both.reasons.end(), b.reasons.begin(), b.reasons.end());
  return both;
}

// Python's integers do not wrap around, so what could overflow is held to small operands.
bool keep_from_overflowing(const Number& a, const Number& b) {
  const auto is_huge = [](Expr e) {
    return e->lo < -capture::kLargestInteger || e->hi > capture::kLargestInteger;
  };
  for (const Expr e : {operand(a, a), operand(a, b)}) {
    if (!is_huge(e)) continue;
    const Expr limit = e.context().constant(capture::kLargestInteger);
    if (e->hint > limit->value || e->hint < -limit->value) return false;
    a.following->symbols().require(capture::at_most(e, limit));
    a.following->symbols().require(capture::at_most(-limit, e));
  }
  return true;
}

Number is_dense(const Number& self, std::vector<Number> sizes, const std::vector<Number>& strides) {
  Exprs own_sizes;
  Exprs own_strides;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    own_sizes.push_back(operand(self, sizes[dim]));
    own_strides.push_back(operand(self, strides[dim]));
  }
  Expr expected = self.whole.context().constant(1);
  Number result = constant(self, Kind::kBool, 1);
  const std::vector<int> order = memory_order(own_strides);
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    if (own_sizes[*dim]->hint < 2) continue;
    result = join(result, truth(self, capture::equal(own_strides[*dim], expected)), 0);
    expected = expected * own_sizes[*dim];
  }
  return result;
}

void bind_arithmetic(nb::class_<Number>& node) {
  using OnIntegers = Expr (*)(Expr, Expr);
  const auto add = [&](const char* name, OnIntegers whole, std::optional<Arithmetic> real) {
    node.def(name, [whole, real](const Number& a, const Number& b) -> Maybe {
      if (whole != nullptr && are_integers(a, b))
        return beside(a, Kind::kInt, whole(operand(a, a), operand(a, b)));
      return real ? calculate(*real, a, b) : std::nullopt;
    });
  };
  add("add", sym::operator+, Arithmetic::kAdd);
  add("sub", sym::operator-, Arithmetic::kSubtract);
  add("mul", sym::operator*, Arithmetic::kMultiply);
  add("mod", sym::operator%, {});
  for (const char* name : {"floordiv", "int_floordiv"}) add(name, sym::operator/, {});
  for (const char* name : {"truediv", "float_truediv", "int_truediv"})
    add(name, nullptr, Arithmetic::kDivide);
  for (const char* name : {"pow", "float_pow"}) add(name, nullptr, Arithmetic::kPower);
  for (const bool is_max : {false, true}) {
    node.def(is_max ? "sym_max" : "sym_min", [is_max](const Number& a, const Number& b) -> Maybe {
      if (are_integers(a, b))
        return beside(a, Kind::kInt, (is_max ? sym::max : sym::min)(operand(a, a), operand(a, b)));
      return calculate(is_max ? Arithmetic::kMax : Arithmetic::kMin, a, b);
    });
  }
  node.def("sym_sum", [](const Number& a, const std::vector<Number>& terms) {
    Expr total = operand(a, constant(a, Kind::kInt, 0));
    for (const Number& term : terms) total = total + operand(a, term);
    return beside(a, Kind::kInt, total);
  });
  node.def("neg", [](const Number& a) {
    return a.kind == Kind::kFloat ? calculate(Arithmetic::kNegate, a)
                                  : beside(a, Kind::kInt, -operand(a, a));
  });
  node.def("sym_float", [](const Number& a) {
    return calculate(Arithmetic::kMultiply, a, constant(a, Kind::kInt, 1));
  });
  node.def("floor", [](const Number& a) { return calculate(Arithmetic::kFloor, a); });
  node.def("ceil", [](const Number& a) { return calculate(Arithmetic::kCeil, a); });
  node.def("apply", [](const Number& a, std::string_view name) {
    return calculate(math_function(name).value(), a);
  });
  node.def("keep_from_overflowing", keep_from_overflowing);
}

void bind_logic(nb::class_<Number>& node) {
  const auto add = [&](const char* name, Arithmetic op, bool swaps) {
    node.def(name, [=](const Number& a, const Number& b) { return compare(op, a, b, swaps); });
  };
  add("eq", Arithmetic::kEqual, false);
  add("lt", Arithmetic::kLess, false);
  add("le", Arithmetic::kLessOrEqual, false);
  add("gt", Arithmetic::kLess, true);
  add("ge", Arithmetic::kLessOrEqual, true);
  node.def("ne", [](const Number& a, const Number& b) {
    const Maybe same = compare(Arithmetic::kEqual, a, b);
    return same ? negation(*same) : same;
  });
  node.def("sym_and", [](const Number& a, const Number& b) { return join(a, b, 0); });
  node.def("sym_or", [](const Number& a, const Number& b) { return join(a, b, 1); });
  node.def("sym_not", negation);
  node.def("sym_ite", [](const Number& choice, const Number& a, const Number& b) {
    return choice.pin() != 0 ? a : b;
  });
  node.def("is_non_overlapping_and_dense", is_dense);
}

void bind_questions(nb::class_<Number>& node) {
  for (const auto& [name, kind] :
       {std::pair("int", Kind::kInt), {"float", Kind::kFloat}, {"bool", Kind::kBool}}) {
    node.def(cat("is_", name).c_str(), [own = kind](const Number& a) { return a.kind == own; });
    node.def(cat("wrap_", name).c_str(), [own = kind](const Number& a, nb::handle value) {
      return constant(a, own, bits_of(value));
    });
  }
  // Each number has a value, so those that may guess take the branch that eager does.
  for (const char* name :
       {"guard_int", "guard_float", "guard_bool", "guard_size_oblivious", "int_", "bool_", "pin"})
    node.def(name, [](const Number& a, const nb::args&) { return plain(a.kind, a.pin()); });
  // These two name the branch that is right for any data.
  for (const bool general : {false, true}) {
    node.def(general ? "guard_or_true" : "guard_or_false",
             [general](const Number& a, const nb::args&) {
               return is_open(a) ? general : a.pin() != 0;
             });
  }
  node.def("expect_true", [](const Number& a, const nb::args&) {
    if (a.whole->hint == 0 || !a.following->is_on()) return a.pin() != 0;
    for (const Condition& reason : a.reasons) a.following->symbols().require(reason);
    return true;
  });
  node.def("is_open", is_open);
  node.def("statically_known_true",
           [](const Number& a, const nb::args&) { return is_constant(a) && a.whole->hint != 0; });
  node.def("maybe_as_int", [](const Number& a) {
    return a.kind == Kind::kInt ? a.expr().constant() : std::nullopt;
  });
  node.def_prop_ro("hint", [](const Number& a) { return plain(a.kind, a.whole->hint); });
  node.def("is_constant", is_constant);
  node.def("is_symbolic", [](const Number& a) { return !is_constant(a); });
  // PyTorch leaves out some shortcuts for a number that has none.
  node.def("has_hint", [](const Number& a) {
    const Condition is_as_now = capture::equal(a.whole, a.whole.context().constant(a.whole->hint));
    return !is_open(a) && !(a.following->is_on() && a.following->symbols().is_open(is_as_now));
  });
  node.def("is_nested_int", [](const Number&) { return false; });
  node.def("clone", [](const Number& a) { return a; });
  for (const char* name : {"str", "_graph_repr"})
    node.def(name, [](const Number& a) { return cat(a.expr()); });
}

// Each an int, or a node.
nb::tuple parts_of(const SymbolicGeometry& own) {
  const auto number = [&](Expr e) {
    e = own.following->symbols().known(e);
    return e.constant() ? nb::int_(e->value) : nb::cast(Number{own.following, Kind::kInt, e});
  };
  nb::list sizes;
  nb::list strides;
  for (const Expr size : own.geometry.sizes) sizes.append(number(size));
  for (const Expr stride : own.geometry.strides) strides.append(number(stride));
  return nb::make_tuple(sizes, strides, number(own.geometry.offset));
}

// `sizes` has a node for each that varies. A stride that varies, and does not follow from them,
// gets a symbol, which leaves the dimensions apart.
SymbolicGeometry given_tensor(const std::shared_ptr<Following>& following, const nb::list& sizes,
                              const std::vector<int64_t>& strides, int64_t offset,
                              const std::vector<bool>& varying_strides) {
  capture::Symbols& symbols = following->symbols();
  sym::Context& context = symbols.context();
  Shape own;
  for (const nb::handle size : sizes) {
    own.push_back(nb::isinstance<Number>(size) ? nb::cast<const Number&>(size).whole
                                               : context.constant(nb::cast<int64_t>(size)));
  }
  const capture::Geometry example =
      capture::Geometry{{own, context.constants(strides), context.constant(offset)}}.example();
  const capture::Geometry geometry = with_sizes(example, own, [&](int dim, Expr least) {
    const Expr stride = varying_strides[dim]
                            ? symbols.new_size(capture::Symbol::Source::kCaller, strides[dim])
                            : example.strides[dim];
    if (least && !symbols.decide(capture::at_most(least, stride))) {
      symbols.pin(least);
      symbols.pin(stride);
    }
    return stride;
  });
  for (int dim = 0; dim < geometry.rank(); ++dim) {
    symbols.add_given(geometry.sizes[dim]);
    symbols.add_given(geometry.strides[dim]);
  }
  return {following, geometry};
}

}  // namespace

void bind_symbolic_numbers(nb::module_& module) {
  using Source = capture::Symbol::Source;
  using Held = const std::shared_ptr<Following>&;
  nb::class_<Number> node(module, "Number");
  bind_arithmetic(node);
  bind_logic(node);
  bind_questions(node);
  nb::class_<SymbolicGeometry>(module, "Geometry")
      .def("parts", parts_of)
      .def("like", [](const SymbolicGeometry& self, const std::vector<int64_t>& strides) {
        // The same sizes, in the order of a tensor that has these strides and no gaps.
        sym::Context& context = self.geometry.context();
        const capture::Geometry dense{
            {self.geometry.sizes, context.constants(strides), context.constant(0)}};
        return SymbolicGeometry{self.following,
                                with_sizes(dense.example(), dense.sizes,
                                           [&](int dim, Expr) { return dense.strides[dim]; })};
      });
  nb::class_<Following>(module, "Following")
      .def("start", [](Following& self) { self.thread = PyThread_get_thread_ident(); })
      .def("stop", [](Following& self) { self.thread = 0; })
      .def("hold_for_any_data", [](Following& self) { self.symbols().hold_for_any_data(); })
      .def_prop_ro("needs_larger_example",
                   [](Following& self) { return self.symbols().needs_larger_example(); })
      .def_prop_ro("refusal", [](Following& self) { return self.symbols().refusal(); })
      .def_ro("has_strayed", &Following::has_strayed)
      .def_prop_ro("pinned_count", [](Following& self) { return self.symbols().pinned_count(); })
      .def("given_size",
           [](Held self, int64_t value) {
             return Number{self, Kind::kInt, self->symbols().new_size(Source::kCaller, value)};
           })
      .def("given_number",
           [](Held self, nb::handle value) {
             capture::Symbols& symbols = self->symbols();
             const bool is_float = nb::isinstance<nb::float_>(value);
             const Expr e = is_float ? symbols.new_float(Source::kCaller, bits_of(value))
                                     : symbols.new_integer(Source::kCaller, bits_of(value));
             symbols.add_given(e);
             return Number{self, is_float ? Kind::kFloat : Kind::kInt, e};
           })
      .def("given_tensor", given_tensor);
}

}  // namespace kiln::python
