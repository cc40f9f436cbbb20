#include "cuda/generate.h"

#include "cuda/cases.h"
#include "cuda/product.h"
#include "cuda/rows.h"
#include "kernel/column_sums.h"
#include "kernel/preludes.h"
#include "kernel/windows.h"

namespace kiln::cuda {

kernel::Source write_body(const kernel::Kernel& kernel, const Target& target) {
  if (kernel.is_product()) return write_product(kernel, target);
  return has_windows(kernel) ? write_rows(unroll_windows(kernel), target)
                             : write_cases(kernel, target);
}

kernel::Source finish(kernel::Source body) {
  std::vector<std::string> parameters;
  parameters.reserve(body.buffers.size() + body.sizes.size());
  // The compiler would move loads through restricted pointers ahead of the wait.
  for (size_t k = 0; k < body.buffers.size(); ++k)
    parameters.push_back(cat(body.pointer_type(k), body.waits ? " p" : " __restrict__ p", k));
  for (size_t k = 0; k < body.sizes.size(); ++k) parameters.push_back(cat("i64 s", k));
  body.definition =
      cat('(', join(parameters), ") {\n  const u32 block = blockIdx.x;\n", body.definition, "}\n");
  return body;
}

kernel::Source copier() {
  return {.kind = "copy",
          .definition = "(u8* to, const u8* from, i64 bytes) { copy_bytes(to, from, bytes); }\n",
          .width = 256};
}

std::string prelude(bool has_products) {
  return cat(preludes::device, preludes::scalar,
             has_products ? cat(preludes::tiles, preludes::heads, preludes::ranks) : "");
}

std::string function(const std::string& name, const kernel::Source& source) {
  return cat(
      "\nextern \"C\" __global__ void __launch_bounds__(", source.width,
      source.limits_registers ? cat(", ", kernel::kThreadsAt128Registers / source.width) : "", ") ",
      name, source.definition);
}

}  // namespace kiln::cuda
