// Small kernels that do not depend on each other share one launch, each on blocks of its own.
#pragma once

#include "ir/target_traits.h"
#include "loop/source.h"

namespace kiln::cuda {

class Bundle {
 public:
  explicit Bundle(const TargetTraits& target) : target_(target) {}

  // False if the kernel needs a launch of its own, or must follow those already here.
  bool add(const loop::Kernel& kernel);
  size_t size() const { return members_.size(); }
  loop::Source write_body() const;

 private:
  const TargetTraits& target_;
  std::vector<const loop::Kernel*> members_;
  size_t parameter_count_ = 0;
};

}  // namespace kiln::cuda
