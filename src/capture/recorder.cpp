#include "capture/recorder.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "aten/blocks.h"

namespace kiln::capture {
namespace {

Geometry shifted(Geometry geometry, int64_t shift) {
  if (shift != 0) geometry.offset = geometry.offset - shift;
  return geometry;
}

bool has_symbols(const Operation& operation) {
  bool has_any = std::ranges::any_of(
      operation.operands, [](const Sighting& operand) { return !operand.geometry.is_constant(); });
  for_each_leaf(operation.call.arguments, [&](const Argument& argument) {
    has_any |= argument.expr && !argument.expr.constant();
  });
  return has_any;
}

Shaping shaping_of(const Operation& operation) {
  Shaping shaping{.call = operation.call,
                  .is_pointwise = operation.is_pointwise,
                  .has_sizes_from_data = operation.has_sizes_from_data,
                  .oracle = operation.oracle};
  for (const Sighting& operand : operation.operands) {
    if (operand.dtype == DType::kBool || operand.dtype == DType::kU8)
      shaping.masks.insert(static_cast<int>(shaping.operands.size()));
    shaping.operands.push_back(operand.geometry);
  }
  return shaping;
}

Geometries examples_of(const Operation& operation) {
  Geometries examples;
  for (const auto& result : operation.results)
    examples.push_back(result ? std::optional(result->geometry.example()) : std::nullopt);
  return examples;
}

void take_geometries(Operation& operation, const Geometries& geometries) {
  for (size_t k = 0; k < operation.results.size(); ++k) {
    auto& result = operation.results[k];
    const auto& geometry = geometries[k];
    if (result && geometry) result->geometry = *geometry;
  }
}

}  // namespace

int Recorder::new_storage(const Sighting& tensor, Provenance provenance, int number, int step,
                          bool varies) {
  const int version = static_cast<int>(trace_->versions.size());
  trace_->versions.push_back(
      {static_cast<int>(trace_->storages.size()), tensor.geometry, step, varies});
  trace_->storages.push_back({provenance, number, tensor.dtype, tensor.device, version});
  return version;
}

Recorder::Record& Recorder::remember(const Sighting& tensor, int version) {
  std::vector<Record>& records = records_[tensor.storage];
  // An empty storage that has been resized is a new one.
  std::erase_if(records,
                [&](const Record& old) { return trace_->versions[old.version].layout.is_empty(); });
  return records.emplace_back(tensor.reading, version);
}

Recorder::Record* Recorder::find(const Sighting& tensor) {
  const auto found = records_.find(tensor.storage);
  if (found == records_.end()) return nullptr;
  for (Record& record : found->second) {
    const Provenance provenance = trace_->storage_of(record.version).provenance;
    if (record.reading == tensor.reading &&
        (provenance == Provenance::kInput || provenance == Provenance::kUnknown ||
         contains(trace_->versions[record.version].layout, tensor.geometry)))
      return &record;
  }
  return nullptr;
}

void Recorder::add_input(const Sighting& tensor, bool is_stable) {
  Record* record = find(tensor);
  if (record == nullptr) {
    if (records_.contains(tensor.storage))
      throw Refusal("two of its inputs read one storage as different types");
    const int number = static_cast<int>(trace_->inputs.size());
    record = &remember(tensor, new_storage(tensor, Provenance::kInput, number, kNone, true));
    record->shift = tensor.geometry.offset->hint - tensor.misalignment;
    trace_->versions.back().layout = shifted(tensor.geometry, record->shift);
  }
  const Storage& storage = trace_->storage_of(record->version);
  if (storage.provenance != Provenance::kInput)
    throw Refusal("one of its inputs shares memory with a tensor that is not one");
  trace_->inputs.push_back(
      {{storage.first_version, shifted(tensor.geometry, record->shift)}, is_stable});
}

void Recorder::add_outsider(const Sighting& tensor, Provenance provenance, int number) {
  remember(tensor,
           new_storage(tensor, provenance, number, kNone, provenance != Provenance::kLiteral));
}

Window Recorder::read(const Sighting& tensor) {
  const Record* record = find(tensor);
  if (record == nullptr)
    record = &remember(tensor,
                       new_storage(tensor, Provenance::kUnknown, untraced_count_++, kNone, true));
  return {record->version, shifted(tensor.geometry, record->shift)};
}

bool Recorder::give_shapes(Operation& operation) {
  Geometries results = examples_of(operation);
  const size_t own = results.size();
  for (const Sighting& target : operation.targets)
    results.emplace_back(target.geometry.packed().example());
  const bool is_certain = shape_results(symbols(), shaping_of(operation), results, own);
  take_geometries(operation, results);
  for (size_t k = own; k < results.size(); ++k) {
    const Shape& sizes = operation.targets[k - own].geometry.sizes;
    for (size_t dim = 0; is_certain && dim < sizes.size(); ++dim)
      symbols().require(equal(sizes[dim], results[k].value().sizes[dim]));
  }
  return is_certain;
}

void Recorder::add_view(Operation& operation) {
  if (!has_symbols(operation)) return;
  Geometries results = examples_of(operation);
  shape_views(symbols(), shaping_of(operation), results);
  take_geometries(operation, results);
}

void Recorder::follow_blocks(std::string_view op) {
  if (op == aten::kNextBlock || op == aten::kEndBlocks) versions_before_blocks_.pop_back();
  if (op == aten::kNextBlock || aten::begins_blocks(op))
    versions_before_blocks_.push_back(trace_->versions.size());
}

void Recorder::give_symbol(Argument& number) {
  const int64_t bits = number.expr->value;
  if (number.kind == Argument::Kind::kFloat)
    number.expr = symbols().new_float(Symbol::Source::kStep, bits);
  if (number.kind == Argument::Kind::kInt)
    number.expr = symbols().new_integer(Symbol::Source::kStep, bits);
}

bool Recorder::add(Operation& operation) {
  Step step{
      .shares_memory = operation.shares_memory, .may_lower = operation.may_lower, .place = place_};
  const bool is_symbolic = is_following_ && has_symbols(operation);
  bool varies = operation.call.has_effect || is_symbolic;
  for (const Sighting& operand : operation.operands) {
    step.operands.push_back(read(operand));
    varies |= trace_->versions[step.operands.back().version].varies;
  }
  bool has_unknown_sizes = operation.checks_sizes;
  if (auto& outcome = operation.outcome) {
    const bool is_element = operation.call.name == "aten._local_scalar_dense.default" &&
                            operation.operands[0].dtype != DType::kOpaque;
    if (follows_numbers_ && varies && is_element) give_symbol(*outcome);
    step.outcome = outcome->expr.constant();
    if (!step.outcome) step.number = outcome->expr;
    if (step.outcome && varies && symbols().holds_for_any_data())
      symbols().refuse("it decides by the values of a tensor");
  } else if (is_symbolic || (follows_sizes_ && varies && operation.has_sizes_from_data) ||
             (symbols().holds_for_any_data() && operation.checks_sizes && varies)) {
    const size_t known_symbols = symbols().all().size();
    const bool is_certain = give_shapes(operation);
    // Other steps may need the sizes that this one binds, without reading its results.
    operation.call.waits &= symbols().all().size() == known_symbols;
    step.may_lower &= is_certain;
    has_unknown_sizes |= !is_certain && !operation.results.empty();
  }
  step.call = std::move(operation.call);
  const int number = static_cast<int>(trace_->steps.size());
  for (const auto& result : operation.results) {
    const bool is_view =
        result && !step.call.has_effect && !result->geometry.is_empty() && find(*result) != nullptr;
    step.results.push_back(
        result && !is_view ? new_storage(*result, Provenance::kStep, 0, number, varies) : kNone);
    if (step.results.back() != kNone) remember(*result, step.results.back());
  }
  std::vector<Window> replacements;
  for (Sighting target : operation.targets) {
    target.geometry = target.geometry.packed();
    step.results.push_back(new_storage(target, Provenance::kStep, 0, number, varies));
    replacements.push_back({step.results.back(), target.geometry});
  }
  const bool checks = step.call.checks = varies && (has_unknown_sizes || operation.outcome);
  step.call.has_effect |= checks;
  if (step.call.has_effect && !operation.is_optional) needed_steps_.push_back(number);
  follow_blocks(step.call.name);
  trace_->steps.push_back(std::move(step));
  for (size_t k = 0; k < replacements.size(); ++k) overwrite(operation.targets[k], replacements[k]);
  return checks;
}

void Recorder::add_gradient(int number, const Sighting& part) {
  const Window window = read(part);
  const auto [entry, is_first] = gradients_.try_emplace(number, window);
  if (is_first) return;
  for (int dim = 0; dim < window.geometry.rank(); ++dim)
    symbols().decide(equal(window.geometry.sizes[dim], entry->second.geometry.sizes[dim]));
  Sighting total = part;
  total.geometry = entry->second.geometry.packed();
  const int version =
      new_storage(total, Provenance::kStep, 0, static_cast<int>(trace_->steps.size()), true);
  using Kind = Argument::Kind;
  trace_->steps.push_back(
      {.call = {.name = "aten.add.Tensor",
                .arguments = {{.kind = Kind::kTensor, .number = 0},
                              {.kind = Kind::kTensor, .number = 1},
                              {.kind = Kind::kInt, .expr = symbols().context().constant(1)}}},
       .operands = {entry->second, window},
       .results = {version}});
  entry->second = {version, total.geometry};
}

void Recorder::overwrite(const Sighting& target, const Window& source) {
  if (target.geometry.is_empty()) return;
  const Window old = read(target);
  const Provenance provenance = trace_->storage_of(old.version).provenance;
  if (provenance == Provenance::kUnknown) {
    throw Refusal(
        "it writes to a tensor that Kiln cannot trace back to an argument or to its state",
        trace_->storage_of(old.version).number);
  }
  if (!versions_before_blocks_.empty() &&
      std::cmp_less(trace_->storage_of(old.version).first_version, versions_before_blocks_.back()))
    throw Refusal("a branch or a loop writes to a tensor that it has not made");
  if (old.geometry.may_overlap_itself())
    throw Refusal("it writes to a tensor that overlaps itself");
  Version next = trace_->versions[old.version];
  const Condition covers_all = equal(old.geometry.count(), next.layout.count());
  const bool is_whole = provenance != Provenance::kInput && covers_all.is_certain();
  if (is_whole) next.layout = old.geometry;
  next.varies = trace_->versions[source.version].varies || (next.varies && !is_whole);
  next.step = static_cast<int>(trace_->steps.size());
  const int version = find(target)->version = static_cast<int>(trace_->versions.size());
  if (provenance == Provenance::kInput) written_inputs_[next.storage] = version;
  written_.push_back(target.storage);
  trace_->versions.push_back(std::move(next));
  trace_->steps.push_back({.operands = {old, source}, .results = {version}});
}

void Recorder::mark_live(std::vector<int> versions) {
  const auto enliven = [&](Step& step) {
    if (std::exchange(step.is_live, true)) return;
    for (const Window& operand : step.operands) versions.push_back(operand.version);
  };
  for (const int step : std::exchange(needed_steps_, {})) enliven(trace_->steps[step]);
  while (!versions.empty()) {
    const int version = versions.back();
    versions.pop_back();
    const Storage& storage = trace_->storage_of(version);
    if (storage.provenance == Provenance::kUnknown) {
      throw Refusal("it uses a tensor that Kiln cannot trace back to an argument or to its state",
                    storage.number);
    }
    if (const int step = trace_->versions[version].step; step != kNone)
      enliven(trace_->steps[step]);
  }
}

void Recorder::finish_forward(const std::vector<Sighting>& results, std::vector<Argument> numbers) {
  Phase phase{.numbers = std::move(numbers)};
  for (const Sighting& result : results) phase.results.push_back(read(result));
  for (const auto& [storage, version] : std::exchange(written_inputs_, {}))
    phase.writes.push_back({version, trace_->versions[version].layout});
  finish(std::move(phase));
}

std::vector<int> Recorder::finish_backward() {
  if (!written_inputs_.empty()) throw Refusal("its backward pass writes to an input");
  Phase phase;
  std::vector<int> numbers;
  for (const auto& [number, gradient] : gradients_) {
    numbers.push_back(number);
    phase.results.push_back(gradient);
  }
  finish(std::move(phase));
  return numbers;
}

void Recorder::finish(Phase phase) {
  if (!symbols().refusal().empty()) throw Refusal(symbols().refusal());
  // Each reading has values of its own, so a write through one would not reach the others.
  if (std::ranges::any_of(written_, [&](int64_t storage) { return records_[storage].size() > 1; }))
    throw Refusal("it writes to memory that it also reads as another type");
  std::vector<int> needed;
  for (const auto* windows : {&phase.results, &phase.writes}) {
    for (const Window& window : *windows) needed.push_back(window.version);
  }
  mark_live(std::move(needed));
  phase.steps_end = static_cast<int>(trace_->steps.size());
  phase.versions_end = static_cast<int>(trace_->versions.size());
  phase.symbols_end = static_cast<int>(symbols().all().size());
  phase.conditions_end = static_cast<int>(symbols().conditions().size());
  trace_->phases.push_back(std::move(phase));
}

std::set<int> Recorder::inputs_behind(const std::vector<Sighting>& tensors) {
  std::vector<int> pending;
  pending.reserve(tensors.size());
  for (const Sighting& tensor : tensors) pending.push_back(read(tensor).version);
  std::vector<bool> is_seen(trace_->steps.size());
  std::set<int> inputs;
  while (!pending.empty()) {
    const Version& version = trace_->versions[pending.back()];
    pending.pop_back();
    const Storage& storage = trace_->storages[version.storage];
    if (storage.provenance == Provenance::kInput) inputs.insert(storage.number);
    if (storage.provenance == Provenance::kUnknown) inputs.insert(kNone);
    if (version.step == kNone || is_seen[version.step]) continue;
    is_seen[version.step] = true;
    for (const Window& operand : trace_->steps[version.step].operands)
      pending.push_back(operand.version);
  }
  return inputs;
}

std::optional<int> Recorder::input_under(const Sighting& tensor) {
  const Record* record = find(tensor);
  if (record == nullptr) return std::nullopt;
  const Storage& storage = trace_->storage_of(record->version);
  return storage.provenance == Provenance::kInput ? std::optional(storage.number) : std::nullopt;
}

}  // namespace kiln::capture
