#pragma once

#include "runtime/bindings.h"

namespace kiln {

// Of all the program's graphs on a device, at the call's sizes.
CaptureNeeds find_capture_needs(const Program& program, Device device, const Bindings& values);

}  // namespace kiln
