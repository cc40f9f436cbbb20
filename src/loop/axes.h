// Chooses a kernel's loops.
#pragma once

#include "ir/target_traits.h"
#include "loop/kernel.h"

namespace kiln::loop {

// Splits axes until indices need no division, orders them as memory is, and merges neighbours
// that every access treats as one.
void normalize_axes(Kernel& kernel, const TargetTraits& target);

// The outer part takes the axis's place, and the inner part follows it.
void split_axis(Kernel& kernel, int which, Expr outer, Expr inner);

// Axis k becomes what axis order[k] was.
void reorder_axes(Kernel& kernel, const std::vector<int>& order);

// What `e` grows by for each step of `variable`, if that is the same everywhere; otherwise null.
Expr stride_along(Expr e, Expr variable);

// Whether most of a normalized kernel's traffic runs along its rows, and not across them.
bool rows_run_along_memory(const Kernel& kernel);

// How many rows lie side by side in the memory of the largest access.
int64_t neighbouring_rows(const Kernel& kernel);

// Whether rows lie in memory in short runs that take turns, as the groups of a norm do when their
// channels come last. Gives the length of such a run, which is the last axis, or else 1.
int64_t interleaved_run(const Kernel& kernel);

// For a kernel whose accesses disagree about the innermost axis: the parallel axis along which
// the largest load that disagrees is contiguous. Otherwise kNone.
int transposed_axis(const Kernel& kernel);

}  // namespace kiln::loop
