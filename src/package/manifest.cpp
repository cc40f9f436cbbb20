#include "package/manifest.h"

#include "base/error.h"
#include "package/header.h"

namespace kiln::package {

int Manifest::bounded(std::string_view keyword, int64_t lo, int64_t hi) {
  const int64_t value = integer_after(keyword);
  if (value < lo || value > hi) reject(cat(keyword, " is out of range"));
  return static_cast<int>(value);
}

ElementType Manifest::type() {
  const ElementType own{bounded("code", 0, 255), bounded("bits", 8, 128)};
  if (own.bits % 8 != 0) reject("an element must be whole bytes");
  return own;
}

std::string_view Manifest::blob() {
  const auto offset = static_cast<uint64_t>(integer_after("at"));
  const auto bytes = static_cast<uint64_t>(integer_after("bytes"));
  if (offset % kAlignment != 0 || offset > blobs_.size() || bytes > blobs_.size() - offset)
    reject("it lies outside the file");
  return blobs_.substr(offset, bytes);
}

void Manifest::binaries() {
  size_t room = blobs_.size();
  while (accept("binary")) {
    const std::string id = string_literal();
    const std::string_view code = blob();
    if (code.size() > room) reject("the binaries are larger than the file");
    room -= code.size();
    binaries_[id] = std::make_shared<Binary>(std::string(code));
  }
}

Program Manifest::program(std::string_view text) {
  Program own = parse_program(text, [&](const std::string& id) { return binaries_[id]; });
  kiln::verify(own);
  return own;
}

void Manifest::ports(Package& package) {
  const auto port = [&] {
    Port own{string_literal(), type(), device()};
    list("[", "]", [&] { own.sizes.push_back(sym::parse(*this, *package.context)); });
    return own;
  };
  while (accept("input")) package.inputs.push_back(port());
  while (accept("output")) package.outputs.push_back(port());
}

std::vector<Constant> Manifest::constants() {
  std::vector<Constant> all;
  while (accept("constant")) all.push_back({string_literal(), string_literal()});
  return all;
}

std::string Manifest::structure() {
  expect("structure");
  std::string text = string_literal();
  if (peek() != '\0') reject("expected the end");
  return text;
}

}  // namespace kiln::package
