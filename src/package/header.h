// The first bytes of a package, and the checksum of the rest.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <string_view>

namespace kiln::package {

static_assert(std::endian::native == std::endian::little);

inline constexpr size_t kAlignment = 64;
inline constexpr std::array<char, 8> kMagic{'K', 'I', 'L', 'N', '\r', '\n', '\x1a', '\n'};

struct Header {
  std::array<char, 8> magic = kMagic;
  uint64_t version = 0;
  uint64_t file_bytes = 0;
  uint64_t program_bytes = 0;
  uint64_t manifest_bytes = 0;
  uint64_t checksum = 0;
  std::array<uint64_t, 2> zeros{};
};

static_assert(sizeof(Header) == kAlignment);

// Quick enough to cover the weights on every load. It catches damage, and is no signature.
class Checksum {
 public:
  // A whole number of 64-byte blocks.
  void add(std::string_view blocks);
  uint64_t value(const Header& header) const;

 private:
  std::array<uint64_t, 8> lanes_{1, 2, 3, 4, 5, 6, 7, 8};
};

}  // namespace kiln::package
