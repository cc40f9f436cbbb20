#include "loop/split.h"

#include <algorithm>

#include "base/integers.h"
#include "loop/axes.h"
#include "loop/sweeps.h"

namespace kiln::loop {
namespace {

using ir::Op;
using ir::Reducer;
using sym::Role;

// How the reduced axes divide into axes that count parts, and axes within a part.
struct Cut {
  size_t first_inner;  // reduced axes before this one count parts
  size_t end;          // and so does an interleaved run after these
  int64_t chunk;       // the first inner one is cut into chunks
  Exprs part_extents;  // but for the run
};

Cut choose_cut(const Kernel& kernel, int64_t parts, RowOrder order) {
  Cut cut{static_cast<size_t>(kernel.parallel_count()),
          kernel.axes.size() - (order.run > 1 ? 1 : 0)};
  parts /= order.run;
  while (cut.first_inner + 1 < cut.end && kernel.axes[cut.first_inner].extent->hint <= parts) {
    cut.part_extents.push_back(kernel.axes[cut.first_inner++].extent);
    parts = ceil_div(parts, std::max<int64_t>(cut.part_extents.back()->hint, 1));
  }
  const Expr extent = kernel.axes[cut.first_inner].extent;
  // Chunks of the innermost axis hold whole vectors, and a whole number for each thread.
  const int64_t granule = cut.first_inner + 1 == cut.end ? (order.along_memory ? 256 : 32) : 1;
  cut.chunk = std::max<int64_t>(round_up(ceil_div(extent->hint, parts), granule), 2);
  cut.part_extents.push_back(sym::ceil_div(extent, cut.chunk));
  return cut;
}

// One of the two kernels. Both have the same rows and parts, in another order.
struct Half {
  Half(const Kernel& whole, const Cut& cut, bool combines, RowOrder order)
      : kernel{.context = whole.context, .device = whole.device},
        builder(kernel),
        old_axes(whole.axes.size()) {
    sym::Context& context = *whole.context;
    const size_t parallel = whole.parallel_count();
    Exprs parts;
    const auto add_parts = [&] {
      for (const Expr extent : cut.part_extents) parts.push_back(add_axis(extent, combines));
    };
    if (!combines) add_parts();
    Expr row = context.constant(0);
    Expr in_run = row;
    for (size_t k = 0; k < parallel; ++k) {
      // The runs of neighbouring rows make one axis.
      const int64_t run = !combines && k + 1 == parallel ? order.run : 1;
      const Expr place = add_axis(whole.axes[k].extent * run, false);
      old_axes[k] = place / run;
      in_run = place % run;
      row = row * whole.axes[k].extent + old_axes[k];
    }
    if (combines) add_parts();
    if (combines && order.run > 1) in_run = add_axis(whole.axes.back().extent, true);
    std::ranges::copy(parts, old_axes.begin() + static_cast<ptrdiff_t>(parallel));
    if (order.run > 1) old_axes.back() = in_run;

    const Expr whole_extent = whole.axes[cut.first_inner].extent;
    const Expr start = parts.back() * cut.chunk;
    const Expr chunk = context.constant(cut.chunk);
    part_length =
        sym::is_multiple(whole_extent, cut.chunk) ? chunk : min(chunk, whole_extent - start);
    if (!combines) old_axes[cut.first_inner] = start + add_axis(part_length, true);
    for (size_t k = cut.first_inner + 1; k < cut.end; ++k) {
      if (!combines) old_axes[k] = add_axis(whole.axes[k].extent, true);
      part_length = part_length * whole.axes[k].extent;
    }
    const Expr part = dot(context, parts, contiguous_strides(cut.part_extents));
    slot = order.along_memory ? row * element_count(context, cut.part_extents) + part
                              : (part * whole.row_count() + row) * order.run + in_run;
  }

  Expr add_axis(Expr extent, bool reduced) {
    const Expr variable = kernel.context->index(Role::kAxis, std::ssize(kernel.axes), extent);
    if (!extent.is(1)) kernel.axes.push_back({variable, extent, reduced});
    return variable;
  }

  Kernel kernel;
  Builder builder;
  Exprs old_axes;
  Expr part_length;
  Expr slot;  // where this row's and part's result is kept
};

int squared_distance(Builder& out, int a, int b) {
  const DType dtype = out.kernel().body[a].dtype;
  const int difference = out.apply(Op::kSub, dtype, a, b);
  return out.apply(Op::kMul, dtype, difference, difference);
}

int divide(Builder& out, int total, Expr count) {
  const DType dtype = out.kernel().body[total].dtype;
  return out.apply(Op::kDiv, dtype, total, out.index(count, dtype));
}

}  // namespace

RowOrder::RowOrder(const Kernel& kernel)
    : run(interleaved_run(kernel)), along_memory(run == 1 && rows_run_along_memory(kernel)) {}

int64_t parts_per_row(const TargetTraits& target, int64_t rows, int64_t length, RowOrder order) {
  if (target.parts_per_row == nullptr) return 1;
  const int64_t parts =
      target.parts_per_row(target.processors, std::max<int64_t>(rows, 1) * order.run,
                           length / order.run, order.along_memory);
  return std::max<int64_t>(parts, 1) * order.run;
}

// Each part's deviations are from its own mean; the distance to the row's makes up the rest.
int combine_deviations(Builder& out, int deviations, int sum, int length, Expr row_length) {
  const DType dtype = out.kernel().body[sum].dtype;
  const int mean = divide(out, out.reduce(Reducer::kSum, sum), row_length);
  const int one = out.constant(dtype, ir::Scalar::of_real(dtype, 1));
  const int own_mean = out.apply(Op::kDiv, dtype, sum, out.apply(Op::kMax, dtype, length, one));
  const int rest = out.apply(Op::kMul, dtype, squared_distance(out, own_mean, mean), length);
  return out.reduce(Reducer::kSum, out.apply(Op::kAdd, dtype, deviations, rest));
}

std::pair<Kernel, Kernel> split_rows(const Kernel& kernel, int64_t parts,
                                     const NewBuffer& new_buffer) {
  const RowOrder order(kernel);
  const Cut cut = choose_cut(kernel, parts, order);
  const Expr slots =
      kernel.row_count() * element_count(*kernel.context, cut.part_extents) * order.run;
  Half first(kernel, cut, false, order);
  Half second(kernel, cut, true, order);
  Transplant into_first(kernel, first.builder, first.old_axes);

  // Reduces `value` over a part in the first kernel, and loads the result in the second.
  std::unordered_map<int, const ir::Node*> buffers;
  const auto partial = [&](Reducer reducer, int value) {
    const int result = first.builder.reduce(reducer, into_first.copy(value));
    const DType dtype = first.kernel.body[result].dtype;
    const ir::Node*& buffer = buffers[result];
    if (buffer == nullptr) buffer = new_buffer(dtype, slots);
    first.builder.add({.code = Code::kStore,
                       .dtype = dtype,
                       .arguments = {result, kNone, kNone},
                       .expr = first.slot,
                       .buffer = buffer,
                       .per_row = true});
    return second.builder.add(
        {.code = Code::kLoad, .dtype = dtype, .expr = second.slot, .buffer = buffer});
  };
  const auto combine = [&](Transplant&, const Instruction& instruction) {
    if (instruction.code != Code::kReduce) return kNone;
    Builder& out = second.builder;
    const int own = partial(instruction.reducer, instruction.arguments[0]);
    if (instruction.reducer != Reducer::kSquaredDeviations) {
      return out.reduce(instruction.reducer, own);
    }
    const int sum = partial(Reducer::kSum, instruction.arguments[0]);
    return combine_deviations(out, own, sum, out.index(second.part_length, instruction.dtype),
                              kernel.row_length());
  };
  Transplant into_second(kernel, second.builder, second.old_axes, combine);

  const Sweeps sweeps(kernel);
  for (int id = 0; id < std::ssize(kernel.body); ++id) {
    if (kernel.body[id].code != Code::kStore && !kernel.body[id].is_check()) continue;
    (sweeps.is_per_element(id) ? into_first : into_second).copy(id);
  }
  return {std::move(first.kernel), std::move(second.kernel)};
}

Kernel expand_deviations(const Kernel& kernel) {
  const auto is_deviations = [](const Instruction& instruction) {
    return instruction.code == Code::kReduce && instruction.reducer == Reducer::kSquaredDeviations;
  };
  if (std::ranges::none_of(kernel.body, is_deviations)) return kernel;
  return rewrite(kernel, [&](Builder& out, Transplant& into, const Instruction& instruction) {
    if (!is_deviations(instruction)) return kNone;
    const int x = into.copy(instruction.arguments[0]);
    const int mean = divide(out, out.reduce(Reducer::kSum, x), kernel.row_length());
    return out.reduce(Reducer::kSum, squared_distance(out, x, mean));
  });
}

}  // namespace kiln::loop
