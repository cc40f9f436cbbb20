#include "standalone/model.h"

#include "base/error.h"
#include "package/requirements.h"
#include "runtime/cuda_driver.h"
#include "runtime/executor.h"
#include "standalone/native_host.h"

namespace kiln::standalone {
namespace {

using package::Source;

Tensor on_host(const package::Weight& weight) {
  return {nullptr, nullptr, weight.type, Device(), weight.sizes, weight.strides};
}

// With the same strides.
Tensor copy_on(Device device, const Tensor& tensor) {
  Tensor made = tensor;
  made.device = device;
  made.allocate();
  transfer(made, tensor, nullptr);
  return made;
}

bool is_kept_on_gpu(const package::Weight& weight) {
  return weight.device.is_cuda() && !weight.is_state;
}

// For each weight, the last folding that reads it, or their number if it is needed after them.
std::vector<size_t> find_last_uses(const package::Package& package, const package::Build& build) {
  const size_t end = build.foldings.size();
  std::vector<size_t> last(package.weights.size());
  const auto note = [&](const package::Routine& routine, size_t when) {
    for (const Source& source : routine.sources) {
      if (source.kind == Source::Kind::kWeight) last[source.number] = when;
    }
  };
  for (size_t k = 0; k < end; ++k) note(build.foldings[k], k);
  for (const package::Variant& variant : build.variants) note(variant.routine, end);
  for (size_t k = 0; k < last.size(); ++k) {
    if (package.weights[k].is_optional || package.weights[k].is_state) last[k] = end;
  }
  return last;
}

}  // namespace

Model::Model(package::Package opened)
    : package(std::move(opened)), build(package.builds[choose_build(package)]) {
  for (const package::Variant& variant : build.variants) {
    for_each_program(variant.routine.program, [&](const Program& program) {
      for (const Buffer& buffer : program.buffers) gpu = std::max(gpu, buffer.device);
    });
  }
}

Model::~Model() {
  if (!gpu.is_cuda()) return;
  weights_.reset();
  try {
    CudaDevice::get(gpu).release_idle_memory();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): without a driver there is no memory
  }
}

void Model::use_host(const KilnHost* given) {
  if (given != nullptr && (given->bytes < sizeof *given || given->find == nullptr ||
                           given->call == nullptr || given->thread_count == nullptr))
    fail(Fault::kInput, "the host is incomplete");
  host = given;
  if (const auto needed = pytorch_ops(build); !needed.empty() && host == nullptr) {
    fail(Fault::kEnvironment, "it needs the libtorch host for ", join(needed),
         ". Link kiln::torch, and load it with kiln::torch_host().");
  }
  for (const package::Variant& variant : build.variants) {
    for_each_host_call(variant.routine.program, [&](const Call& call) {
      const void* op = ops[{call.name, call.writes_out}] =
          host != nullptr ? host->find(call.name.c_str(), call.writes_out ? 1 : 0) : nullptr;
      if (op == nullptr)
        fail(Fault::kEnvironment, "the host has no op ", call.name,
             ". Load the library that defines it first.");
    });
  }
}

void Model::load_weights() {
  std::vector<std::shared_ptr<const void>> owners = own_weights(package);
  // Weights that share their bytes in the file share their memory on a GPU.
  std::map<std::tuple<const void*, int64_t, Device>, Tensor> placed;
  std::vector<Tensor> stored;
  for (const package::Weight& weight : package.weights) {
    Tensor& tensor = stored.emplace_back(on_host(weight));
    tensor.owner = std::move(owners[stored.size() - 1]);
    tensor.data = const_cast<char*>(weight.data.data());
    if (!is_kept_on_gpu(weight)) continue;
    Tensor& on_gpu = placed[{tensor.data, tensor.bytes(), weight.device}];
    if (!on_gpu.owner) on_gpu = copy_on(weight.device, tensor);
    tensor = {on_gpu.owner, on_gpu.data, weight.type, weight.device, weight.sizes, weight.strides};
  }
  placed.clear();
  fold_and_adopt(std::move(stored));
}

void Model::replace_weights(std::span<const std::string> names, std::span<const Tensor> tensors) {
  std::vector<package::Given> described;
  described.reserve(tensors.size());
  for (const Tensor& own : tensors) described.push_back({own.type, own.device, own.sizes});
  const std::vector<int> positions = match_weights(package, names, described);
  std::vector<Tensor> stored = weights()->stored;
  for (size_t k = 0; k < stored.size(); ++k) {
    if (positions[k] < 0) continue;
    const package::Weight& weight = package.weights[k];
    const Tensor& given = tensors[positions[k]];
    stored[k] = on_host(weight);
    stored[k].allocate();
    copy(stored[k], given.device.is_cuda() ? copy_on(Device(), given) : given, nullptr);
    if (is_kept_on_gpu(weight)) stored[k] = copy_on(weight.device, stored[k]);
  }
  fold_and_adopt(std::move(stored));
}

std::shared_ptr<const Weights> Model::weights() {
  const std::scoped_lock lock(swapping_);
  return weights_;
}

// A run lets go of each argument after its last use, so few weights are ever held in both forms.
void Model::fold_and_adopt(std::vector<Tensor> stored) {
  const std::vector<size_t> last_uses = find_last_uses(package, build);
  std::vector<Tensor> folded;
  for (size_t k = 0; k < build.foldings.size(); ++k) {
    const auto& [program, sources] = build.foldings[k];
    Executor executor(LoadedProgram(program, std::make_unique<NativeHost>(*this),
                                    std::make_shared<ScratchPool>()),
                      nullptr);
    auto& own_host = static_cast<NativeHost&>(executor.host());
    std::vector<HostValue> arguments;
    arguments.reserve(sources.size());
    for (const Source& source : sources) arguments.push_back(own_host.own(stored[source.number]));
    for (size_t number = 0; number < stored.size(); ++number) {
      if (last_uses[number] == k) stored[number] = {};
    }
    Executor::Progress progress;
    const HostValue results = executor.run(std::move(arguments), progress).results;
    if (!results) fail(Fault::kInput, "the weights cannot be folded");
    std::ranges::move(NativeHost::unpack(results), std::back_inserter(folded));
  }
  // Calls may come on any stream.
  if (const auto last = std::ranges::find_if(
          folded, [](const Tensor& own) { return own.device.is_cuda() && own.bytes() != 0; });
      last != folded.end()) {
    char first = 0;
    CudaDevice::get(last->device).read(&first, last->data, 1, nullptr);
  }
  std::shared_ptr<const Weights> other =
      std::make_shared<Weights>(Weights{std::move(stored), std::move(folded)});
  const std::scoped_lock lock(swapping_);
  weights_.swap(other);
}

}  // namespace kiln::standalone
