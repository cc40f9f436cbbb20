// A length of 64 bits, that much JSON, and then the data. It trusts no number in the file.
#include "standalone/safetensors.h"

#include <algorithm>
#include <cstring>
#include <filesystem>

#include "base/error.h"

namespace kiln::standalone {
namespace {

struct NamedType {
  std::string_view name;
  package::ElementType type;
};

// Each has DLPack's code.
constexpr std::array<NamedType, 16> kTypes{{{"I8", {0, 8}},
                                            {"I16", {0, 16}},
                                            {"I32", {0, 32}},
                                            {"I64", {0, 64}},
                                            {"U8", {1, 8}},
                                            {"U16", {1, 16}},
                                            {"U32", {1, 32}},
                                            {"U64", {1, 64}},
                                            {"F16", {2, 16}},
                                            {"F32", {2, 32}},
                                            {"F64", {2, 64}},
                                            {"BF16", {4, 16}},
                                            {"F8_E4M3", {10, 8}},
                                            {"F8_E5M2", {12, 8}},
                                            {"C64", {5, 64}},
                                            {"BOOL", {6, 8}}}};

// Takes a run of \uXXXX off the front of `rest`, and gives it as UTF-8.
std::string take_code_units(std::string_view& rest, const Scanner& in) {
  constexpr size_t kLength = 6;
  std::u16string units;
  for (; rest.starts_with("\\u"); rest.remove_prefix(kLength)) {
    const std::string_view digits = rest.substr(2, kLength - 2);
    uint16_t unit = 0;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), unit, 16).ptr;
    if (end - rest.data() != kLength) in.reject("unfinished escape");
    units += static_cast<char16_t>(unit);
  }
  try {
    return std::filesystem::path(units).string();
  } catch (const std::filesystem::filesystem_error&) {
    in.reject("half of a character");
  }
}

std::string json_string(Scanner& in) {
  constexpr std::string_view kLetters = "\"\\/bfnrt";
  constexpr std::string_view kMeanings = "\"\\/\b\f\n\r\t";
  std::string text;
  for (std::string_view rest = in.between_quotes(); !rest.empty();) {
    if (rest.starts_with("\\u")) {
      text += take_code_units(rest, in);
    } else if (rest[0] != '\\') {
      text += rest[0];
      rest.remove_prefix(1);
    } else {
      if (kLetters.find(rest[1]) == std::string_view::npos) in.reject("unknown escape");
      text += kMeanings[kLetters.find(rest[1])];
      rest.remove_prefix(2);
    }
  }
  return text;
}

template <typename Member>
void for_each_member(Scanner& in, const Member& member) {
  in.list("{", "}", [&] {
    const std::string key = json_string(in);
    in.expect(":");
    member(key);
  });
}

Tensor read_tensor(Scanner& in, std::string_view data) {
  std::string dtype;
  std::vector<int64_t> sizes;
  std::vector<int64_t> ends;
  for_each_member(in, [&](const std::string& key) {
    if (key == "dtype") {
      dtype = json_string(in);
    } else {
      in.list("[", "]", [&] { (key == "shape" ? sizes : ends).push_back(in.integer()); });
    }
  });
  const auto* const named = std::ranges::find(kTypes, dtype, &NamedType::name);
  if (named == kTypes.end()) fail(Fault::kInput, "has the unknown dtype ", kiln::quoted(dtype));
  if (ends.size() != 2 || ends[0] < 0 || ends[1] < ends[0] || ends[1] > std::ssize(data))
    fail(Fault::kInput, "lies outside the file");
  const Tensor tensor =
      Tensor::over({const_cast<char*>(data.data()) + ends[0], dl_device(Device()),
                    static_cast<int32_t>(sizes.size()), dl_type(named->type), sizes.data()});
  double bytes = named->type.bits / 8.0;
  for (const int64_t size : sizes) bytes *= static_cast<double>(size);
  if (bytes != static_cast<double>(ends[1] - ends[0]))
    fail(Fault::kInput, "has not as many bytes as its shape needs");
  return tensor;
}

}  // namespace

NamedTensors parse_safetensors(std::string_view bytes) {
  uint64_t length = 0;
  if (bytes.size() >= sizeof length) std::memcpy(&length, bytes.data(), sizeof length);
  if (length == 0 || length > bytes.size() - sizeof length)
    fail(Fault::kInput, "this is not a whole safetensors file");
  const std::string_view data = bytes.substr(sizeof length + length);
  NamedTensors found;
  Scanner in(bytes.substr(sizeof length, length));
  for_each_member(in, [&](const std::string& name) {
    if (name == "__metadata__") {
      if (!in.accept("null")) for_each_member(in, [&](const std::string&) { in.between_quotes(); });
      return;
    }
    try {
      found.tensors.push_back(read_tensor(in, data));
    } catch (const Error& error) {
      fail(Fault::kInput, "the tensor ", kiln::quoted(name), ' ', error.what());
    }
    found.names.push_back(name);
  });
  return found;
}

}  // namespace kiln::standalone
