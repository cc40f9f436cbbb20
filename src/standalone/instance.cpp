#include "standalone/instance.h"

#include "base/error.h"
#include "package/requirements.h"
#include "standalone/native_host.h"

namespace kiln::standalone {

Instance::Instance(std::shared_ptr<Model> model) : model_(std::move(model)) {
  const auto graph_counts = std::make_shared<GraphCounts>();
  for (const package::Variant& variant : model_->build.variants) {
    executors_.push_back(std::make_unique<Executor>(
        LoadedProgram(variant.routine.program, std::make_unique<NativeHost>(*model_, &variant),
                      model_->scratch),
        graph_counts));
  }
  const std::vector<package::Weight>& weights = model_->package.weights;
  for (int k = 0; k < std::ssize(weights); ++k) {
    const package::Weight& own = weights[k];
    if (!own.is_state) continue;
    state_[k] = {nullptr, nullptr, own.type, own.device, own.sizes, own.strides};
    state_[k].allocate();
  }
  reset(nullptr);
}

void Instance::reset(void* stream) {
  const std::scoped_lock lock(turn_.get());
  const std::shared_ptr<const Weights> weights = model_->weights();
  for (const auto& [number, tensor] : state_) transfer(tensor, weights->stored[number], stream);
}

std::vector<Tensor> Instance::run(std::span<const DLTensor> inputs, void* stream) {
  const package::Package& package = model_->package;
  std::vector<Tensor> given;
  std::vector<package::Given> described;
  given.reserve(inputs.size());
  for (const DLTensor& input : inputs) {
    try {
      const Tensor& own = given.emplace_back(Tensor::over(input));
      described.push_back({own.type, own.device, own.sizes});
    } catch (const Error& error) {
      const size_t k = given.size();
      fail(Fault::kInput, "input ",
           k < package.inputs.size() ? quoted(package.inputs[k].name) : cat(k), ' ', error.what());
    }
  }
  const package::Choice choice = choose_variant(package, model_->build, described);
  const std::vector<package::Source>& sources =
      model_->build.variants[choice.variant].routine.sources;
  Executor& executor = *executors_[choice.variant];
  auto& host = static_cast<NativeHost&>(executor.host());

  const std::scoped_lock lock(turn_.get());
  const std::shared_ptr<const Weights> weights = model_->weights();
  const auto content_of = [&](const package::Source& source) -> NativeHost::Content {
    const auto [kind, k] = source;
    switch (kind) {
      case package::Source::Kind::kInput:
        return given[k];
      case package::Source::Kind::kWeight:
        return package.weights[k].is_state ? state_.at(k) : weights->stored[k];
      case package::Source::Kind::kFolded:
        return weights->folded[k];
      default:
        return choice.numbers[k];
    }
  };
  host.stream = stream;
  std::vector<HostValue> arguments;
  arguments.reserve(sources.size());
  for (const package::Source& source : sources) arguments.push_back(host.own(content_of(source)));
  Executor::Progress progress;
  const HostValue results = executor.run(std::move(arguments), progress).results;
  if (!results) fail(Fault::kInput, package::kUnfitData);
  return NativeHost::unpack(results);
}

}  // namespace kiln::standalone
