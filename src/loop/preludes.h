// The build embeds each file of a `prelude` folder as a string that is named after it.
#pragma once

#include <string_view>

namespace kiln::preludes {

extern const std::string_view scalar;

}  // namespace kiln::preludes
