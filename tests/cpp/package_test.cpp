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
#include "package/placement.h"
#include "package/requirements.h"
#include "runtime/control_flow.h"
#include "runtime/gpu_code.h"
#include "standalone/safetensors.h"

namespace kiln {
namespace {

constexpr const char* kFixture = KILN_FIXTURES "/tally-v1.kiln";
constexpr const char* kCounter = KILN_FIXTURES "/counter-v2.kiln";
constexpr const char* kHalving = KILN_FIXTURES "/halving-v2.kiln";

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

// A file with the counter's one weight, all of whose elements have this value.
std::string safetensors_of(float value) {
  const std::string header =
      R"({"__metadata__":{"a":"\"}"},"weight":{"dtype":"F32","shape":[64,4],"data_offsets":[0,1024]}})";
  const uint64_t length = header.size();
  const std::vector<float> values(256, value);
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header +
         std::string(reinterpret_cast<const char*>(values.data()), 1024);
}

#ifdef __x86_64__

// On ones, the counter gives eight times its weight, plus the number of rows that it has seen.
TEST(CApi, EachSizeFindsItsVariantAndTheyShareTheState) {
  EXPECT_EQ(kiln_api_version(), KILN_API_VERSION);
  Instance instance{Model(kCounter)};
  EXPECT_EQ(total_after(instance, 3), 11);
  EXPECT_EQ(total_after(instance, 1), 12);
  Rows none(1);
  none.sizes[0] = 0;
  EXPECT_EQ(instance.run({none.tensor()}).at(0)->dl_tensor.shape[0], 0);
  EXPECT_EQ(total_after(instance, 100), 112);
}

TEST(CApi, NewWeightsReachEveryInstanceOrChangeNothing) {
  Model model(kCounter);
  Instance instance(model);
  model.set_weights({{"weight", Rows(64).tensor()}});
  EXPECT_EQ(total_after(instance, 2), 10);
  const TemporaryFolder folder;
  folder.write("new.safetensors", safetensors_of(3));
  model.load_weights(folder.file("new.safetensors"));
  EXPECT_EQ(total_after(instance, 2), 28);
  EXPECT_EQ(error_of([&] { model.set_weights({{"weight", Rows(63).tensor()}}); }),
            R"(the weight "weight" must be float32[64, 4], but is float32[63, 4])");
  EXPECT_EQ(error_of([&] { model.set_weights({}); }), R"(the weight "weight" is missing)");
  EXPECT_EQ(total_after(instance, 1), 29);
}

TEST(CApi, ACallSeesTheOldWeightsOrTheNew) {
  Model model(kCounter);
  const TemporaryFolder folder;
  for (const int value : {1, 3})
    folder.write(cat(value), safetensors_of(static_cast<float>(value)));
  const std::jthread replacer([&] {
    for (int turn = 0; turn < 200; ++turn)
      model.load_weights(folder.file(turn % 2 != 0 ? "1" : "3"));
  });
  Instance instance(model);
  for (int call = 1; call <= 2000; ++call) {
    const float scaled = total_after(instance, 1) - static_cast<float>(call);
    ASSERT_TRUE(scaled == 8 || scaled == 24) << scaled;
  }
}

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

void fuzz_the_reader(const char* path, bool spoils_programs) {
  const std::string whole = read_file(path);
  std::mt19937 random(0);
  int accepted = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    std::string bytes = whole;
    package::Header header;
    std::memcpy(&header, bytes.data(), sizeof header);
    const size_t skipped = spoils_programs ? 0 : header.program_bytes;
    spoil(std::span(bytes).subspan(sizeof header + skipped,
                                   header.program_bytes + header.manifest_bytes - skipped),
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

TEST(Fuzz, ThePackageReaderRefusesOrAccepts) {
  fuzz_the_reader(kFixture, true);
  fuzz_the_reader(kCounter, true);
  fuzz_the_reader(kCounter, false);
  fuzz_the_reader(kHalving, true);
}

TEST(Package, ACallThatDoesNotFitItsBodiesIsRefused) {
  const Program program = package::open(kHalving).builds[0].variants[0].routine.program;
  const auto is_branch = [](const Step& step) {
    const auto* call = std::get_if<Call>(&step.action);
    return call != nullptr && builtin::runs_bodies(*call);
  };
  const Call whole = std::get<Call>(std::ranges::find_if(program.steps, is_branch)->action);
  EXPECT_EQ(error_of([&] { check_bodies(program, whole); }), "");
  const std::array<std::function<void(Call&)>, 4> spoilers{
      [&](Call& call) { call.arguments[0].expr = program.context->constant(1); },
      [](Call& call) { call.arguments[3].items.pop_back(); },
      [](Call& call) { call.arguments.pop_back(); },
      [](Call& call) { call.name = builtin::kWhile; }};
  for (const auto& spoil_call : spoilers) {
    Call call = whole;
    spoil_call(call);
    EXPECT_NE(error_of([&] { check_bodies(program, call); }), "");
  }
}

TEST(Package, AllThatWasOnOneGpuMovesToAnother) {
  package::Package package = package::open(kHalving);
  package::Variant& variant = package.builds[0].variants[0];
  Program& body = variant.routine.program.bodies[0];
  package.inputs[0].device = body.buffers.back().device = {3};
  variant.constants.push_back({"device", "cuda:3"});
  move_to_gpu(package, 1);
  EXPECT_EQ(package.inputs[0].device, Device{1});
  EXPECT_EQ(body.buffers.back().device, Device{1});
  EXPECT_EQ(variant.constants.back().value, "cuda:1");
  EXPECT_TRUE(package.outputs[0].device.is_host());
  package.outputs[0].device = {0};
  EXPECT_NE(error_of([&] { move_to_gpu(package, 2); }).find("uses both"), std::string::npos);
}

TEST(Package, ANewerGpuIsGivenThePtx) {
  const std::string both = join_gpu_code("cubin", "ptx", 80);
  EXPECT_EQ(gpu_code_for(both, 86), "cubin");
  EXPECT_EQ(gpu_code_for(both, 90), std::string("ptx") + '\0');
  const std::string only(100, 'c');
  EXPECT_EQ(gpu_code_for(only, 90), only);
}

TEST(Fuzz, APackageThatIsCutAnywhereIsRefused) {
  const std::string whole = read_file(kCounter);
  for (size_t bytes = 1; bytes < whole.size(); bytes += 1 + bytes / 16) {
    const std::string error = error_of([&] { package::read(whole.substr(0, bytes)); });
    ASSERT_TRUE(error.starts_with("the package is truncated")) << bytes << error;
  }
}

TEST(Fuzz, NoTensorOfASafetensorsFileLiesOutsideIt) {
  const std::string whole = safetensors_of(1);
  std::mt19937 random(0);
  int refused = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    std::string bytes =
        whole.substr(0, trial % 8 != 0 ? whole.size() : 1 + random() % whole.size());
    spoil(std::span(bytes).first(std::min<size_t>(bytes.size(), 104)), random);
    standalone::NamedTensors found;
    refused += error_of([&] { found = standalone::parse_safetensors(bytes); }).empty() ? 0 : 1;
    for (const standalone::Tensor& tensor : found.tensors)
      ASSERT_LE(static_cast<char*>(tensor.data) - bytes.data() + tensor.bytes(), std::ssize(bytes));
  }
  EXPECT_GT(refused, 10000);
  EXPECT_LT(refused, 20000);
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
