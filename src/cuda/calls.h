// The bodies of the calls that become kernels: see ir/kernel_calls.h.
#pragma once

#include "kernel/source.h"

namespace kiln::cuda {

kernel::Source write_call(const ir::Node& call);

}  // namespace kiln::cuda
