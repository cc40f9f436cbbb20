#include "base/digest.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

namespace kiln {
namespace {

using State = std::array<uint32_t, 8>;

// The standard's constants are the leading fractional bits of the first primes' roots.
struct Constants {
  Constants() {
    const auto fraction = [](long double root) {
      return static_cast<uint32_t>(static_cast<uint64_t>(root * 0x1p32L));
    };
    for (size_t found = 0, candidate = 2; found < rounds.size(); ++candidate) {
      size_t divisor = 2;
      while (candidate % divisor != 0) ++divisor;
      if (divisor != candidate) continue;
      if (found < start.size())
        start[found] = fraction(std::sqrt(static_cast<long double>(candidate)));
      rounds[found++] = fraction(std::cbrt(static_cast<long double>(candidate)));
    }
  }

  State start{};
  std::array<uint32_t, 64> rounds{};
};

void absorb(State& state, const Constants& constants, std::string_view block) {
  std::array<uint32_t, 64> words{};
  for (size_t k = 0; k < 64; ++k) words[k / 4] = words[k / 4] << 8 | static_cast<uint8_t>(block[k]);
  for (size_t k = 16; k < 64; ++k) {
    const uint32_t x = words[k - 15];
    const uint32_t y = words[k - 2];
    words[k] = words[k - 16] + (std::rotr(x, 7) ^ std::rotr(x, 18) ^ x >> 3) + words[k - 7] +
               (std::rotr(y, 17) ^ std::rotr(y, 19) ^ y >> 10);
  }
  auto [a, b, c, d, e, f, g, h] = state;
  for (size_t k = 0; k < 64; ++k) {
    const uint32_t first = h + (std::rotr(e, 6) ^ std::rotr(e, 11) ^ std::rotr(e, 25)) +
                           ((e & f) ^ (~e & g)) + constants.rounds[k] + words[k];
    const uint32_t second =
        (std::rotr(a, 2) ^ std::rotr(a, 13) ^ std::rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    h = g;
    g = f;
    f = e;
    e = d + first;
    d = c;
    c = b;
    b = a;
    a = first + second;
  }
  const State added{a, b, c, d, e, f, g, h};
  for (size_t k = 0; k < state.size(); ++k) state[k] += added[k];
}

}  // namespace

std::string digest(std::string_view bytes) {
  static const Constants constants;
  State state = constants.start;
  const uint64_t bits = bytes.size() * 8;
  for (; bytes.size() >= 64; bytes.remove_prefix(64)) absorb(state, constants, bytes);
  std::string tail = std::string(bytes) + '\x80';
  tail.resize(tail.size() <= 56 ? 56 : 120);
  for (int shift = 56; shift >= 0; shift -= 8) tail += static_cast<char>(bits >> shift);
  for (size_t at = 0; at < tail.size(); at += 64)
    absorb(state, constants, std::string_view(tail).substr(at));
  std::string text;
  for (const uint32_t word : state) {
    for (int shift = 28; shift >= 0; shift -= 4) text += "0123456789abcdef"[word >> shift & 15];
  }
  return text;
}

}  // namespace kiln
