#pragma once

#include "ir/target_traits.h"
#include "loop/source.h"

namespace kiln::cpu {

loop::Source generate_product(const loop::Kernel& kernel, const TargetTraits& target);

}  // namespace kiln::cpu
