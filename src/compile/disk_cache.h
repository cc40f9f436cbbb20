// Named entries in a folder that any number of processes share. A damaged entry is a miss, and a
// failure to write is a warning.
#pragma once

#include <cstdint>
#include <ctime>
#include <optional>
#include <string>
#include <vector>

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

  // Of all entries. With `removes`, they go.
  struct Usage {
    int64_t entries = 0;
    int64_t bytes = 0;
  };
  Usage survey(bool removes);

  // The first thing that went wrong, if any.
  const std::string& warning() const { return warning_; }

 private:
  struct Found {
    std::pair<time_t, long> used;
    int64_t blocks;
    std::string name;
  };

  std::vector<Found> list() const;
  void warn(std::string_view problem);
  void account(int64_t bytes);
  int64_t evict() const;

  std::string path_;
  int64_t capacity_;
  int folder_ = -1;
  std::string warning_;
};

enum class EntryKind : char { kProgram = 'p', kNotes = 'n', kKernel = 'k', kBinary = 'b' };

std::string entry_name(EntryKind kind, std::string_view digest);

}  // namespace kiln
