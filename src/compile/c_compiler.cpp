#include <fcntl.h>
#include <gnu/libc-version.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <iterator>
#include <sstream>
#include <vector>

#include "base/cpu_levels.h"
#include "base/error.h"
#include "base/files.h"
#include "compile/toolchain.h"

namespace kiln {
namespace {

constexpr std::string_view kAdvice =
    "Kiln needs a C compiler for CPU kernels. Install gcc or clang (on Debian and Ubuntu: "
    "apt install gcc), or set CC to the path of one.";

// No contraction, since eager rounds after each operation. Kernels bring their own vectors, so the
// compiler's vectoriser would only cost time.
constexpr std::string_view kFlags =
    "-O2 -fPIC -pipe -w -Wno-psabi -ffp-contract=off -fwrapv -fno-strict-aliasing "
    "-fno-math-errno -fno-trapping-math -fno-tree-vectorize";

std::string machine_flags(int level) {
  const std::string_view name = level != 0 ? kCpuLevels.at(level - 1).name : "native";
#if defined(__x86_64__)
  return cat("-march=", name, " -mprefer-vector-width=512");
#else
  return cat(level != 0 ? "-march=" : "-mcpu=", name);
#endif
}

std::vector<std::string> words(const std::string& text) {
  std::istringstream in(text);
  return {std::istream_iterator<std::string>(in), {}};
}

// Returns the wait status. Both of the command's outputs go to the file `log`.
int run(std::vector<std::string> command, const std::string& log) {
  std::vector<char*> argv;
  argv.reserve(command.size() + 1);
  for (std::string& word : command) argv.push_back(word.data());
  argv.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = 0;
  const int error = posix_spawnp(&child, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    fail(Fault::kEnvironment, "cannot run '", command[0], "': ", std::strerror(error), ". ",
         kAdvice);
  }
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return status;
}

// What the compiler writes for this source, given these further flags.
std::string translate(const std::string& source, std::string_view flags) {
  const TemporaryFolder folder;
  write_file(folder.file("kernels.c"), source);
  const std::string chosen = c_compiler_command();
  // CC may hold flags after the program, or be one path with spaces in it.
  std::vector<std::string> command =
      access(chosen.c_str(), X_OK) == 0 ? std::vector{chosen} : words(chosen);
  const std::string name = command[0];
  command.insert(command.end(), {folder.file("kernels.c"), "-o", folder.file("output")});
  for (std::string& flag : words(cat(kFlags, ' ', flags))) command.push_back(std::move(flag));
  const int status = run(std::move(command), folder.file("log"));
  if (status != 0 || access(folder.file("output").c_str(), R_OK) != 0) {
    fail(Fault::kEnvironment, "the C compiler '", name, "' failed. ", kAdvice, " It said:\n",
         read_file(folder.file("log")).substr(0, 4000));
  }
  return read_file(folder.file("output"));
}

}  // namespace

std::string c_compiler_command() {
  const char* chosen = std::getenv("CC");
  return chosen == nullptr || words(chosen).empty() ? "cc" : chosen;
}

std::string compile_c(const std::string& source, int level) {
  return translate(source, machine_flags(level) + " -shared -lm");
}

// The predefined macros give the version, and every instruction set that -march=native turns on.
std::string identify_c_compiler() {
  std::vector<std::string> macros;
  std::istringstream lines(translate("", machine_flags(0) + " -E -dM"));
  for (std::string line; std::getline(lines, line);) macros.push_back(line);
  std::ranges::sort(macros);
  return cat(c_compiler_command(), gnu_get_libc_version(), join(macros));
}

}  // namespace kiln
