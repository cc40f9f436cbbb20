// C source for CPUs. A kernel does the work items from `begin` to `end`, and holds no threading:
//   int name(void* const* pointers, const i64* sizes, i64 begin, i64 end, f32* workspace)
#pragma once

#include "ir/target_traits.h"
#include "loop/source.h"

namespace kiln::cpu {

loop::Source generate(const loop::Kernel& kernel, const TargetTraits& target);

// Makes a function of the body that `out` holds.
loop::Source finish(loop::SourceWriter& out, int lanes);

}  // namespace kiln::cpu
