#pragma once

#include "ir/target.h"
#include "loop/source.h"

namespace kiln::cpu {

loop::Source generate_product(const loop::Kernel& kernel, const Target& target);

}  // namespace kiln::cpu
