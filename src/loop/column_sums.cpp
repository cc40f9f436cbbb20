#include "loop/column_sums.h"

#include <algorithm>

#include "loop/axes.h"
#include "loop/product_axes.h"
#include "loop/rewrites.h"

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
  Merger(const Kernel& rows, const Kernel& columns) : rows_(rows), columns_(columns) {
    const int last = rows.is_product() ? rows.parallel_count() - 1 : 1;
    Expr row = rows.context->constant(0);
    for (const Axis& axis : rows.axes) own_axes_.push_back(axis.variable);
    for (int axis = 0; axis < last; ++axis) row = row * rows.axes[axis].extent + own_axes_[axis];
    swapped_ = {own_axes_[last], row};
  }

  // Whether they share memory, and each reads only the elements that the other has just stored.
  bool fits() {
    bool shares = false;
    for (const Instruction& across : columns_.body) {
      for (const Instruction& along : rows_.body) {
        if (!across.is_access() || across.buffer != along.buffer) continue;
        const bool is_same = substitute(across.expr, sym::Role::kAxis, swapped_) == along.expr;
        shares |= is_same && along.expr.uses(own_axes_[0]) && along.expr.uses(swapped_[0]);
        if (!stores(across) && !stores(along)) continue;
        if (!is_same || across.per_row || across.mask != kNone || along.mask != kNone ||
            along.is_carried)
          return false;
        (stores(across) ? columns_lead_ : rows_lead_) = true;
      }
    }
    return shares &&
           (rows_.is_product() ? rows_lead_ && !columns_lead_ : !(columns_lead_ && rows_lead_));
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

    const Expr length = columns_.row_count();
    const Expr count = context.constant(parts);
    const Expr column = columns_.axes[0].variable;
    const Expr part = context.index(sym::Role::kAxis, 1, count);
    Kernel rest{&context, rows_.device, {columns_.axes[0]}};
    if (parts > 1) rest.axes.push_back({part, count, true});
    Builder finishing(rest);
    // Reduces `value` over a part in the first kernel, and loads the result in the second.
    std::map<std::pair<ir::Reducer, int>, int> loads;
    const auto partial = [&](ir::Reducer reducer, int value) {
      const auto [entry, is_new] = loads.try_emplace({reducer, value});
      if (!is_new) return entry->second;
      const ir::Node* buffer = new_buffer(DType::kF32, length * parts);
      out.add({.code = Code::kStore,
               .dtype = DType::kF32,
               .arguments = {value, kNone, kNone},
               .expr = swapped_[0],
               .buffer = buffer,
               .reducer = reducer,
               .is_carried = true});
      return entry->second = finishing.add({.code = Code::kLoad,
                                            .dtype = DType::kF32,
                                            .expr = part * length + column,
                                            .buffer = buffer});
    };
    Transplant finish(
        columns_, finishing, {column, part}, [&](Transplant&, const Instruction& own) {
          if (own.code != Code::kReduce) return kNone;
          const int value = across.copy(own.arguments[0]);
          const int of_part = partial(own.reducer, value);
          if (parts == 1) return of_part;
          if (own.reducer == ir::Reducer::kSum) return finishing.reduce(own.reducer, of_part);
          const int sum = partial(ir::Reducer::kSum, value);
          const int one = out.constant(DType::kF32, ir::Scalar::of_real(DType::kF32, 1));
          return combine_deviations(finishing, of_part, sum, partial(ir::Reducer::kSum, one),
                                    columns_.row_length());
        });
    for (int id = 0; id < std::ssize(columns_.body); ++id) {
      if (stores(columns_.body[id])) (columns_.body[id].per_row ? finish : across).copy(id);
    }
    if (columns_lead_) along.copy_effects();
    for (Instruction& own : merged.body) own.per_row |= stores(own) && rows_.is_product();
    for (Instruction& own : rest.body) own.per_row &= parts > 1;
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

int64_t parts_of_rows(const Kernel& rows, const Kernel& columns, int64_t sums,
                      const TargetTraits& target) {
  const bool has_deviations = std::ranges::any_of(columns.body, [](const Instruction& own) {
    return own.code == Code::kReduce && own.reducer != ir::Reducer::kSum;
  });
  if (!is_matrix(rows) || has_deviations || columns.row_count() != rows.row_length() ||
      columns.row_length() != rows.row_count() || !rows_run_along_memory(rows))
    return 0;
  return target.column_sum_parts(target.processors, rows.row_count()->hint, rows.row_length()->hint,
                                 sums);
}

int64_t parts_of_product(const Kernel& product, const Kernel& columns, int64_t sums,
                         const TargetTraits& target) {
  const int last = product.parallel_count() - 1;
  const ProductAxes axes(product, Sweeps(product));
  if (target.product_sum_parts == nullptr || !axes.batch.empty() ||
      std::ranges::count(axes.rows, Axes{last}) == 0 ||
      columns.row_count() != product.axes[last].extent ||
      columns.row_count() * columns.row_length() != product.row_count())
    return 0;
  return target.product_sum_parts(product, target, sums);
}

}  // namespace

bool carry_column_sums(std::vector<Kernel>& kernels, const Kernel& columns,
                       const TargetTraits& target, const NewBuffer& new_buffer) {
  const bool is_product = kernels[0].is_product();
  const Kernel rows = is_product && target.pads_by_masks ? pad_by_masks(kernels[0]) : kernels[0];
  const auto conflicts = [&](const Kernel& later) { return must_take_turns(later, columns); };
  if (std::any_of(kernels.begin() + 1, kernels.end(), conflicts) || !is_matrix(columns) ||
      columns.parts != 0 || columns.row_count().constant().value_or(0) == 0 ||
      std::ranges::any_of(rows.body, &Instruction::overwrites) || Sweeps(columns).count() != 1)
    return false;
  int64_t sums = std::ranges::count(rows.body, true, &Instruction::is_carried);
  for (const Instruction& own : columns.body) {
    if (own.code != Code::kReduce) continue;
    const bool deviates = own.reducer == ir::Reducer::kSquaredDeviations;
    if ((own.reducer != ir::Reducer::kSum && !deviates) || own.dtype != DType::kF32) return false;
    // Deviations come with their part's sum and length.
    sums += deviates ? 3 : 1;
  }
  const int64_t parts =
      (is_product ? parts_of_product : parts_of_rows)(rows, columns, sums, target);
  if (parts == 0) return false;
  Merger merger(rows, columns);
  if (!merger.fits()) return false;
  auto [merged, rest] = merger.merge(parts, new_buffer);
  kernels[0] = std::move(merged);
  kernels.push_back(std::move(rest));
  return true;
}

}  // namespace kiln::loop
