#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <map>
#include <random>

#include "base/error.h"
#include "package/header.h"
#include "package/package.h"

namespace kiln::package {
namespace {

size_t padded(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

// A file beside `path` that takes its place only if it is finished.
class Draft {
 public:
  explicit Draft(const std::string& path)
      : path_(path),
        own_path_(cat(path, '.', std::random_device()(), ".partial")),
        file_(::open(own_path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
    check(file_ >= 0);
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() {
    if (file_ >= 0) close(file_);
    unlink(own_path_.c_str());
  }

  // Pads it to whole blocks.
  void add(std::string_view bytes) {
    const size_t whole = bytes.size() / kAlignment * kAlignment;
    std::string tail(bytes.substr(whole));
    tail.resize(padded(tail.size()));
    for (const std::string_view part : {bytes.substr(0, whole), std::string_view(tail)}) {
      checksum_.add(part);
      put(part, end_);
      end_ += part.size();
    }
  }

  void finish(Header header) {
    header.file_bytes = end_;
    header.checksum = checksum_.value(header);
    put({reinterpret_cast<const char*>(&header), sizeof header}, 0);
    // Some file systems report a full disk only now.
    check(fsync(file_) == 0);
    check(close(std::exchange(file_, -1)) == 0);
    check(rename(own_path_.c_str(), path_.c_str()) == 0);
    sync_folder();
  }

 private:
  void check(bool succeeded) const {
    if (!succeeded) fail(Fault::kEnvironment, "cannot write ", path_, ": ", std::strerror(errno));
  }

  // Not every folder allows this. Without it, a power cut may bring the earlier file back, whole.
  void sync_folder() const {
    const std::string name = path_.substr(0, path_.rfind('/') + 1) + '.';
    const int folder = ::open(name.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0) return;
    fsync(folder);
    close(folder);
  }

  void put(std::string_view bytes, size_t at) const {
    while (!bytes.empty()) {
      const ssize_t written = pwrite(file_, bytes.data(), bytes.size(), static_cast<off_t>(at));
      if (written < 0 && errno == EINTR) continue;
      check(written > 0);
      bytes.remove_prefix(written);
      at += written;
    }
  }

  std::string path_;
  std::string own_path_;
  int file_;
  size_t end_ = sizeof(Header);
  Checksum checksum_;
};

class Blobs {
 public:
  // As the manifest names it.
  std::string place(std::string_view bytes) {
    const auto [entry, is_new] = offsets_.try_emplace({bytes.data(), bytes.size()}, end_);
    if (is_new) {
      all.push_back(bytes);
      end_ += padded(bytes.size());
    }
    return cat("at ", entry->second, " bytes ", bytes.size());
  }

  std::vector<std::string_view> all;

 private:
  std::map<std::pair<const char*, size_t>, size_t> offsets_;
  size_t end_ = 0;
};

std::string type_text(ElementType type) { return cat("code ", type.code, " bits ", type.bits); }

std::string print(const Port& port) {
  return cat(quoted(port.name), ' ', type_text(port.type), " device ", port.device.cuda_index, " [",
             join(port.sizes), "]\n");
}

std::string list_binaries(const Program& program, Blobs& blobs) {
  std::map<std::string, const Binary*> binaries;
  for (const Step& step : program.steps) {
    if (const auto* launch = std::get_if<Launch>(&step.action))
      binaries[launch->binary->id()] = launch->binary.get();
  }
  for (const Segment& segment : program.segments) {
    if (segment.copier) binaries[segment.copier->binary->id()] = segment.copier->binary.get();
  }
  std::string text;
  for (const auto& [id, binary] : binaries)
    text += cat("binary ", quoted(id), ' ', blobs.place(binary->bytes()), '\n');
  return text;
}

std::string manifest(const Package& package, Blobs& blobs) {
  std::string text =
      cat("target ", quoted(package.cpu_level), " gpu ", package.gpu_architecture, '\n');
  text += list_binaries(package.program, blobs);
  for (const Port& port : package.inputs) text += "input " + print(port);
  for (const Port& port : package.outputs) text += "output " + print(port);
  for (const Source& source : package.sources) {
    text += "argument ";
    if (source.kind == Source::Kind::kInput) {
      text += cat("input ", source.number, '\n');
    } else if (source.kind == Source::Kind::kSize) {
      text += "size\n";
    } else {
      text += cat(source.kind == Source::Kind::kState ? "state " : "weight ", quoted(source.name),
                  ' ', type_text(source.type), ' ', blobs.place(source.data), '\n');
    }
  }
  for (const auto& [kind, value] : package.constants)
    text += cat("constant ", quoted(kind), ' ', quoted(value), '\n');
  return text + cat("structure ", quoted(package.structure), '\n');
}

}  // namespace

void write(const Package& package, const std::string& path) {
  Blobs blobs;
  const std::string program = print(package.program);
  const std::string contents = manifest(package, blobs);
  Draft draft(path);
  draft.add(program);
  draft.add(contents);
  for (const std::string_view blob : blobs.all) draft.add(blob);
  draft.finish({.version = kFormatVersion,
                .program_bytes = program.size(),
                .manifest_bytes = contents.size()});
}

}  // namespace kiln::package
