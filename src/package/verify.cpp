#include <algorithm>

#include "base/error.h"
#include "package/manifest.h"
#include "package/requirements.h"

namespace kiln::package {
namespace {

constexpr size_t kHighestRank = 64;

void require(bool condition, std::string_view problem) {
  if (!condition) fail(Fault::kInput, problem);
}

bool lies_within_its_data(const Weight& weight) {
  if (weight.sizes.size() != weight.strides.size() || weight.sizes.size() > kHighestRank)
    return false;
  double last = 0;
  bool is_empty = false;
  for (size_t dim = 0; dim < weight.sizes.size(); ++dim) {
    const int64_t size = weight.sizes[dim];
    if (size < 0 || weight.strides[dim] < 0) return false;
    is_empty |= size == 0;
    last += static_cast<double>(size - 1) * static_cast<double>(weight.strides[dim]);
  }
  const size_t elements = weight.data.size() * 8 / weight.type.bits;
  return is_empty || last < static_cast<double>(elements);
}

bool fits(const Weight& weight, const Buffer& buffer) {
  const auto is_equal = [](int64_t size, Expr e) { return e.is(size); };
  return (buffer.dtype == DType::kOpaque || bytes_of(buffer.dtype) * 8 == weight.type.bits) &&
         (weight.is_state || !buffer.is_written) &&
         std::ranges::equal(weight.sizes, buffer.sizes, is_equal);
}

// How many there are of each kind of source but weights, and of constants.
struct Counts {
  size_t inputs = 0;
  size_t folded = 0;
  size_t numbers = 0;
  size_t constants = 0;
};

bool is_among(int number, size_t count) { return number >= 0 && std::cmp_less(number, count); }

bool can_be_passed(const Source& source, const Buffer& buffer, const Package& package,
                   const Counts& counts) {
  if (static_cast<bool>(buffer.number) != (source.kind == Source::Kind::kNumber)) return false;
  switch (source.kind) {
    case Source::Kind::kInput:
      return is_among(source.number, counts.inputs);
    case Source::Kind::kWeight:
      return is_among(source.number, package.weights.size()) &&
             fits(package.weights[source.number], buffer);
    case Source::Kind::kFolded:
      return is_among(source.number, counts.folded) && !buffer.is_written;
    default:
      return is_among(source.number, counts.numbers);
  }
}

// Gives the number of its results.
size_t verify(const Routine& routine, const Package& package, const Counts& counts) {
  const auto& [program, sources] = routine;
  require(sources.size() == program.arguments.size(), "the arguments are not the program's");
  for (size_t k = 0; k < sources.size(); ++k) {
    require(can_be_passed(sources[k], program.buffers[program.arguments[k]], package, counts),
            "an argument does not fit its program");
  }
  std::set<int> constants = constants_needed(program);
  for (const Step& step : program.steps) {
    const auto* call = std::get_if<Call>(&step.action);
    if (call != nullptr && call->function >= 0) constants.insert(call->function);
  }
  for (const int constant : constants)
    require(is_among(constant, counts.constants), "a call names no constant");
  const std::vector<Argument>& results = std::get<Call>(program.steps.back().action).arguments;
  require(
      std::ranges::count(results, Argument::Kind::kTensor, &Argument::kind) == std::ssize(results),
      "a result is no tensor");
  return results.size();
}

}  // namespace

void verify(const Package& package) {
  size_t input_sizes = 0;
  for (const Port& port : package.inputs) input_sizes += port.sizes.size();
  for (const std::vector<Port>* ports : {&package.inputs, &package.outputs}) {
    for (const Port& port : *ports)
      require(port.sizes.size() <= kHighestRank, "the rank is too high");
  }
  require(std::ranges::all_of(package.weights, lies_within_its_data),
          "a weight reaches beyond its data");
  require(!package.builds.empty(), "it has no target");
  for (const Build& build : package.builds) {
    size_t folded = 0;
    for (const Routine& folding : build.foldings) {
      require(pytorch_ops(folding.program).empty(), "a folding calls PyTorch");
      folded += verify(folding, package, {});
      for (const Source& source : folding.sources)
        require(!package.weights[source.number].is_state, "a mutable buffer is folded");
    }
    require(!build.variants.empty(), "a target has no variant");
    for (const auto& [domain, routine, constants] : build.variants) {
      require(domain.given.size() == input_sizes, "a variant is for other inputs");
      const Counts counts{package.inputs.size(), folded, domain.numbers.size(), constants.size()};
      require(verify(routine, package, counts) == package.outputs.size(),
              "the outputs are not the program's");
    }
  }
}

}  // namespace kiln::package
