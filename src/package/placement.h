// Moves a package to another GPU than the one that it was exported on.
#pragma once

#include "package/package.h"

namespace kiln::package {

// All that was on a GPU goes to this one. Throws if the package uses several.
void move_to_gpu(Package& package, int cuda_index);

}  // namespace kiln::package
