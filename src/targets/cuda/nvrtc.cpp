#include "targets/cuda/nvrtc.h"

#include <algorithm>
#include <csignal>
#include <vector>

#include "base/error.h"
#include "base/shared_library.h"
#include "runtime/cuda_api.h"
#include "runtime/gpu_code.h"

namespace kiln::cuda {
namespace {

std::unique_ptr<SharedLibrary> open_nvrtc() {
  if (auto library = SharedLibrary::find(
          {"libnvrtc.so.14", "libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"}))
    return library;
  fail(
      Fault::kCannotBuild,
      "Kiln needs NVRTC for GPU kernels, and cannot find libnvrtc. PyTorch's CUDA wheels bring it; "
      "otherwise add the CUDA toolkit's library folder to LD_LIBRARY_PATH.");
}

struct Nvrtc {
  Nvrtc()
      : library(open_nvrtc()){KILN_NVRTC(KILN_BIND_FUNCTION)}

        std::unique_ptr<SharedLibrary> library;
  KILN_NVRTC(KILN_DECLARE_FUNCTION)
};

std::string fetch(void* program, int (*measure)(void*, size_t*), int (*get)(void*, char*)) {
  size_t size = 0;
  measure(program, &size);
  std::string bytes(size, '\0');
  get(program, bytes.data());
  return bytes;
}

const Nvrtc& loaded_nvrtc() {
  static const Nvrtc& nvrtc = *while_building([] { return new Nvrtc; });
  return nvrtc;
}

std::pair<int, int> version() {
  std::pair<int, int> own;
  loaded_nvrtc().nvrtcVersion(&own.first, &own.second);
  return own;
}

// The newest that NVRTC knows and that is no newer than this one, if there is any.
int nearest_known(int architecture) {
  int count = 0;
  loaded_nvrtc().nvrtcGetNumSupportedArchs(&count);
  std::vector<int> known(count);
  loaded_nvrtc().nvrtcGetSupportedArchs(known.data());
  std::erase_if(known, [&](int other) { return other > architecture; });
  return known.empty() ? architecture : std::ranges::max(known);
}

std::string compile(const std::string& source, int architecture, bool is_specific) {
  const Nvrtc& nvrtc = loaded_nvrtc();
  void* program = nullptr;
  if (nvrtc.nvrtcCreateProgram(&program, source.c_str(), "kernels.cu", 0, nullptr, nullptr) != 0) {
    fail(Fault::kCannotBuild, "NVRTC cannot create a program");
  }
  const int known = nearest_known(architecture);
  const bool is_ptx = known != architecture;
  const std::string target =
      cat("--gpu-architecture=", is_ptx ? "compute_" : "sm_", known, is_specific ? "a" : "");
  // No contraction, since eager rounds after each operation.
  std::vector options{target.c_str(), "--std=c++17", "--fmad=false", "-w"};
  // The same code, sooner.
  if (version() >= std::pair(12, 4)) options.push_back("--minimal");
  // Its own cache would hold a second copy of Kiln's, which `kiln cache` could not clear.
  if (version() >= std::pair(12, 9)) options.push_back("--no-cache");
  const int status =
      nvrtc.nvrtcCompileProgram(program, static_cast<int>(options.size()), options.data());
  std::string output;
  if (status != 0) {
    output = fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog);
  } else if (is_ptx) {
    output = fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX);
  } else {
    output = join_gpu_code(fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
                           fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), architecture);
  }
  nvrtc.nvrtcDestroyProgram(&program);
  if (status != 0)
    fail(Fault::kCannotBuild, "NVRTC failed for sm_", architecture, ":\n", output.substr(0, 4000));
  return output;
}

class IgnoredInterrupt {
 public:
  IgnoredInterrupt() {
    struct sigaction ignored{};
    ignored.sa_handler = SIG_IGN;
    sigaction(SIGINT, &ignored, &usual_);
  }
  IgnoredInterrupt(const IgnoredInterrupt&) = delete;
  IgnoredInterrupt& operator=(const IgnoredInterrupt&) = delete;
  ~IgnoredInterrupt() { sigaction(SIGINT, &usual_, nullptr); }

 private:
  struct sigaction usual_{};
};

// While it first compiles, an older NVRTC ends the process on Ctrl-C, unless that is ignored. An
// empty program keeps that moment short.
class FirstCompilation {
 public:
  explicit FirstCompilation(int architecture) {
    if (version() >= std::pair(13, 2)) return;
    const IgnoredInterrupt ignored;
    compile("", architecture, false);
  }
};

}  // namespace

std::string identify_nvrtc() { return cat("nvrtc ", version().first, '.', version().second); }

std::string compile_cuda(const std::string& source, int architecture, bool is_specific) {
  static const FirstCompilation first(architecture);
  return compile(source, architecture, is_specific);
}

}  // namespace kiln::cuda
