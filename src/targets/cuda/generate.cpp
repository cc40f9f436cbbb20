#include "targets/cuda/generate.h"

#include "loop/column_sums.h"
#include "loop/preludes.h"
#include "loop/windows.h"
#include "targets/cuda/cases.h"
#include "targets/cuda/product.h"
#include "targets/cuda/rows.h"

namespace kiln::cuda {

loop::Source write_body(const loop::Kernel& kernel, const Target& target) {
  if (kernel.is_product()) return write_product(kernel, target);
  return has_windows(kernel) ? write_rows(unroll_windows(kernel), target)
                             : write_cases(kernel, target);
}

loop::Source finish(loop::Source body) {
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

loop::Source copier() {
  return {.kind = "copy",
          .definition = "(u8* to, const u8* from, i64 bytes) { copy_bytes(to, from, bytes); }\n",
          .width = 256};
}

std::string prelude(bool has_products) {
  return cat(preludes::device, preludes::scalar,
             has_products ? cat(preludes::tiles, preludes::heads, preludes::ranks) : "");
}

std::string function(const std::string& name, const loop::Source& source) {
  return cat("\nextern \"C\" __global__ void __launch_bounds__(", source.width,
             source.limits_registers ? cat(", ", loop::kThreadsAt128Registers / source.width) : "",
             ") ", name, source.definition);
}

}  // namespace kiln::cuda
