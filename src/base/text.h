// String building for messages, printed IR and generated source.
#pragma once

#include <charconv>
#include <concepts>
#include <string>
#include <string_view>

namespace kiln {

inline void append(std::string& out, std::string_view text) { out += text; }
inline void append(std::string& out, char letter) { out += letter; }

template <std::integral T>
  requires(!std::same_as<T, char> && !std::same_as<T, bool>)
void append(std::string& out, T number) {
  char digits[24];
  out.append(digits, std::to_chars(digits, digits + sizeof digits, number).ptr);
}

// Concatenates anything that has an `append` overload.
template <typename... Parts>
std::string cat(const Parts&... parts) {
  std::string out;
  (append(out, parts), ...);
  return out;
}

template <typename Range, typename Format>
std::string join(const Range& items, std::string_view separator, Format format) {
  std::string out;
  bool first = true;
  for (const auto& item : items) {
    if (!first) out += separator;
    first = false;
    append(out, format(item));
  }
  return out;
}

template <typename Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  return join(items, separator, [](const auto& item) -> const auto& { return item; });
}

// The shortest text that reads back as the same double, and never as an integer.
std::string float_text(double value);

// `text` as a C string literal.
std::string quoted(std::string_view text);

}  // namespace kiln
