#include "aten/importer.h"

#include <algorithm>

#include "aten/lowering.h"
#include "base/error.h"

namespace kiln::aten {
namespace {

using ir::Node;
using ir::Prim;
using ir::Unsupported;
using Kind = Argument::Kind;

Argument integer(Expr e) { return {.kind = Kind::kInt, .expr = e}; }

}  // namespace

int Importer::add_owner(ir::Value value, const Layout& layout, bool is_in_memory) {
  storages_.push_back({value, layout, is_in_memory ? value : nullptr});
  tensors_.push_back({value, layout, &storages_.back()});
  return static_cast<int>(tensors_.size()) - 1;
}

int Importer::add_view(int base, ir::Value value, const Layout& layout) {
  tensors_.push_back({value, layout, tensors_[base].storage});
  return static_cast<int>(tensors_.size()) - 1;
}

int Importer::add_input(const TensorType& type, bool stable) {
  Node node = external(Prim::kInput, type, input_count_++);
  node.stable = stable;
  const bool is_as_in_eager = same_strides(node.shape, *node.strides, type.layout.strides);
  if (is_as_in_eager) node.strides = type.layout.strides;
  return add_owner(graph_.add(std::move(node)), type.layout, is_as_in_eager);
}

Term Importer::storage(int handle, bool needs_true_offset) const {
  const auto& [value, layout, in_memory, from_pytorch] = *tensors_[handle].storage;
  if (!is_dense(layout.sizes, layout.strides) || (needs_true_offset && value->is_external())) {
    throw Unsupported{"it may reach parts of a storage that the graph does not see"};
  }
  return ir::reshape(ir::permute(value, memory_order(layout.strides)), {element_count(value)});
}

Argument Importer::in_memory(int handle, bool shares_memory) {
  const Tensor& tensor = tensors_[handle];
  Storage& storage = *tensor.storage;
  if (storage.in_memory == nullptr) {
    storage.in_memory = ir::copy(storage.source(), storage.layout.strides, false);
  }
  if (shares_memory && storage.in_memory->prim == Prim::kCopy) storage.in_memory->fresh = true;
  Argument argument{.kind = Kind::kTensor, .number = storage.in_memory->id};
  if (tensor.layout != storage.layout || storage.in_memory->prim == Prim::kCopy) {
    argument.layout = tensor.layout;
    argument.layout->offset = tensor.layout.offset - storage.layout.offset;
  }
  return argument;
}

void Importer::place_arguments(std::vector<Argument>& arguments, bool shares_memory) {
  for_each_leaf(arguments, [&](Argument& argument) {
    if (argument.kind == Kind::kTensor) argument = in_memory(argument.number, shares_memory);
  });
}

std::vector<int> Importer::fall_back(Call call, const ResultTypes& results, bool shares_memory) {
  registry().describe(call);
  place_arguments(call.arguments, shares_memory);
  const std::vector<ir::Value> values = emit_call(std::move(call), results);
  std::vector<int> handles(values.size(), -1);
  for (size_t k = 0; k < values.size(); ++k) {
    const auto& type = results[k];
    if (!type) continue;
    values[k]->fresh = true;
    handles[k] = add_owner(values[k], type->layout, true);
  }
  return handles;
}

void Importer::require_kernels(const Call& call, std::span<const std::optional<TensorType>> results,
                               bool is_view) const {
  for_each_leaf(call.arguments, [&](const Argument& argument) {
    if (argument.kind == Kind::kTensor && value(argument.number)->dtype == DType::kOpaque) {
      throw Unsupported{"Kiln has no kernels for an operand's type or device"};
    }
  });
  for (const auto& type : results) {
    if (!type) continue;
    if (type->dtype == DType::kOpaque)
      throw Unsupported{"Kiln has no kernels for the result's type or device"};
    const Layout& layout = type->layout;
    const bool is_plain = layout.offset.is(0) && is_non_overlapping(layout.sizes, layout.strides);
    if (!is_view && !is_plain) throw Unsupported{"the result has an unusual layout"};
  }
}

std::vector<int> Importer::lower(const Lowering& lowering, const Call& call,
                                 const ResultTypes& results) {
  const size_t checked = lowering.has_side_results ? 1 : results.size();
  require_kernels(call, std::span(results).first(checked), lowering.is_view);
  const Args args(*this, call, results);
  if (lowering.describe) return add_heavy(lowering.describe(args), call, results);
  const Results values = lowering.build(args);
  KILN_CHECK(values.size() == results.size(), call.name, " was lowered to ", values.size(),
             " results");
  std::vector<int> handles(values.size(), -1);
  for (size_t k = 0; k < values.size(); ++k) {
    const auto& type = results[k];
    if (!type || values[k] == nullptr) continue;
    if (lowering.is_view) {
      handles[k] = add_view(call.arguments[0].number, conform(values[k], *type), type->layout);
    } else {
      handles[k] = add_owner(conform(values[k], *type), type->layout, false);
    }
  }
  return handles;
}

std::vector<int> Importer::add_heavy(const Node& description, Call call,
                                     const ResultTypes& results) {
  registry().describe(call);
  // Selection may not need these copies, so no later call is made to share them.
  for_each_leaf(call.arguments, [&](Argument& argument) {
    if (argument.kind != Kind::kTensor) return;
    Storage& storage = *tensors_[argument.number].storage;
    const ir::Value known = storage.in_memory;
    argument = in_memory(argument.number, false);
    storage.in_memory = known;
  });
  std::vector<int> handles(results.size(), -1);
  for (const ir::Value result : emit_call(std::move(call), results)) {
    if (result == nullptr) continue;
    const Layout& layout = results[result->number]->layout;
    if (result->dtype == DType::kOpaque) {
      handles[result->number] = add_owner(result, layout, true);
      continue;
    }
    Node heavy = description;
    heavy.dtype = result->dtype;
    heavy.device = result->device;
    heavy.shape = result->shape;
    heavy.operands.insert(heavy.operands.begin(), result);
    handles[result->number] = add_owner(graph_.add(std::move(heavy)), layout, false);
    storages_.back().from_pytorch = result;
  }
  return handles;
}

bool Importer::add_write(const Call& call) {
  if (call.name != "aten.copy_.default" || call.arguments[1].kind != Kind::kTensor) return false;
  const ir::Value input = value(call.arguments[0].number);
  const ir::Value source = value(call.arguments[1].number);
  if (input->prim != Prim::kInput || input->dtype == DType::kOpaque ||
      source->dtype == DType::kOpaque || input->device != source->device ||
      input->shape != source->shape || !is_non_overlapping(input->shape, *input->strides) ||
      !mutations_.empty() ||
      std::ranges::count(writes_, input, &std::pair<ir::Value, ir::Value>::first) != 0) {
    return false;
  }
  // The copy keeps what the new value reads apart from the writes; fusion removes it where it can.
  writes_.emplace_back(input, ir::copy(ir::cast(source, input->dtype), std::nullopt, true));
  return true;
}

void Importer::read_number(int handle, Expr size, bool may_miss) {
  emit_call({.name = std::string(builtin::kRead),
             .arguments = {in_memory(handle, false)},
             .has_effect = true,
             .borrows = true,
             .checks = may_miss},
            {TensorType{.number = size}});
}

// Ops on Python numbers, and checks that tracing has already made.
bool Importer::add_scalar_step(Call& call, const ResultTypes& results) {
  if (call.name == "aten._assert_tensor_metadata.default") return true;
  if (call.name == "aten._assert_scalar.default" && call.arguments[0].expr) {
    emit_call({.name = std::string(builtin::kAssert),
               .arguments = std::move(call.arguments),
               .has_effect = true},
              {});
    return true;
  }
  if (call.name != "aten._local_scalar_dense.default" ||
      value(call.arguments[0].number)->dtype == DType::kOpaque)
    return false;
  // Without a type, the number is known already.
  const auto& type = results[0];
  if (type && type->number) read_number(call.arguments[0].number, type->number);
  return !type || type->number;
}

void Importer::add_check(Call call, int64_t bits) {
  const Expr actual = graph_.context().new_size(-sym::kInfinity, sym::kInfinity, 0);
  add_site(call);
  translate(std::move(call), {TensorType{.number = actual}}, false, false);
  expect(actual, graph_.context().constant(bits));
  graph_.set_origin({});
}

void Importer::add_read(Call call, Expr size) {
  add_site(call);
  read_number(call.arguments[0].number, size, size->hi < sym::kInfinity);
  graph_.set_origin({});
}

void Importer::add_arithmetic(Arithmetic op, Expr left, Expr right, Expr result) {
  emit_call({.name = std::string(builtin::kCompute),
             .arguments = {integer(graph_.context().constant(static_cast<int>(op))), integer(left),
                           integer(right)},
             .has_effect = true,
             .checks = true},
            {TensorType{.number = result}});
}

void Importer::expect(Expr actual, Expr wanted) {
  emit_call({.name = std::string(builtin::kExpect),
             .arguments = {integer(actual), integer(wanted)},
             .has_effect = true,
             .checks = true},
            {});
}

void Importer::add_site(const Call& call) {
  graph_.set_origin({call.name, static_cast<int>(sites_->size())});
  std::string operands;
  for_each_leaf(call.arguments, [&](const Argument& argument) {
    if (argument.kind != Kind::kTensor) return;
    const ir::Value operand = tensors_[argument.number].value;
    operands += cat(operands.empty() ? "" : ", ", operand->dtype, '[', join(operand->shape), ']');
  });
  sites_->push_back({call.name, std::move(operands), place_});
}

std::vector<int> Importer::add_call(Call call, const ResultTypes& results, bool shares_memory,
                                    bool may_lower) {
  add_site(call);
  std::vector<int> handles = translate(std::move(call), results, shares_memory, may_lower);
  graph_.set_origin({});
  return handles;
}

std::vector<int> Importer::translate(Call call, const ResultTypes& results, bool shares_memory,
                                     bool may_lower) {
  if (add_scalar_step(call, results)) return std::vector<int>(results.size(), -1);
  const Lowering* lowering = registry().find(call.name);
  std::string& refusal = sites_->back().refusal;
  if (call.mutates) {
    const Argument& target = call.arguments.at(0);
    const bool on_input = target.kind == Kind::kTensor &&
                          tensors_[target.number].storage->value->prim == Prim::kInput;
    if (on_input && results.size() <= 1) {
      std::vector<int> handles(results.size(), target.number);
      if (add_write(call)) return handles;
      // The source may be a view of another input that is about to change.
      if (call.name == "aten.copy_.default" && call.arguments[1].kind == Kind::kTensor) {
        const ir::Value source = value(call.arguments[1].number);
        if (source->dtype != DType::kOpaque && !source->is_external()) {
          call.arguments[1].number = add_owner(
              source,
              {source->shape, contiguous_strides(source->shape), graph_.context().constant(0)},
              false);
        }
      }
      place_arguments(call.arguments, true);
      mutations_.push_back(std::move(call));
      return handles;
    }
    refusal = "it writes to an operand";
  } else if (lowering == nullptr) {
    refusal = "it has no lowering";
  } else if (!may_lower) {
    refusal = "it writes to an operand, pins memory or takes its sizes from data";
  } else if (!lowering->is_view && std::ssize(*sites_) > settings_.lowered_sites) {
    refusal = "lowering is turned off";
  } else {
    try {
      return lower(*lowering, call, results);
    } catch (const Unsupported& unsupported) {
      refusal = unsupported.why;
    }
  }
  return fall_back(std::move(call), results, shares_memory);
}

void Importer::finish(std::vector<Argument> results) {
  place_arguments(results, true);
  for (const auto& [input, source] : std::exchange(writes_, {}))
    graph_.add(ir::derived(Prim::kWrite, input, {input, source}));
  for (Call& mutation : std::exchange(mutations_, {})) emit_call(std::move(mutation), {});
  emit_call({.arguments = std::move(results)}, {});
}

}  // namespace kiln::aten
