// The text of the files in src/*/prelude, which the build embeds.
#pragma once

#include <string_view>

namespace kiln::preludes {

extern const std::string_view scalar;
extern const std::string_view vector;
extern const std::string_view vector_math;
extern const std::string_view scalar_math;
extern const std::string_view product;
extern const std::string_view thin;
extern const std::string_view attention;
extern const std::string_view selection;
extern const std::string_view device;
extern const std::string_view tiles;
extern const std::string_view heads;
extern const std::string_view ranks;

}  // namespace kiln::preludes
