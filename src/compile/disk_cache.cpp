// An entry is a file: the digest of its name and content, and then the content. Its modification
// time is its last use. The length of the file `usage` counts the blocks in use, so that a writer
// can tell without listing the folder whether it is full.
#include "compile/disk_cache.h"

#include <dirent.h>
#include <fcntl.h>
#include <grp.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <random>
#include <utility>
#include <vector>

#include "base/digest.h"
#include "base/text.h"

namespace kiln {
namespace {

constexpr size_t kDigits = 64;
constexpr int64_t kBlock = 4096;
constexpr time_t kAbandonedSeconds = 3600;
constexpr int kFlags = O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;

struct File {
  File(int folder, const std::string& name, int flags)
      : descriptor(openat(folder, name.c_str(), flags | kFlags, 0600)) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() {
    if (descriptor >= 0) close(descriptor);
  }

  bool write_all(std::string_view bytes) const {
    while (!bytes.empty()) {
      const ssize_t count = write(descriptor, bytes.data(), bytes.size());
      if (count < 0 && errno != EINTR) return false;
      bytes.remove_prefix(std::max<ssize_t>(count, 0));
    }
    return true;
  }

  int descriptor;
};

// Many systems give each user a group of the same name, and make folders writable by it.
bool is_own_group(gid_t id) {
  std::array<char, 4096> group_text{};
  std::array<char, 4096> user_text{};
  group group_entry{};
  passwd user_entry{};
  group* found_group = nullptr;
  passwd* found_user = nullptr;
  getgrgid_r(id, &group_entry, group_text.data(), group_text.size(), &found_group);
  getpwuid_r(geteuid(), &user_entry, user_text.data(), user_text.size(), &found_user);
  return found_group != nullptr && found_user != nullptr && found_user->pw_gid == id &&
         found_group->gr_mem[0] == nullptr &&
         std::strcmp(found_group->gr_name, found_user->pw_name) == 0;
}

bool is_private(const struct stat& status) {
  return (status.st_uid == geteuid() || status.st_uid == 0) && (status.st_mode & S_IWOTH) == 0 &&
         ((status.st_mode & S_IWGRP) == 0 || is_own_group(status.st_gid));
}

// An entry or its temporary file. Whatever else is in the folder is not Kiln's to remove.
bool is_entry(std::string_view name) {
  return name.size() >= kDigits + 2 && name[1] == '-' &&
         name.substr(2, kDigits).find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

int64_t blocks(int64_t bytes) { return (bytes + kBlock - 1) / kBlock; }

}  // namespace

std::string entry_name(EntryKind kind, std::string_view digest) {
  return cat(static_cast<char>(kind), '-', digest);
}

DiskCache::DiskCache(std::string path, int64_t capacity_bytes)
    : path_(std::move(path)), capacity_(capacity_bytes) {
  if (path_.empty() || capacity_ <= 0) return;
  std::error_code ignored;
  std::filesystem::create_directories(std::filesystem::path(path_).parent_path(), ignored);
  const int cause = mkdir(path_.c_str(), 0700) == 0 || errno == EEXIST ? 0 : errno;
  folder_ = open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  struct stat status{};
  if (folder_ < 0 || fstat(folder_, &status) != 0) {
    warn(cat("cannot be opened (", std::strerror(cause != 0 ? cause : errno), ")"));
  } else if (!is_private(status)) {
    close(std::exchange(folder_, -1));
    warn("is refused, since it holds code and other users can write to it");
  }
}

DiskCache::~DiskCache() {
  if (is_open()) close(folder_);
}

void DiskCache::warn(std::string_view problem) {
  if (!warning_.empty()) return;
  warning_ =
      cat("Kiln's cache folder ", path_, ' ', problem,
          ". New kernels will not be kept. Set KILN_CACHE_DIR to a writable folder of your own.");
}

std::optional<std::string> DiskCache::get(const std::string& name) const {
  if (!is_open()) return std::nullopt;
  const File file(folder_, name, O_RDONLY);
  struct stat status{};
  if (fstat(file.descriptor, &status) != 0 || !S_ISREG(status.st_mode) || !is_private(status) ||
      std::cmp_less(status.st_size, kDigits) || status.st_size > capacity_) {
    return std::nullopt;
  }
  std::string bytes(status.st_size, '\0');
  if (read(file.descriptor, bytes.data(), bytes.size()) != status.st_size) return std::nullopt;
  std::string content = bytes.substr(kDigits);
  if (!bytes.starts_with(digest(name + content))) return std::nullopt;
  futimens(file.descriptor, nullptr);
  return content;
}

void DiskCache::put(const std::string& name, std::string_view content) {
  if (!is_open() || !warning_.empty()) return;
  const std::string temporary = cat(name, '.', getpid(), '.', std::random_device()());
  const std::string bytes = cat(digest(cat(name, content)), content);
  {
    // No fsync: an entry that a power cut tears fails its checksum.
    const File file(folder_, temporary, O_WRONLY | O_CREAT | O_EXCL);
    if (file.descriptor < 0 || !file.write_all(bytes))
      warn(cat("cannot be written (", std::strerror(errno), ")"));
  }
  if (!warning_.empty() || renameat(folder_, temporary.c_str(), folder_, name.c_str()) != 0) {
    unlinkat(folder_, temporary.c_str(), 0);
    return;
  }
  account(std::ssize(bytes));
}

void DiskCache::account(int64_t bytes) {
  const File usage(folder_, "usage", O_WRONLY | O_CREAT | O_APPEND);
  const bool is_new = lseek(usage.descriptor, 0, SEEK_END) <= 0;
  const bool is_counted =
      usage.descriptor >= 0 && usage.write_all(std::string(blocks(bytes), '\0'));
  if (!is_new && is_counted && lseek(usage.descriptor, 0, SEEK_END) * kBlock <= capacity_) return;
  std::ignore = ftruncate(usage.descriptor, evict());
}

// Also removes the temporary files of writers that have died.
std::vector<DiskCache::Found> DiskCache::list() const {
  std::vector<Found> entries;
  DIR* listing = fdopendir(openat(folder_, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (listing == nullptr) return entries;
  while (const dirent* item = readdir(listing)) {
    struct stat status{};
    if (!is_entry(item->d_name) ||
        fstatat(folder_, item->d_name, &status, AT_SYMLINK_NOFOLLOW) != 0)
      continue;
    if (std::strlen(item->d_name) > kDigits + 2 &&
        time(nullptr) - status.st_mtime > kAbandonedSeconds) {
      unlinkat(folder_, item->d_name, 0);
      continue;
    }
    entries.push_back(
        {{status.st_mtim.tv_sec, status.st_mtim.tv_nsec}, blocks(status.st_size), item->d_name});
  }
  closedir(listing);
  return entries;
}

DiskCache::Usage DiskCache::survey(bool removes) {
  Usage usage;
  if (!is_open()) return usage;
  for (const Found& entry : list()) {
    if (removes && unlinkat(folder_, entry.name.c_str(), 0) != 0) {
      if (errno != ENOENT) warn(cat("cannot be written (", std::strerror(errno), ")"));
      continue;
    }
    ++usage.entries;
    usage.bytes += entry.blocks * kBlock;
  }
  if (removes) unlinkat(folder_, "usage", 0);
  return usage;
}

// If the cache is full, removes the least recently used quarter. Returns the blocks that remain.
int64_t DiskCache::evict() const {
  std::vector<Found> entries = list();
  int64_t total = 0;
  for (const Found& entry : entries) total += entry.blocks;
  if (total * kBlock <= capacity_) return total;
  std::ranges::sort(entries, {}, &Found::used);
  for (const Found& entry : entries) {
    if (total * kBlock <= capacity_ / 4 * 3) break;
    unlinkat(folder_, entry.name.c_str(), 0);
    total -= entry.blocks;
  }
  return total;
}

}  // namespace kiln
