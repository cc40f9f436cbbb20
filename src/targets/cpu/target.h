// The host's own processor, for which Kiln generates C.
#pragma once

#include "targets/target.h"

namespace kiln::cpu {

std::shared_ptr<const Target> make_target();

}  // namespace kiln::cpu
