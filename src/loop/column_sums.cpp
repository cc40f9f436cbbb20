#include "loop/column_sums.h"

#include <algorithm>

#include "loop/axes.h"
#include "loop/sweeps.h"

namespace kiln::loop {
namespace {

bool stores(const Instruction& own) { return own.code == Code::kStore; }

bool is_matrix(const Kernel& kernel) {
  return kernel.axes.size() == 2 && kernel.parallel_count() == 1 && kernel.has(Code::kReduce) &&
         !kernel.is_product() && std::ranges::none_of(kernel.body, [](const Instruction& own) {
           return own.is_check() || (own.overwrites() && !own.per_row);
         });
}

class Merger {
 public:
  Merger(const Kernel& rows, const Kernel& columns)
      : rows_(rows),
        columns_(columns),
        own_axes_{rows.axes[0].variable, rows.axes[1].variable},
        swapped_{own_axes_[1], own_axes_[0]} {}

  // Whether they share memory, and each reads only the elements that the other has just stored.
  bool fits() {
    bool shares = false;
    for (const Instruction& across : columns_.body) {
      for (const Instruction& along : rows_.body) {
        if (!across.is_access() || across.buffer != along.buffer) continue;
        const bool is_same = substitute(across.expr, sym::Role::kAxis, swapped_) == along.expr;
        shares |= is_same && along.expr.uses(own_axes_[0]) && along.expr.uses(own_axes_[1]);
        if (!stores(across) && !stores(along)) continue;
        if (!is_same || across.per_row || across.mask != kNone || along.mask != kNone ||
            along.is_carried)
          return false;
        (stores(across) ? columns_lead_ : rows_lead_) = true;
      }
    }
    return shares && !(columns_lead_ && rows_lead_);
  }

  std::pair<Kernel, Kernel> merge(int64_t parts, const NewBuffer& new_buffer) {
    sym::Context& context = *rows_.context;
    Kernel merged{.context = &context, .device = rows_.device, .axes = rows_.axes, .parts = parts};
    Builder out(merged);
    std::unordered_map<const ir::Node*, int> stored;
    const auto forward = [&](Transplant& into, const Instruction& own) {
      if (stores(own)) stored[own.buffer] = into.copy(own.arguments[0]);
      const auto found = stored.find(own.buffer);
      return own.code == Code::kLoad && found != stored.end() ? found->second : kNone;
    };
    Transplant along(rows_, out, own_axes_, forward);
    Transplant across(columns_, out, swapped_, forward);
    if (!columns_lead_) along.copy_effects();

    const Expr length = rows_.row_length();
    const Expr count = context.constant(parts);
    const Expr column = columns_.axes[0].variable;
    const Expr part = context.index(sym::Role::kAxis, 1, count);
    Kernel rest{&context, rows_.device, {columns_.axes[0], {part, count, true}}};
    Builder finishing(rest);
    Transplant finish(
        columns_, finishing, {column, part}, [&](Transplant&, const Instruction& own) {
          if (own.code != Code::kReduce) return kNone;
          const ir::Node* buffer = new_buffer(own.dtype, length * parts);
          out.add({.code = Code::kStore,
                   .dtype = own.dtype,
                   .arguments = {across.copy(own.arguments[0]), kNone, kNone},
                   .expr = own_axes_[1],
                   .buffer = buffer,
                   .is_carried = true});
          return finishing.reduce(ir::Reducer::kSum, finishing.add({.code = Code::kLoad,
                                                                    .dtype = own.dtype,
                                                                    .expr = part * length + column,
                                                                    .buffer = buffer}));
        });
    for (int id = 0; id < std::ssize(columns_.body); ++id) {
      if (stores(columns_.body[id])) (columns_.body[id].per_row ? finish : across).copy(id);
    }
    if (columns_lead_) along.copy_effects();
    return {std::move(merged), std::move(rest)};
  }

 private:
  const Kernel& rows_;
  const Kernel& columns_;
  Exprs own_axes_;
  Exprs swapped_;  // what the axes of `columns` become
  bool columns_lead_ = false;
  bool rows_lead_ = false;
};

}  // namespace

bool carry_column_sums(std::vector<Kernel>& kernels, const Kernel& columns,
                       const TargetTraits& target, const NewBuffer& new_buffer) {
  const Kernel& rows = kernels[0];
  const auto conflicts = [&](const Kernel& later) { return must_take_turns(later, columns); };
  if (std::any_of(kernels.begin() + 1, kernels.end(), conflicts)) return false;
  const int64_t length = rows.row_length().constant().value_or(0);
  if (!is_matrix(rows) || !is_matrix(columns) || columns.parts != 0 || length == 0 ||
      !columns.row_count().is(length) || columns.row_length() != rows.row_count() ||
      !rows_run_along_memory(rows) || std::ranges::any_of(rows.body, &Instruction::overwrites) ||
      Sweeps(columns).count() != 1)
    return false;
  int64_t sums = std::ranges::count(rows.body, true, &Instruction::is_carried);
  for (const Instruction& own : columns.body) {
    if (own.code != Code::kReduce) continue;
    if (own.reducer != ir::Reducer::kSum || own.dtype != DType::kF32) return false;
    ++sums;
  }
  const int64_t parts =
      target.column_sum_parts(target.processors, rows.row_count()->hint, length, sums);
  Merger merger(rows, columns);
  if (parts == 0 || !merger.fits()) return false;
  auto [merged, rest] = merger.merge(parts, new_buffer);
  kernels[0] = std::move(merged);
  kernels.push_back(std::move(rest));
  return true;
}

}  // namespace kiln::loop
