#pragma once

#include "ir/target.h"
#include "kernel/source.h"

namespace kiln::cpu {

kernel::Source generate_product(const kernel::Kernel& kernel, const Target& target);

}  // namespace kiln::cpu
