// The printed form of a call: `"aten.mm.out" borrows (#0 [4][1] + 0, int 2, [none])`.
#include "runtime/call.h"

#include "base/text.h"

namespace kiln {
namespace {

using Kind = Argument::Kind;

constexpr std::array<Flag<Call>, 6> kFlags{{{"has_effect", &Call::has_effect},
                                            {"mutates", &Call::mutates},
                                            {"borrows", &Call::borrows},
                                            {"writes_out", &Call::writes_out},
                                            {"checks", &Call::checks},
                                            {"waits", &Call::waits}}};

struct ScalarKind {
  std::string_view name;
  Kind kind;
};

constexpr std::array<ScalarKind, 3> kScalarKinds{
    {{"bool", Kind::kBool}, {"int", Kind::kInt}, {"float_bits", Kind::kFloat}}};

std::string print(const Argument& argument) {
  for (const auto& [name, kind] : kScalarKinds) {
    if (kind == argument.kind) return cat(name, ' ', argument.expr);
  }
  switch (argument.kind) {
    case Kind::kString:
      return quoted(argument.text);
    case Kind::kList:
      return cat('[', join(argument.items, ", ", print), ']');
    case Kind::kTensor:
      return cat('#', argument.number, argument.layout ? cat(' ', *argument.layout) : "");
    case Kind::kObject:
      return cat("object ", argument.number);
    default:
      return "none";
  }
}

Argument parse_argument(Scanner& in, sym::Context& context) {
  Argument argument;
  for (const auto& [name, kind] : kScalarKinds) {
    if (in.accept(name)) return {.kind = kind, .expr = sym::parse(in, context)};
  }
  if (in.peek() == '"') return {.kind = Kind::kString, .text = in.string_literal()};
  if (in.accept("object")) return {.kind = Kind::kObject, .number = static_cast<int>(in.integer())};
  if (in.peek() == '[') {
    argument.kind = Kind::kList;
    in.list("[", "]", [&] { argument.items.push_back(parse_argument(in, context)); });
  } else if (in.accept("#")) {
    argument = {.kind = Kind::kTensor, .number = static_cast<int>(in.integer())};
    if (in.peek() != '[') return argument;
    Layout& layout = argument.layout.emplace();
    in.list("[", "]", [&] { layout.sizes.push_back(sym::parse(in, context)); });
    in.list("[", "]", [&] { layout.strides.push_back(sym::parse(in, context)); });
    in.expect("+");
    layout.offset = sym::parse(in, context);
  } else {
    in.expect("none");
  }
  return argument;
}

}  // namespace

void append(std::string& out, const Call& call) {
  out += quoted(call.name);
  if (call.function >= 0) out += cat(" function ", call.function);
  if (call.live_results != Call::kAllResults) out += cat(" live_results ", call.live_results);
  out += print_flags(call, kFlags);
  out += cat(" (", join(call.arguments, ", ", print), ')');
}

Call parse_call(Scanner& in, sym::Context& context) {
  Call call{.name = in.string_literal()};
  if (in.accept("function")) call.function = static_cast<int>(in.integer());
  if (in.accept("live_results")) call.live_results = static_cast<int>(in.integer());
  in.flags(call, kFlags);
  in.list("(", ")", [&] { call.arguments.push_back(parse_argument(in, context)); });
  return call;
}

}  // namespace kiln
