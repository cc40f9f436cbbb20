#include "base/files.h"

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "base/error.h"

namespace kiln {
namespace {

constexpr std::string_view kAdvice = ". Set TMPDIR to a writable folder with free space.";

bool try_to_write(const std::string& path, std::string_view content) {
  std::ofstream file(path, std::ios::binary);
  file << content;
  file.close();
  return !file.fail();
}

}  // namespace

std::string read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) fail(Fault::kEnvironment, "cannot read ", path, ": ", std::strerror(errno));
  std::ostringstream content;
  content << file.rdbuf();
  return std::move(content).str();
}

void write_file(const std::string& path, std::string_view content) {
  if (!try_to_write(path, content))
    fail(Fault::kEnvironment, "cannot write ", path, ": ", std::strerror(errno));
}

TemporaryFolder::TemporaryFolder() {
  const char* chosen = std::getenv("TMPDIR");
  const std::string_view parent = chosen != nullptr && *chosen != '\0' ? chosen : "/tmp";
  path_ = cat(parent, "/kiln-XXXXXX");
  if (mkdtemp(path_.data()) == nullptr) {
    fail(Fault::kEnvironment, "cannot make a folder in ", parent, ": ", std::strerror(errno),
         kAdvice);
  }
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  if (!is_kept_) std::filesystem::remove_all(path_, ignored);
}

std::string TemporaryFolder::file(std::string_view name) const { return cat(path_, '/', name); }

void TemporaryFolder::write(std::string_view name, std::string_view content) const {
  if (!try_to_write(file(name), content)) {
    const char* cause = std::strerror(errno);
    fail(Fault::kEnvironment, "cannot write in ", path_.substr(0, path_.rfind('/')), ": ", cause,
         kAdvice);
  }
}

}  // namespace kiln
