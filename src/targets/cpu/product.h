#pragma once

#include "ir/target_traits.h"
#include "loop/source.h"

namespace kiln::cpu {

loop::Source generate_product(const loop::Kernel& kernel, const TargetTraits& target);

// A product's loops over the items from `begin` to `end`, for another kernel to enclose.
struct ProductLoops {
  loop::Source source;  // whose definition is only a body
  std::string items;    // how many there are, in C
};
ProductLoops write_product_loops(const loop::Kernel& kernel, const TargetTraits& target);

}  // namespace kiln::cpu
