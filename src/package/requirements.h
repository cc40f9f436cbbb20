// What a package asks of the machine, and of its caller.
#pragma once

#include <set>

#include "package/package.h"

namespace kiln::package {

// What it means if a check of a package's program fails.
inline constexpr std::string_view kUnfitData =
    "a size or a number from the data breaks a condition of the model's, such as a torch._check, "
    "or that two tensors have one size";

// The ops that only PyTorch can run.
std::set<std::string> pytorch_ops(const Program& program);
std::set<std::string> pytorch_ops(const Build& build);
// The constants that such ops name.
std::set<int> constants_needed(const Program& program);
bool has_cpu_kernels(const Program& program);

// The position of the best that this machine can run. Throws if there is none.
size_t choose_build(const Package& package);

struct Given {
  ElementType type;
  Device device;
  Extents sizes;
};

struct Choice {
  size_t variant = 0;
  std::vector<int64_t> numbers;  // of its domain
  std::vector<int64_t> sizes;    // of the package's context
};

// Throws if the inputs do not fit.
Choice choose_variant(const Package& package, const Build& build, std::span<const Given> inputs);
// For a program whose inputs have these sizes, in terms of its own. It gives a number for each
// argument that is one.
Domain domain_of(const Program& program, const Exprs& sizes);

// For each weight, the position of the tensor that replaces it, or -1. Throws if they do not fit.
std::vector<int> match_weights(const Package& package, std::span<const std::string> names,
                               std::span<const Given> tensors);

// Such as "float32[s0, 6] on cpu, with s0 from 1 to 1024".
std::string describe(const Port& port);

}  // namespace kiln::package
