#include "capture/import.h"

#include <algorithm>
#include <set>

#include "capture/late_numbers.h"
#include "capture/overwrite.h"
#include "ir/decoding.h"

namespace kiln::capture {
namespace {

using Kind = Argument::Kind;

Argument tensor_argument(int handle) { return {.kind = Kind::kTensor, .number = handle}; }

Solution solve(std::span<const Recorded> traces, aten::Importer& importer, bool may_limit) {
  std::vector<const Trace*> all;
  for (const Recorded& own : traces) all.push_back(own.trace.get());
  const bool limits_tensors = std::ranges::any_of(all[0]->storages, [&](const Storage& storage) {
    return importer.settings().rules_for(storage.device).prefers_32_bit_indices;
  });
  return {all, importer.graph().shared_context(), may_limit && limits_tensors};
}

class TraceImporter {
 public:
  TraceImporter(std::span<const Recorded> traces, aten::Importer& importer, bool owns_results)
      : traces_(traces),
        importer_(importer),
        owns_results_(owns_results),
        solution_(solve(traces, importer, !owns_results)),
        numbers_(solution_, importer) {}

  Imported run() {
    const Trace& first = *traces_[0].trace;
    const Phase& forward = first.phases[0];
    survey();
    for (const Expr size : solution_.arguments()) {
      importer_.add_input({.number = size}, false);
      result_.feeds.push_back({Provenance::kNumber, 0, static_cast<int>(size->value)});
    }
    owners_.resize(forward.versions_end);
    for (int version = 0; version < forward.versions_end; ++version) add_outsider(version);
    for (int step = 0; step < forward.steps_end; ++step) add_step(first.steps[step]);
    finish_forward(forward);
    for (; current_ < std::ssize(traces_); ++current_) {
      if (trace().phases.size() < 2 || traces_[current_].skips_backward) continue;
      const Phase& backward = trace().phases[1];
      owners_.resize(forward.versions_end);
      owners_.resize(backward.versions_end);
      for (int version = forward.versions_end; version < backward.versions_end; ++version)
        add_outsider(version);
      for (int step = forward.steps_end; step < backward.steps_end; ++step)
        add_step(trace().steps[step]);
      finish_backward(backward);
    }
    if (!owns_results_) bound_decoded_rows();
    result_.domain = std::move(solution_.domain());
    return std::move(result_);
  }

 private:
  // The importer's tensor that holds all of a version.
  struct Owner {
    int handle = kNone;
    Geometry layout;
    std::vector<std::pair<Geometry, int>> windows;
  };

  const Trace& trace() const { return *traces_[current_].trace; }

  // All geometries below are in the program's terms, except those that the traces hold.
  Geometry translate(const Geometry& geometry, int trace) {
    return geometry.map([&](Expr e) { return solution_.translate(trace, e); });
  }
  Geometry layout_of(int version) { return translate(trace().versions[version].layout, current_); }

  Exprs locate_in(const Geometry& base, const Geometry& window) {
    return locate(base, window, [&](const Condition& condition) {
      const bool pins = condition.relation == Condition::Relation::kZero;
      if (pins && trace().symbols.holds_for_any_data() && !solution_.is_given(condition.expr))
        throw Refusal("it takes a view that holds only for one value of a size from data");
      numbers_.assume(condition);
    });
  }

  int64_t pin(Expr e) {
    numbers_.assume(equal(e, e.context().constant(e->hint)));
    return e->hint;
  }

  void bound_decoded_rows() {
    for (const auto& node : importer_.graph().nodes()) {
      const bool is_product =
          node->heavy == ir::Heavy::kMatrixProduct || node->heavy == ir::Heavy::kQuantizedProduct;
      if (node->prim != ir::Prim::kHeavy || !is_product) continue;
      const Expr rows = node->shape.end()[-2];
      if (rows.constant() || !solution_.is_given(rows) ||
          !ir::find_decoding(ir::operand_in_role(*node, ir::Role::kRight)))
        continue;
      for (const int64_t limit : importer_.settings().rules_for(node->device).decoded_row_limits) {
        const Condition is_below = at_most(rows, rows.context().constant(limit));
        numbers_.assume(is_below.holds() ? is_below : is_below.negated());
      }
    }
  }

  // Finds which steps of the forward phase any trace needs, and the windows on each input.
  void survey() {
    const Phase& forward = trace().phases[0];
    is_live_.resize(forward.steps_end);
    for (int number = 0; number < std::ssize(traces_); ++number) {
      const Trace* own = traces_[number].trace.get();
      const auto note = [&](const Window& window, bool is_backward) {
        const int storage = own->versions[window.version].storage;
        if (own->storages[storage].first_version >= forward.versions_end) return;
        if (own->storages[storage].provenance == Provenance::kInput)
          input_windows_[storage].push_back(translate(window.geometry, number));
        if (is_backward) saved_by_eager_.insert(storage);
      };
      for (int k = 0; k < own->phases.back().steps_end; ++k) {
        if (!own->steps[k].is_live) continue;
        if (k < forward.steps_end) is_live_[k] = true;
        for (const Window& operand : own->steps[k].operands) note(operand, k >= forward.steps_end);
      }
      for (const Phase& phase : own->phases) {
        for (const Window& result : phase.results) note(result, false);
      }
    }
  }

  aten::TensorType type_of(int version, const Geometry& layout) const {
    const Storage& storage = trace().storage_of(version);
    return {storage.dtype, storage.device, layout};
  }

  // An input serves as it is if all windows lie within it. Otherwise a flat span of storage does.
  Geometry choose_input_layout(int storage, Feed& feed) {
    Geometry own = translate(trace().inputs[feed.number].window.geometry, current_);
    const std::vector<Geometry>& windows = input_windows_.at(storage);
    const auto is_inside = [&](const Geometry& window) { return contains(own, window); };
    if (std::ranges::all_of(windows, is_inside) && !(feed.is_written && own.may_overlap_itself()))
      return own;
    int64_t begin = pin(own.offset);
    int64_t end = pin(own.end());
    const auto cover = [&](const Geometry& window) {
      if (window.is_empty()) return;
      begin = std::min(begin, window.offset->hint);
      end = std::max(end, window.end()->hint);
    };
    for (const Input& input : trace().inputs) {
      if (trace().versions[input.window.version].storage != storage) continue;
      const Geometry other = translate(input.window.geometry, current_);
      pin(other.end());
      cover(other);
    }
    const int64_t given = end - begin;
    std::ranges::for_each(windows, cover);
    feed.span = {end - begin, begin - own.offset->hint};
    feed.reaches_outside = end - begin > given;
    sym::Context& context = own.context();
    return {{{context.constant(end - begin)}, {context.constant(1)}, context.constant(begin)}};
  }

  void add_outsider(int version) {
    const int id = trace().versions[version].storage;
    const Storage& storage = trace().storages[id];
    const bool is_input = storage.provenance == Provenance::kInput;
    if (storage.provenance == Provenance::kStep || storage.provenance == Provenance::kUnknown ||
        storage.first_version != version || (is_input && !input_windows_.contains(id)))
      return;
    Feed feed{storage.provenance, current_, storage.number};
    feed.is_written =
        is_input && std::ranges::any_of(trace().phases[0].writes, [&](const Window& w) {
          return trace().versions[w.version].storage == id;
        });
    const Geometry layout = is_input ? choose_input_layout(id, feed) : layout_of(version);
    const bool is_stable = is_input ? trace().inputs[storage.number].is_stable
                                    : storage.provenance == Provenance::kLiteral;
    const int handle = importer_.add_input(type_of(version, layout), is_stable);
    owners_[version] = {handle, layout};
    if (feed.is_written || (is_input && !is_stable && !saved_by_eager_.contains(id)))
      importer_.value(handle)->may_change = true;
    result_.feeds.push_back(feed);
  }

  int handle_of(const Window& window) {
    return handle_of(window.version, translate(window.geometry, current_));
  }

  int handle_of(int version, const Geometry& geometry) {
    Owner& owner = owners_[version];
    if (geometry == owner.layout) return owner.handle;
    for (const auto& [known, handle] : owner.windows) {
      if (known == geometry) return handle;
    }
    ir::Term value = importer_.value(owner.handle);
    if (value->dtype != DType::kOpaque) {
      value = geometry.is_empty()
                  ? ir::constant(importer_.graph(), value->dtype, value->device, {}, geometry.sizes)
                  : ir::view(value, geometry.sizes, locate_in(owner.layout, geometry));
    }
    return owner.windows.emplace_back(geometry, importer_.add_view(owner.handle, value, geometry))
        .second;
  }

  void add_write(const Step& step) {
    const Geometry window = translate(step.operands[0].geometry, current_);
    const Owner& old = owners_[step.operands[0].version];
    const int source = handle_of(step.operands[1]);
    const ir::Term part = importer_.value(source);
    const Layout& layout = window;
    Owner& next = owners_[step.results[0]];
    if (part->dtype == DType::kOpaque) {
      if (window.count() != old.layout.count() || part->shape != layout.sizes ||
          !same_strides(part->shape, *part->strides, layout.strides))
        throw Refusal("it writes to part of a tensor whose type Kiln has no kernels for");
      next = {importer_.add_owner(part, layout, true), window};
    } else if (window.count() == old.layout.count() && contains(window, old.layout)) {
      next = {importer_.add_owner(part, layout, false), window};
    } else {
      const ir::Term whole =
          overwritten(importer_.value(old.handle), part, locate_in(old.layout, window));
      next = {importer_.add_owner(whole, old.layout, false), old.layout};
    }
  }

  void add_step(const Step& step) {
    const size_t number = &step - trace().steps.data();
    if (!(number < is_live_.size() ? is_live_[number] : step.is_live)) return;
    if (step.call.name.empty()) return add_write(step);
    Call call = step.call;
    const int first_constant = traces_[current_].first_constant;
    if (call.function >= 0) call.function += first_constant;
    for_each_leaf(call.arguments, [&](Argument& argument) {
      if (argument.expr) argument.expr = solution_.translate(current_, argument.expr);
      if (argument.kind == Kind::kObject) argument.number += first_constant;
      if (argument.kind == Kind::kTensor)
        argument.number = handle_of(step.operands[argument.number]);
    });
    importer_.set_place(step.place == kNone ? kNone : step.place + traces_[current_].first_place);
    if (step.outcome) return importer_.add_check(std::move(call), *step.outcome);
    if (step.number) {
      const Expr size = solution_.own_size(current_, step.number);
      importer_.add_read(std::move(call), size);
      return numbers_.note_bound(size);
    }
    aten::ResultTypes types;
    for (const int version : step.results) {
      types.emplace_back();
      if (version != kNone) types.back() = type_of(version, layout_of(version));
    }
    const bool checks = call.checks;
    const bool may_lower = step.may_lower && !checks;
    const std::vector<int> handles =
        importer_.add_call(std::move(call), types, step.shares_memory, may_lower);
    for (size_t k = 0; k < handles.size(); ++k) {
      const auto& type = types[k];
      if (!type) continue;
      // A lowering leaves out a result that only a library's own backward op would read.
      owners_[step.results[k]] = {handles[k] >= 0 ? handles[k] : add_zeros(*type), {type->layout}};
      for (const Expr size : checks ? type->layout.sizes : Shape()) numbers_.note_bound(size);
    }
  }

  int add_zeros(const aten::TensorType& type) {
    return importer_.add_owner(
        ir::constant(importer_.graph(), type.dtype, type.device, {}, type.layout.sizes),
        type.layout, false);
  }

  int own_copy(const Window& window) {
    const int handle = handle_of(window);
    const ir::Term value = importer_.value(handle);
    const Geometry layout = translate(window.geometry, current_).packed();
    if (value->dtype != DType::kOpaque) return importer_.add_owner(value, layout, false);
    return importer_.add_call(
        {.name = "aten.clone.default", .arguments = {tensor_argument(handle), {}}},
        {type_of(window.version, layout)}, false, false)[0];
  }

  void finish_forward(const Phase& phase) {
    importer_.set_place(kNone);
    std::vector<Argument> results;
    results.reserve(phase.results.size());
    for (const Window& result : phase.results)
      results.push_back(tensor_argument(owns_results_ ? own_copy(result) : handle_of(result)));
    for (const Argument& number : phase.numbers)
      results.push_back({.kind = number.kind, .expr = solution_.translate(current_, number.expr)});
    for (const Window& write : phase.writes) {
      const Owner& input = owners_[trace().storage_of(write.version).first_version];
      const int source = handle_of(write.version, input.layout);
      importer_.add_call({.name = "aten.copy_.default",
                          .arguments = {tensor_argument(input.handle), tensor_argument(source), {}},
                          .has_effect = true,
                          .mutates = true},
                         {}, true, true);
    }
    importer_.finish(std::move(results));
    ir::Node& end = *importer_.graph().nodes().back();
    end.parameters = numbers_.bound();
    // The caller may change any result that eager did not save.
    for (int k = 0; k < std::ssize(phase.results); ++k) {
      if (!saved_by_eager_.contains(trace().versions[phase.results[k].version].storage))
        end.dims.push_back(k);
    }
  }

  // Autograd may keep a gradient and add to it in place, so each has memory of its own.
  void finish_backward(const Phase& phase) {
    importer_.set_place(kNone);
    std::vector<Argument> results;
    results.reserve(phase.results.size());
    for (const Window& result : phase.results) results.push_back(tensor_argument(own_copy(result)));
    importer_.finish(std::move(results));
  }

  std::span<const Recorded> traces_;
  aten::Importer& importer_;
  bool owns_results_;
  Solution solution_;
  LateNumbers numbers_;
  int current_ = 0;
  Imported result_;
  std::vector<bool> is_live_;  // by step of the forward phase
  std::vector<Owner> owners_;  // by version
  // By storage of the forward phase.
  std::map<int, std::vector<Geometry>> input_windows_;
  std::set<int> saved_by_eager_;
};

}  // namespace

Imported import_traces(std::span<const Recorded> traces, aten::Importer& importer,
                       bool is_for_package) {
  return TraceImporter(traces, importer, is_for_package).run();
}

}  // namespace kiln::capture
