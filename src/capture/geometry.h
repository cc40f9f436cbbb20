// Where a tensor's elements lie in its storage, and how two such tensors relate.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "sym/layout.h"

namespace kiln::capture {

struct Geometry {
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  int64_t offset = 0;

  int64_t count() const;
  // One past the position of the last element.
  int64_t end() const;
  // May also say yes for dimensions that only interleave.
  bool may_overlap_itself() const;
  bool is_dense() const { return !may_overlap_itself() && end() - offset == count(); }
  // The same sizes in the same memory order, with no gaps and no offset.
  Geometry packed() const;
  Layout layout(sym::Context& context) const;

  bool operator==(const Geometry&) const = default;
};

void append(std::string& out, const Geometry& geometry);

// Whether `locate` can find each element of `window` in `base`. It always can within a dense one.
bool contains(const Geometry& base, const Geometry& window);
// The index in `base` of each element of `window`, over the window's dimension variables.
Exprs locate(sym::Context& context, const Geometry& base, const Geometry& window);

}  // namespace kiln::capture
