// A mapping of the file would change with it, and end the process where it has been cut short.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>

#include "base/error.h"
#include "package/header.h"
#include "package/package.h"
#include "runtime/scratch_pool.h"

namespace kiln::package {
namespace {

// Only the pages that hold nothing else.
void free_pages(std::string_view data) {
  const size_t page = getpagesize();
  const size_t before = -reinterpret_cast<uintptr_t>(data.data()) % page;
  if (data.size() < before + page) return;
  madvise(const_cast<char*>(data.data()) + before, (data.size() - before) / page * page,
          MADV_DONTNEED);
}

}  // namespace

Package open(const std::string& path) {
  std::error_code error;
  const bool is_regular = std::filesystem::is_regular_file(path, error);
  if (error) fail(Fault::kInput, "cannot open it: ", error.message());
  if (!is_regular) return read({});
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  if (!file) fail(Fault::kInput, "cannot open it: ", std::strerror(errno));
  const std::streamsize most = file.tellg();
  // Another kind of file is refused without being read whole.
  std::string start(kMagic.size(), '\0');
  start.resize(file.seekg(0).read(start.data(), std::ssize(start)).gcount());
  if (!std::ranges::equal(start, kMagic)) return read(start);

  const std::shared_ptr<char> memory = ScratchPool::map(most);
  const size_t bytes = file.seekg(0).read(memory.get(), most).gcount();
  if (file.bad()) fail(Fault::kEnvironment, "cannot read it: ", std::strerror(errno));
  Package package = read({memory.get(), bytes});
  package.file = memory;
  return package;
}

std::vector<std::shared_ptr<const void>> own_weights(const Package& package) {
  std::map<const char*, std::shared_ptr<const void>> by_address;
  std::vector<std::shared_ptr<const void>> owners;
  for (const Weight& weight : package.weights) {
    std::shared_ptr<const void>& owner = by_address[weight.data.data()];
    if (!owner) {
      const void* start = weight.data.data();
      owner.reset(start,
                  [file = package.file, data = weight.data](const void*) { free_pages(data); });
    }
    owners.push_back(owner);
  }
  return owners;
}

}  // namespace kiln::package
