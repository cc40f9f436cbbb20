// Reads the tokens of Kiln's printed forms.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace kiln {

// A bool that is printed as its name if it is set.
template <typename Owner>
struct Flag {
  std::string_view name;
  bool Owner::* member;
};

template <typename Owner, typename Table>
std::string print_flags(const Owner& owner, const Table& table) {
  std::string text;
  for (const auto& [name, member] : table) {
    if (owner.*member) text.append(" ").append(name);
  }
  return text;
}

class Scanner {
 public:
  explicit Scanner(std::string_view text) : text_(text) {}

  // The next character that is not white space, or 0 at the end.
  char peek();
  bool accept(std::string_view token);
  void expect(std::string_view token);
  std::string_view word();
  int64_t integer();
  int64_t integer_after(std::string_view keyword);
  double real();
  // Gives what stands between two quotes, with its escapes as they are.
  std::string_view between_quotes();
  std::string string_literal();

  // Calls `item` for each comma-separated item between the two brackets.
  template <typename Item>
  void list(std::string_view open, std::string_view close, Item item) {
    expect(open);
    const Nested nested(*this);
    if (accept(close)) return;
    item();
    while (accept(",")) item();
    expect(close);
  }

  // The enumerator whose row in `table` has the next word as its name.
  template <typename Enum, typename Table>
  Enum named(const Table& table) {
    const std::string_view name = word();
    for (size_t row = 0; row < table.size(); ++row) {
      if (table[row].name == name) return static_cast<Enum>(row);
    }
    reject("unknown name " + std::string(name));
  }

  template <typename Owner, typename Table>
  void flags(Owner& owner, const Table& table) {
    for (const auto& [name, member] : table) owner.*member = accept(name);
  }

  [[noreturn]] void reject(std::string_view why) const;

  // Bounds the recursion of a parser.
  class Nested {
   public:
    explicit Nested(Scanner& scanner);
    Nested(const Nested&) = delete;
    Nested& operator=(const Nested&) = delete;
    ~Nested() { --scanner_.depth_; }

   private:
    Scanner& scanner_;
  };

 private:
  template <typename Number>
  Number number(std::string_view what);

  std::string_view text_;
  size_t position_ = 0;
  int depth_ = 0;
};

}  // namespace kiln
