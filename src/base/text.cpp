#include "base/text.h"

namespace kiln {

std::string float_text(double value) {
  char digits[32];
  std::string text(digits, std::to_chars(digits, digits + sizeof digits, value).ptr);
  if (text.find_first_of(".en") == std::string::npos) text += ".0";
  return text;
}

std::string quoted(std::string_view text) {
  std::string out = "\"";
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    if (code < ' ' || code > '~' || letter == '"' || letter == '\\') {
      out += cat('\\', code >> 6, (code >> 3) & 7, code & 7);
    } else {
      out += letter;
    }
  }
  return out + '"';
}

}  // namespace kiln
