#include "package/header.h"

#include <cstring>

namespace kiln::package {
namespace {

// One to one in each operand, so a change to any one word always shows.
uint64_t fold(uint64_t state, uint64_t word) {
  return std::rotl((state ^ word) * 0x9e3779b97f4a7c15, 29);
}

}  // namespace

void Checksum::add(std::string_view blocks) {
  auto lanes = lanes_;
  for (size_t at = 0; at + kAlignment <= blocks.size(); at += kAlignment) {
    std::array<uint64_t, 8> words;
    std::memcpy(words.data(), blocks.data() + at, kAlignment);
#pragma GCC unroll 8
    for (size_t k = 0; k < words.size(); ++k) lanes[k] = fold(lanes[k], words[k]);
  }
  lanes_ = lanes;
}

uint64_t Checksum::value(const Header& header) const {
  uint64_t total = fold(fold(0, header.program_bytes), header.manifest_bytes);
  for (const uint64_t lane : lanes_) total = fold(total, lane);
  return total;
}

}  // namespace kiln::package
