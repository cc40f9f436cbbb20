// The C API on the fixture, and the readers on spoilt input. `make sanitize` makes these a fuzzer.
#include "package/package.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <random>
#include <thread>

#include "base/error.h"
#include "base/files.h"
#include "ir/graph.h"
#include "kiln/kiln.hpp"
#include "package/header.h"

namespace kiln {
namespace {

constexpr const char* kFixture = KILN_FIXTURES "/tally-v1.kiln";

std::string error_of(const std::function<void()>& body) {
  try {
    body();
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return "";
}

struct Rows {
  explicit Rows(int64_t count) : values(count * 8, 1), sizes{count, 4} {}
  // Every other value, from the second.
  DLTensor tensor() {
    return {values.data(),  {kDLCPU, 0},  2, {kDLFloat, 32, 1}, sizes.data(),
            strides.data(), sizeof(float)};
  }

  std::vector<float> values;
  std::array<int64_t, 2> sizes;
  std::array<int64_t, 2> strides{8, 2};
};

// The fixture adds its rows to a total that starts at 1, and that total to a softmax.
float total_after(Instance& instance, int64_t rows) {
  const std::vector<Output> outputs = instance.run({Rows(rows).tensor()});
  return std::floor(static_cast<const float*>(outputs.at(0)->dl_tensor.data)[rows * 4 - 1]);
}

#ifdef __x86_64__

TEST(CApi, InstancesHaveTheirOwnStateAndRunAtOnce) {
  const Model model(kFixture);
  EXPECT_STREQ(model.input(0).name, "x");
  std::vector<std::jthread> threads;
  for (int64_t rows : {1, 3, 20'000, 30'000}) {
    threads.emplace_back([&model, rows] {
      Instance instance(model);
      for (int call = 1; call <= 20; ++call)
        EXPECT_EQ(total_after(instance, rows), 1 + call * rows);
      instance.reset();
      EXPECT_EQ(total_after(instance, rows), 1 + rows);
    });
  }
}

TEST(CApi, BadInputIsNamedAndChangesNothing) {
  Instance instance{Model(kFixture)};
  Rows rows(2);
  const auto with = [&](const std::function<void(DLTensor&)>& spoil) {
    DLTensor tensor = rows.tensor();
    spoil(tensor);
    return error_of([&] { instance.run({tensor}); });
  };
  const std::string wanted = "input \"x\" must be float32[s0, 4] on cpu, with s0 from 1, but is ";
  EXPECT_EQ(with([](DLTensor& x) { x.dtype.code = kDLInt; }), wanted + "int32[2, 4] on cpu");
  EXPECT_EQ(with([](DLTensor& x) { x.ndim = 1; }), wanted + "float32[2] on cpu");
  EXPECT_EQ(with([](DLTensor& x) { x.device.device_type = kDLCUDA; }),
            wanted + "float32[2, 4] on cuda:0");
  EXPECT_EQ(with([](DLTensor& x) { x.data = nullptr; }), "input \"x\" has no data");
  EXPECT_EQ(error_of([&] { instance.run({}); }), "the model takes 1 inputs (x), but got 0");
  EXPECT_EQ(total_after(instance, 2), 3);
}

#endif

TEST(CApi, ACopyHasTheSameElementsInMemoryOfItsOwn) {
  Rows rows(3);
  rows.values.back() = 7;
  const Output copy = copy_to({kDLCPU, 0}, rows.tensor());
  rows.values.back() = 0;
  const DLTensor& own = copy->dl_tensor;
  EXPECT_EQ(static_cast<const float*>(own.data)[2 * own.strides[0] + 3 * own.strides[1]], 7);
  EXPECT_EQ(error_of([&] { copy_to({kDLCUDA, -1}, rows.tensor()); }),
            "a tensor to copy: is neither on the CPU nor on a CUDA device");
}

#ifdef __x86_64__
TEST(CApi, AModelOutlivesItsFile) {
  const TemporaryFolder folder;
  const std::string whole = read_file(kFixture);
  folder.write("model.kiln", whole);
  const Model model(folder.file("model.kiln"));
  const auto first_result = [&] {
    return *static_cast<const float*>(Instance(model).run({Rows(3).tensor()})[0]->dl_tensor.data);
  };
  const float expected = first_result();
  for (const size_t bytes : {whole.size(), size_t{0}}) {
    folder.write("model.kiln", std::string(bytes, '\0'));
    EXPECT_EQ(first_result(), expected);
  }
}
#endif

TEST(CApi, NullsAndMissingFilesAreErrors) {
  EXPECT_EQ(error_of([] { throw_if(kiln_instance_run(nullptr, nullptr, 0, nullptr, 0, nullptr)); }),
            "instance is null");
  EXPECT_TRUE(
      error_of([] { const Model model("/no/file"); }).starts_with("/no/file: cannot open it"));
}

// Overwrites a few places, with likely tokens or with other parts of the text.
void spoil(std::span<char> text, std::mt19937& random) {
  constexpr std::array<std::string_view, 10> kTokens{
      "0", "-1", "99", "9223372036854775807", " ", "[", "\"", "s1", "\\", "7"};
  for (size_t edits = 1 + random() % 3; edits-- > 0;) {
    const size_t at = random() % text.size();
    const size_t from = random() % text.size();
    const std::string piece(
        random() % 4 != 0 ? kTokens.at(random() % kTokens.size())
                          : std::string_view(text.data(), text.size()).substr(from, random() % 24));
    std::memcpy(&text[at], piece.data(), std::min(piece.size(), text.size() - at));
  }
}

TEST(Fuzz, ThePackageReaderRefusesOrAccepts) {
  const std::string whole = read_file(kFixture);
  std::mt19937 random(0);
  int accepted = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    std::string bytes = whole;
    package::Header header;
    std::memcpy(&header, bytes.data(), sizeof header);
    spoil(std::span(bytes).subspan(sizeof header, header.program_bytes + header.manifest_bytes),
          random);
    if (trial % 20 == 0) header.manifest_bytes = random() % (2 * bytes.size());
    package::Checksum checksum;
    checksum.add(std::string_view(bytes).substr(sizeof header));
    header.checksum = checksum.value(header);
    std::memcpy(bytes.data(), &header, sizeof header);
    const std::string error = error_of([&] {
      const package::Package package = package::read(bytes);
      for (const package::Port& port : package.inputs) describe(port);
    });
    ASSERT_TRUE(error.empty() || error.starts_with("the package is malformed")) << error;
    accepted += error.empty() ? 1 : 0;
  }
  EXPECT_GT(accepted, 10);
}

TEST(Fuzz, TheIrParserRefusesOrAccepts) {
  const std::string whole = R"(size s0 from 2 to 1024 hint 8
%0 = input f32[s0, 4] cpu () number 0 strides [4, 1]
%1 = view f32[4, 2*s0 + 1] cpu (%0) scalar 1.5 map [div(i1, 2), mod(i0 + 3, 4)] conditions [i1 + -1]
%2 = pointwise.exp f32[4, 2*s0 + 1] cpu (%1)
%3 = reduce.sum f32[4, 1] cpu (%2) dims [1] strides [1, 1] from "aten.sum"
%4 = return opaque[] cpu (%3) call "" (#0 [4][1] + 0, [int max(s0, 3), none])
)";
  ir::verify(*ir::parse(whole), "parsing");
  std::mt19937 random(0);
  int refused = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    std::string text = whole;
    spoil(text, random);
    refused += error_of([&] { ir::verify(*ir::parse(text), "parsing"); }).empty() ? 0 : 1;
  }
  EXPECT_GT(refused, 10000);
  EXPECT_LT(refused, 20000);
}

TEST(Fuzz, DeepNestingAndLongExpressionsAreRefused) {
  std::string nested = "%0 = input f32[";
  std::string long_sum = nested;
  for (int k = 0; k < 100'000; ++k) {
    nested += "min(";
    long_sum += "1 + ";
  }
  EXPECT_NE(error_of([&] { ir::parse(nested); }).find("nested too deeply"), std::string::npos);
  EXPECT_NE(error_of([&] { ir::parse(long_sum); }).find("too long"), std::string::npos);
}

}  // namespace
}  // namespace kiln
