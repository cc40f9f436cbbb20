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
  void write(std::string_view name, std::string_view content) const;
  std::string_view name() const { return std::string_view(path_).substr(path_.rfind('/') + 1); }
  // Leaves the folder in place.
  void keep() { is_kept_ = true; }

 private:
  std::string path_;
  bool is_kept_ = false;
};

}  // namespace kiln
