// Trusts no number in the file. Its kernels are another matter: they are native code.
#include <algorithm>
#include <cstring>
#include <map>

#include "base/error.h"
#include "package/header.h"
#include "package/package.h"

namespace kiln::package {
namespace {

constexpr uint64_t kLongestText = uint64_t{256} << 20;
constexpr size_t kHighestRank = 64;

template <typename... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  fail(Fault::kInput, parts...);
}

Header read_header(std::string_view bytes) {
  Header header;
  const std::string_view magic(kMagic.data(), kMagic.size());
  if (bytes.empty() || !magic.starts_with(bytes.substr(0, magic.size())))
    refuse("this is not a Kiln package");
  if (bytes.size() < sizeof header) refuse("the package is truncated within its header");
  std::memcpy(&header, bytes.data(), sizeof header);
  if (header.version > kFormatVersion) {
    refuse("the package has format version ", header.version, ", and this Kiln reads up to ",
           kFormatVersion, ". Use a newer Kiln.");
  }
  if (bytes.size() < header.file_bytes)
    refuse("the package is truncated: it has ", bytes.size(), " of its ", header.file_bytes,
           " bytes");
  if (header.program_bytes > kLongestText || header.manifest_bytes > kLongestText)
    refuse("the package is damaged: it declares a text of more than ", kLongestText, " bytes");
  Checksum checksum;
  checksum.add(bytes.substr(sizeof header));
  if (header.version == 0 || bytes.size() != header.file_bytes || bytes.size() % kAlignment != 0 ||
      header.zeros != Header().zeros || checksum.value(header) != header.checksum)
    refuse("the package is damaged: its checksum does not match");
  return header;
}

// Takes it, and its padding, off the front.
std::string_view take_section(std::string_view& rest, size_t bytes) {
  if (bytes > rest.size()) refuse("a section runs past the end");
  const std::string_view section = rest.substr(0, bytes);
  rest.remove_prefix((bytes + kAlignment - 1) / kAlignment * kAlignment);
  return section;
}

class Reader {
 public:
  Reader(const Header& header, std::string_view rest)
      : program_text_(take_section(rest, header.program_bytes)),
        in_(take_section(rest, header.manifest_bytes)),
        blobs_(rest) {}

  Package run() {
    in_.expect("target");
    package_.cpu_level = in_.string_literal();
    package_.gpu_architecture = bounded("gpu", 0, 9999);
    std::map<std::string, std::shared_ptr<Binary>> binaries;
    size_t room = blobs_.size();
    while (in_.accept("binary")) {
      const std::string id = in_.string_literal();
      const std::string_view code = blob();
      if (code.size() > room) in_.reject("the binaries are larger than the file");
      room -= code.size();
      binaries[id] = std::make_shared<Binary>(std::string(code));
    }
    package_.program =
        parse_program(program_text_, [&](const std::string& id) { return binaries[id]; });
    verify(package_.program);
    while (in_.accept("input")) package_.inputs.push_back(port());
    while (in_.accept("output")) package_.outputs.push_back(port());
    for (const int id : package_.program.arguments)
      package_.sources.push_back(source(package_.program.buffers[id]));
    while (in_.accept("constant"))
      package_.constants.push_back({in_.string_literal(), in_.string_literal()});
    in_.expect("structure");
    package_.structure = in_.string_literal();
    if (in_.peek() != '\0') in_.reject("expected the end");
    check_calls();
    return std::move(package_);
  }

 private:
  int bounded(std::string_view keyword, int64_t lo, int64_t hi) {
    const int64_t value = in_.integer_after(keyword);
    if (value < lo || value > hi) in_.reject(cat(keyword, " is out of range"));
    return static_cast<int>(value);
  }

  std::string_view blob() {
    const auto offset = static_cast<uint64_t>(in_.integer_after("at"));
    const auto bytes = static_cast<uint64_t>(in_.integer_after("bytes"));
    if (offset % kAlignment != 0 || offset > blobs_.size() || bytes > blobs_.size() - offset)
      in_.reject("it lies outside the file");
    return blobs_.substr(offset, bytes);
  }

  ElementType type() {
    const ElementType own{bounded("code", 0, 255), bounded("bits", 8, 128)};
    if (own.bits % 8 != 0) in_.reject("an element must be whole bytes");
    return own;
  }

  Port port() {
    Port own{in_.string_literal(), type(), {bounded("device", -1, 1023)}};
    in_.list("[", "]", [&] {
      if (own.sizes.size() == kHighestRank) in_.reject("the rank is too high");
      own.sizes.push_back(sym::parse(in_, *package_.program.context));
    });
    return own;
  }

  Source source(const Buffer& buffer) {
    in_.expect("argument");
    if (in_.accept("size")) {
      if (!buffer.number) in_.reject("the argument is no size");
      return {Source::Kind::kSize};
    }
    if (buffer.number) in_.reject("the argument is a size");
    const bool is_state = in_.accept("state");
    if (!is_state && !in_.accept("weight"))
      return {Source::Kind::kInput, bounded("input", 0, std::ssize(package_.inputs) - 1)};
    Source own{is_state ? Source::Kind::kState : Source::Kind::kWeight, 0, in_.string_literal(),
               type(), blob()};
    const bool has_type =
        buffer.dtype == DType::kOpaque || bytes_of(buffer.dtype) * 8 == own.type.bits;
    if (!has_type || (buffer.is_written && !is_state) ||
        !fits(buffer, static_cast<int64_t>(own.data.size() * 8) / own.type.bits))
      in_.reject("the weight does not fit its argument");
    return own;
  }

  static bool fits(const Buffer& buffer, int64_t elements) {
    double last = 0;
    bool is_empty = false;
    for (size_t dim = 0; dim < buffer.sizes.size(); ++dim) {
      const int64_t size = buffer.sizes[dim].constant().value_or(-1);
      const int64_t stride = buffer.strides[dim].constant().value_or(-1);
      if (size < 0 || stride < 0) return false;
      is_empty |= size == 0;
      last += static_cast<double>(size - 1) * static_cast<double>(stride);
    }
    return is_empty || last < static_cast<double>(elements);
  }

  void check_calls() const {
    const std::vector<Argument>& results =
        std::get<Call>(package_.program.steps.back().action).arguments;
    if (std::ranges::count(results, Argument::Kind::kTensor, &Argument::kind) !=
            std::ssize(results) ||
        results.size() != package_.outputs.size())
      refuse("the outputs are not the program's");
    for (const Step& step : package_.program.steps) {
      const auto* call = std::get_if<Call>(&step.action);
      if (call == nullptr) continue;
      const auto is_constant = [&](int k) { return k >= 0 && k < std::ssize(package_.constants); };
      bool is_sound = call->function < 0 || is_constant(call->function);
      for_each_leaf(call->arguments, [&](const Argument& argument) {
        is_sound &= argument.kind != Argument::Kind::kObject || is_constant(argument.number);
      });
      if (!is_sound) refuse("a call names no constant");
    }
  }

  std::string_view program_text_;
  Scanner in_;
  std::string_view blobs_;
  Package package_;
};

}  // namespace

Package read(std::string_view bytes) {
  const Header header = read_header(bytes);
  try {
    return Reader(header, bytes.substr(sizeof header)).run();
  } catch (const Error& error) {
    refuse("the package is malformed: ", error.what());
  }
}

}  // namespace kiln::package
