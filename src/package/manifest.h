// What the manifests of all versions are read with. It trusts no number in the file.
#pragma once

#include <map>

#include "package/package.h"

namespace kiln::package {

struct SourceKindTraits {
  std::string_view name;
};

inline constexpr std::array<SourceKindTraits, 4> kSourceKinds{
    {{"input"}, {"weight"}, {"folded"}, {"number"}}};

class Manifest : public Scanner {
 public:
  Manifest(std::string_view text, std::string_view blobs) : Scanner(text), blobs_(blobs) {}

  int bounded(std::string_view keyword, int64_t lo, int64_t hi);
  Device device() { return {bounded("device", -1, 1023)}; }
  ElementType type();
  std::string_view blob();
  // The programs that follow may name them.
  void binaries();
  Program program(std::string_view text);
  void ports(Package& package);
  std::vector<Constant> constants();
  // The last line.
  std::string structure();

 private:
  std::string_view blobs_;
  std::map<std::string, std::shared_ptr<Binary>> binaries_;
};

Package read_version_1(Manifest& in, std::string_view program);
// Throws unless each of its parts fits the others.
void verify(const Package& package);

}  // namespace kiln::package
