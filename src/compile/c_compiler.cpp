#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <iterator>
#include <sstream>
#include <vector>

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
    "-O2 -shared -fPIC -pipe -w -Wno-psabi -ffp-contract=off -fwrapv -fno-strict-aliasing "
    "-fno-math-errno -fno-trapping-math -fno-tree-vectorize "
#if defined(__x86_64__)
    "-march=native -mprefer-vector-width=512";
#else
    "-mcpu=native";
#endif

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

}  // namespace

std::string compile_c(const std::string& source) {
  const TemporaryFolder folder;
  write_file(folder.file("kernels.c"), source);
  const char* chosen = std::getenv("CC");
  std::vector<std::string> command = words(chosen != nullptr ? chosen : "");
  // CC may hold flags after the program, or be one path with spaces in it.
  if (command.size() > 1 && access(chosen, X_OK) == 0) command = {chosen};
  if (command.empty()) command = {"cc"};
  const std::string name = command[0];
  for (std::string& flag : words(std::string(kFlags))) command.push_back(std::move(flag));
  command.insert(command.end(), {folder.file("kernels.c"), "-o", folder.file("kernels.so"), "-lm"});
  const int status = run(std::move(command), folder.file("log"));
  if (status != 0 || access(folder.file("kernels.so").c_str(), R_OK) != 0) {
    fail(Fault::kEnvironment, "the C compiler '", name, "' failed. ", kAdvice, " It said:\n",
         read_file(folder.file("log")).substr(0, 4000));
  }
  return read_file(folder.file("kernels.so"));
}

}  // namespace kiln
