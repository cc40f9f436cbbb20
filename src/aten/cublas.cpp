#include "aten/cublas.h"

#include <algorithm>
#include <bit>

#include "runtime/gpu_products.h"

namespace kiln::aten {
namespace {

// Only a product with few tiles is worth splitting along its depth, which takes room. Where sizes
// vary, scratch memory is rounded up and so costs more, and a shallow product does without.
Argument workspace(const Args& a, const Shape& result, Expr depth) {
  constexpr int64_t kMebibyte = 1 << 20;
  constexpr int64_t kBytesForEachElement = 32;
  constexpr int64_t kShallowestSplit = 512;
  const Expr count = element_count(a.context(), result);
  const bool may_split =
      count->hint <= 4 * kMebibyte && (count.constant() || depth->hi >= kShallowestSplit);
  const int64_t wanted = may_split ? count->hint * kBytesForEachElement : 0;
  const Shape shape{a.number(std::clamp<int64_t>(wanted / kMebibyte, 1, 32) * kMebibyte)};
  const ir::Value memory = a.importer().graph().add({.prim = ir::Prim::kEmpty,
                                                     .dtype = DType::kU8,
                                                     .device = a.device(),
                                                     .shape = shape,
                                                     .strides = contiguous_strides(shape)});
  return {.kind = Argument::Kind::kTensor, .number = memory->id};
}

}  // namespace

bool has_cublas(const Args& a) {
  return a.device().is_cuda() && math_type(a.dtype()) == DType::kF32 && GpuProducts::is_available();
}

Call cublas_call(const Args& a, CublasOperands operands, const Shape& result) {
  const auto real = [&](double value) {
    return Argument{.kind = Argument::Kind::kFloat,
                    .expr = a.number(std::bit_cast<int64_t>(value))};
  };
  const bool uses_tf32 = a.dtype() == DType::kF32 && a.settings().allows_tf32;
  const Argument& left = operands.left;
  const Expr depth =
      (left.layout ? left.layout->sizes : a.importer().graph().nodes()[left.number]->shape).back();
  return {.name = std::string(builtin::kProduct),
          .arguments = {std::move(operands.left),
                        std::move(operands.right),
                        std::move(operands.addend),
                        workspace(a, result, depth),
                        real(operands.alpha),
                        real(operands.beta),
                        {.kind = Argument::Kind::kBool, .expr = a.number(uses_tf32 ? 1 : 0)}},
          .borrows = true,
          .writes_out = true};
}

}  // namespace kiln::aten
