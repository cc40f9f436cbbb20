// Named entries in a folder that any number of processes share. A damaged entry is a miss, and a
// failure to write is a warning.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace kiln {

class DiskCache {
 public:
  // With an empty path, or one that cannot be trusted, it holds nothing.
  DiskCache(std::string path, int64_t capacity_bytes);
  DiskCache(const DiskCache&) = delete;
  DiskCache& operator=(const DiskCache&) = delete;
  ~DiskCache();

  bool is_open() const { return folder_ >= 0; }
  // Names come from entry_name.
  std::optional<std::string> get(const std::string& name) const;
  void put(const std::string& name, std::string_view content);

  // The first thing that went wrong, if any.
  const std::string& warning() const { return warning_; }

 private:
  void warn(std::string_view problem);
  void account(int64_t bytes);
  int64_t evict() const;

  std::string path_;
  int64_t capacity_;
  int folder_ = -1;
  std::string warning_;
};

enum class EntryKind : char { kProgram = 'p', kKernel = 'k', kBinary = 'b' };

std::string entry_name(EntryKind kind, std::string_view digest);

}  // namespace kiln
