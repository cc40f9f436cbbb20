// The `_foreach_` ops that optimizers use: another op's lowering, once for each item of the lists.
#include "aten/lowering.h"

namespace kiln::aten {
namespace {

Results for_each_item(const Args& a, const std::string& single) {
  const Lowering& lowering = *registry().find(single);
  Results results;
  for (size_t k = 0; k < a.result_count(); ++k) {
    Call call{.name = single};
    for (const Argument& argument : a.call().arguments) {
      call.arguments.push_back(argument.kind == Argument::Kind::kList ? argument.items.at(k)
                                                                      : argument);
    }
    const ResultTypes type{a.result(k)};
    results.push_back(lowering.build(Args(a.importer(), call, type))[0]);
  }
  return results;
}

void add(Registry& ops, std::string_view name, std::initializer_list<std::string_view> overloads,
         std::string_view single) {
  for (const std::string_view overload : overloads) {
    ops.add(cat("_foreach_", name, '.', overload),
            [full = cat("aten.", single)](const Args& a) { return for_each_item(a, full); });
  }
}

}  // namespace

void add_foreach(Registry& ops) {
  for (const char* name :
       {"abs",   "acos", "asin", "atan",  "ceil",       "clone", "copy",   "cos",     "cosh",
        "erf",   "erfc", "exp",  "expm1", "floor",      "frac",  "lgamma", "log",     "log10",
        "log1p", "log2", "max",  "neg",   "reciprocal", "round", "rsqrt",  "sigmoid", "sign",
        "sin",   "sinh", "sqrt", "tan",   "tanh",       "trunc", "zero"}) {
    add(ops, name, {"default"}, cat(name, ".default"));
  }
  for (const char* name : {"add", "mul", "div"})
    add(ops, name, {"Scalar", "List", "ScalarList", "Tensor"}, cat(name, ".Tensor"));
  for (const char* name : {"sub", "lerp", "clamp_min", "clamp_max"})
    add(ops, name, {"Scalar", "List", "ScalarList"}, cat(name, ".Tensor"));
  for (const char* name : {"maximum", "minimum"})
    add(ops, name, {"Scalar", "List", "ScalarList"}, cat(name, ".default"));
  for (const char* name : {"addcmul", "addcdiv"})
    add(ops, name, {"Scalar", "ScalarList"}, cat(name, ".default"));
  add(ops, "pow", {"Scalar", "List", "ScalarList", "ScalarAndTensor"}, "pow.Tensor_Tensor");
  add(ops, "norm", {"Scalar"}, "linalg_vector_norm.default");
}

}  // namespace kiln::aten
