#include "compile/reproducer.h"

#include "base/cpu_levels.h"
#include "base/error.h"
#include "base/files.h"

namespace kiln {
namespace {

constexpr int64_t kMostThreads = 1 << 12;
constexpr int64_t kNewestArchitecture = 999;

}  // namespace

std::string save_reproducer(std::string_view graph, const CompileOptions& options) {
  try {
    TemporaryFolder folder;
    const std::string path = folder.file("reproducer.ir");
    write_file(path, cat("reproducer prepared ", options.is_prepared ? 1 : 0, " threads ",
                         options.cpu_threads, " level ", options.cpu_level, " sm ",
                         options.gpu_architecture, '\n', graph));
    folder.keep();
    return cat("\nPlease report it with this file, which holds no weights: kiln replay ", path);
  } catch (const Error& error) {
    return cat("\nNo reproducer was written: ", error.what());
  }
}

std::pair<std::string_view, CompileOptions> read_reproducer(std::string_view text) {
  const size_t end = std::min(text.find('\n'), text.size());
  Scanner in(text.substr(0, end));
  if (!in.accept("reproducer")) fail(Fault::kInput, "this is not one of Kiln's reproducers");
  const auto number = [&](std::string_view keyword, int64_t least, int64_t most) {
    const int64_t value = in.integer_after(keyword);
    if (value < least || value > most) in.reject(cat(keyword, " is out of range"));
    return static_cast<int>(value);
  };
  CompileOptions options;
  options.is_prepared = number("prepared", 0, 1) != 0;
  options.cpu_threads = number("threads", 1, kMostThreads);
  options.cpu_level = number("level", 0, std::ssize(kCpuLevels));
  options.gpu_architecture = number("sm", 0, kNewestArchitecture);
  return {text.substr(end), options};
}

}  // namespace kiln
