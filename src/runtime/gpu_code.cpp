#include "runtime/gpu_code.h"

#include <cstdint>
#include <cstring>

#include "base/error.h"

namespace kiln {
namespace {

// It follows the cubin and the PTX.
struct Trailer {
  static constexpr uint64_t kMark = 0x5854505f4e4c494b;  // "KILN_PTX"

  uint64_t cubin_bytes = 0;
  int64_t architecture = 0;
  uint64_t mark = 0;
};

}  // namespace

std::string join_gpu_code(std::string_view cubin, std::string_view ptx, int architecture) {
  const Trailer trailer{cubin.size(), architecture, Trailer::kMark};
  return cat(cubin, ptx, '\0',
             std::string_view(reinterpret_cast<const char*>(&trailer), sizeof trailer));
}

std::string_view gpu_code_for(std::string_view binary, int compute_capability) {
  Trailer trailer;
  if (binary.size() <= sizeof trailer) return binary;
  const std::string_view both = binary.substr(0, binary.size() - sizeof trailer);
  std::memcpy(&trailer, binary.data() + both.size(), sizeof trailer);
  if (trailer.mark != Trailer::kMark) return binary;
  if (trailer.cubin_bytes >= both.size() || both.back() != '\0')
    fail(Fault::kInput, "a GPU's binary is malformed");
  // A cubin runs only within its own major architecture.
  return trailer.architecture / 10 == compute_capability / 10 ? both.substr(0, trailer.cubin_bytes)
                                                              : both.substr(trailer.cubin_bytes);
}

}  // namespace kiln
