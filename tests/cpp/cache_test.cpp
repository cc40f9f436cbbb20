#include <gtest/gtest.h>
#include <sys/resource.h>

#include <csignal>
#include <filesystem>

#include "base/digest.h"
#include "base/files.h"
#include "compile/disk_cache.h"

namespace kiln {
namespace {

// The examples of FIPS 180-2.
TEST(Digest, IsSha256) {
  EXPECT_EQ(digest("abc"), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
  EXPECT_EQ(digest("abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq"),
            "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1");
  EXPECT_EQ(digest(std::string(1000000, 'a')),
            "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0");
}

TEST(DiskCache, AnyChangedByteIsAMiss) {
  const TemporaryFolder folder;
  DiskCache cache(folder.file("cache"), 1 << 20);
  const std::string name = entry_name(EntryKind::kKernel, digest("key"));
  cache.put(name, "content");
  EXPECT_EQ(cache.get(name), "content");
  const std::string path = folder.file("cache/" + name);
  const std::string whole = read_file(path);
  for (size_t at = 0; at < whole.size(); ++at) {
    std::string damaged = whole;
    damaged[at] ^= 1;
    write_file(path, damaged);
    EXPECT_FALSE(cache.get(name));
    write_file(path, whole.substr(0, at));
    EXPECT_FALSE(cache.get(name));
  }
}

TEST(DiskCache, AFullDiskWarnsAndLeavesNothingBehind) {
  const TemporaryFolder folder;
  DiskCache cache(folder.file("cache"), 1 << 20);
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit tight{100, before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tight);
  cache.put(entry_name(EntryKind::kBinary, digest("key")), std::string(5000, 'x'));
  setrlimit(RLIMIT_FSIZE, &before);
  std::ignore = std::signal(SIGXFSZ, handler);
  EXPECT_NE(cache.warning().find("cannot be written"), std::string::npos);
  EXPECT_TRUE(std::filesystem::is_empty(folder.file("cache")));
}

}  // namespace
}  // namespace kiln
