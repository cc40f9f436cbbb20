// The bodies of the calls that become kernels: see ir/kernel_calls.h.
#pragma once

#include "loop/source.h"

namespace kiln::cuda {

loop::Source write_call(const ir::Node& call);

}  // namespace kiln::cuda
