// Whole-file reads and writes, and folders that clean up after themselves.
#pragma once

#include <string>
#include <string_view>

namespace kiln {

std::string read_file(const std::string& path);
void write_file(const std::string& path, std::string_view content);

// A new private folder under TMPDIR, removed with all that it holds.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  std::string file(std::string_view name) const;

 private:
  std::string path_;
};

}  // namespace kiln
