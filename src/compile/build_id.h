#pragma once

#include <string_view>

namespace kiln {

// Gives a digest of Kiln's own sources, which cmake/build_id.cmake defines.
std::string_view build_id();

}  // namespace kiln
