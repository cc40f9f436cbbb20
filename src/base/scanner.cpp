#include "base/scanner.h"

#include <algorithm>
#include <cctype>

#include "base/error.h"

namespace kiln {
namespace {

constexpr int kMaxDepth = 200;

bool in_word(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_';
}

}  // namespace

char Scanner::peek() {
  position_ = std::min(text_.find_first_not_of(" \t\r\n", position_), text_.size());
  return position_ < text_.size() ? text_[position_] : '\0';
}

bool Scanner::accept(std::string_view token) {
  peek();
  const std::string_view rest = text_.substr(position_);
  if (!rest.starts_with(token)) return false;
  if (in_word(token.back()) && rest.size() > token.size() && in_word(rest[token.size()])) {
    return false;
  }
  position_ += token.size();
  return true;
}

void Scanner::expect(std::string_view token) {
  if (!accept(token)) reject(cat("expected '", token, "'"));
}

std::string_view Scanner::word() {
  if (!in_word(peek())) reject("expected a name");
  const size_t start = position_;
  while (position_ < text_.size() && in_word(text_[position_])) ++position_;
  return text_.substr(start, position_ - start);
}

template <typename Number>
Number Scanner::number(std::string_view what) {
  peek();
  Number value{};
  const std::string_view rest = text_.substr(position_);
  const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), value);
  if (error != std::errc()) reject(cat("expected ", what));
  position_ += end - rest.data();
  return value;
}

int64_t Scanner::integer() { return number<int64_t>("an integer"); }
int64_t Scanner::integer_after(std::string_view keyword) {
  expect(keyword);
  return integer();
}

double Scanner::real() { return number<double>("a number"); }

std::string_view Scanner::between_quotes() {
  expect("\"");
  const size_t start = position_;
  while (position_ < text_.size() && text_[position_] != '"')
    position_ = std::min(position_ + (text_[position_] == '\\' ? 2 : 1), text_.size());
  expect("\"");
  return text_.substr(start, position_ - 1 - start);
}

std::string Scanner::string_literal() {
  const std::string_view text = between_quotes();
  std::string value;
  for (size_t at = 0; at < text.size();) {
    char letter = text[at++];
    if (letter == '\\') {
      if (at + 3 > text.size()) reject("unfinished escape");
      letter = 0;
      for (int digit = 0; digit < 3; ++digit)
        letter = static_cast<char>(letter * 8 + (text[at++] - '0'));
    }
    value += letter;
  }
  return value;
}

void Scanner::reject(std::string_view why) const {
  const auto line = 1 + std::ranges::count(text_.substr(0, position_), '\n');
  const std::string_view rest = text_.substr(position_, 30);
  fail(Fault::kInput, "line ", line, ": ", why, " at ", quoted(rest.substr(0, rest.find('\n'))));
}

Scanner::Nested::Nested(Scanner& scanner) : scanner_(scanner) {
  if (scanner.depth_ == kMaxDepth) scanner.reject("nested too deeply");
  ++scanner.depth_;
}

}  // namespace kiln
