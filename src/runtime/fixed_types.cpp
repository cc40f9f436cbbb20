#include "runtime/fixed_types.h"

#include <algorithm>
#include <map>

namespace kiln {

std::optional<FixedTypes::Type> FixedTypes::type_of(const Buffer& buffer) {
  const auto is_fixed = [](Expr e) { return e->kind == sym::Kind::kConst; };
  if (!buffer.is_addressed || buffer.is_written || buffer.number ||
      !std::ranges::all_of(buffer.sizes, is_fixed) ||
      !std::ranges::all_of(buffer.strides, is_fixed))
    return std::nullopt;
  Type type{buffer.dtype, buffer.device};
  for (const Expr size : buffer.sizes) type.sizes.push_back(size->value);
  for (const Expr stride : buffer.strides) type.strides.push_back(stride->value);
  return type;
}

FixedTypes::FixedTypes(const Program& program) : kinds_(program.arguments.size(), -1) {
  std::map<Type, int> known;
  for (size_t k = 0; k < kinds_.size(); ++k) {
    const std::optional<Type> type = type_of(program.buffers[program.arguments[k]]);
    if (!type) continue;
    const auto [entry, is_new] = known.try_emplace(*type, static_cast<int>(types_.size()));
    if (is_new) types_.push_back(*type);
    kinds_[k] = entry->second;
  }
}

bool FixedTypes::fits(size_t argument, const TensorInfo& tensor) const {
  const Type& type = types_[kinds_[argument]];
  return tensor.dtype == type.dtype && tensor.device == type.device &&
         std::ranges::equal(tensor.sizes, type.sizes) &&
         std::ranges::equal(tensor.strides, type.strides) && tensor.data != nullptr &&
         reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0;
}

}  // namespace kiln
