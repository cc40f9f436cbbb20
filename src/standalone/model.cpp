#include "standalone/model.h"

#include "base/error.h"
#include "runtime/cuda_driver.h"
#include "standalone/native_host.h"

namespace kiln::standalone {
namespace {

using Kind = package::Source::Kind;

void find_ops(Model& model) {
  const std::vector<std::string> needed = model.package.pytorch_ops();
  if (!needed.empty() && model.host == nullptr) {
    fail(Fault::kEnvironment, "it needs the libtorch host for ", join(needed),
         ". Link kiln::torch, and load it with kiln::torch_host().");
  }
  for (const Step& step : model.package.program.steps) {
    const auto* call = std::get_if<Call>(&step.action);
    if (call == nullptr || call->name.empty() || builtin::serves(*call)) continue;
    const void* op = model.ops[{call->name, call->writes_out}] =
        model.host->find(call->name.c_str(), call->writes_out ? 1 : 0);
    if (op == nullptr)
      fail(Fault::kEnvironment, "the host has no op ", call->name,
           ". Load the library that defines it first.");
  }
}

// Tied weights share their bytes in the file, and so their memory here.
class Placer {
 public:
  void place(Tensor& tensor, std::string_view bytes) {
    const auto [entry, is_new] = placed_.try_emplace({bytes.data(), tensor.bytes(), tensor.device});
    if (is_new) {
      tensor.allocate();
      upload(tensor, bytes, nullptr);
      entry->second = tensor;
    }
    tensor.owner = entry->second.owner;
    tensor.data = entry->second.data;
  }

 private:
  std::map<std::tuple<const char*, int64_t, Device>, Tensor> placed_;
};

}  // namespace

Model::Model(const std::string& path, const KilnHost* given_host) : host(given_host) {
  if (host != nullptr && (host->bytes < sizeof *host || host->find == nullptr ||
                          host->call == nullptr || host->thread_count == nullptr))
    fail(Fault::kInput, "the host is incomplete");
  package = package::open(path);
  check_machine(package);
  find_ops(*this);
  for (const Buffer& buffer : package.program.buffers) gpu = std::max(gpu, buffer.device);
  Placer placer;
  weights.resize(package.sources.size());
  for (size_t k = 0; k < weights.size(); ++k) {
    const package::Source& source = package.sources[k];
    if (source.kind != Kind::kWeight && source.kind != Kind::kState) continue;
    const Buffer& buffer = package.program.buffers[package.program.arguments[k]];
    Tensor& weight = weights[k] = {package.file, const_cast<char*>(source.data.data()), source.type,
                                   buffer.device};
    for (const Expr size : buffer.sizes) weight.sizes.push_back(size->value);
    for (const Expr stride : buffer.strides) weight.strides.push_back(stride->value);
    if (source.kind == Kind::kWeight && buffer.device.is_cuda()) placer.place(weight, source.data);
  }
  forget_gpu_weights(package);
}

Model::~Model() {
  if (!gpu.is_cuda()) return;
  weights.clear();
  try {
    CudaDevice::get(gpu).release_idle_memory();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): without a driver there is no memory
  }
}

Instance::Instance(std::shared_ptr<Model> model)
    : model_(std::move(model)),
      tensors_(model_->weights),
      executor_(LoadedProgram(model_->package.program, std::make_unique<NativeHost>(*model_),
                              model_->scratch),
                std::make_shared<GraphCounts>()),
      host_(static_cast<NativeHost&>(executor_.host())) {
  for (size_t k = 0; k < tensors_.size(); ++k) {
    if (model_->package.sources[k].kind == Kind::kState) tensors_[k].allocate();
  }
  reset(nullptr);
}

void Instance::reset(void* stream) {
  const std::scoped_lock lock(turn_.get());
  for (size_t k = 0; k < tensors_.size(); ++k) {
    const package::Source& source = model_->package.sources[k];
    if (source.kind == Kind::kState) upload(tensors_[k], source.data, stream);
  }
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
  const std::vector<int64_t> sizes = check_inputs(package, described);

  const std::scoped_lock lock(turn_.get());
  host_.stream = stream;
  std::vector<HostValue> arguments;
  arguments.reserve(tensors_.size());
  for (size_t k = 0; k < tensors_.size(); ++k) {
    const package::Source& source = package.sources[k];
    const Buffer& buffer = package.program.buffers[package.program.arguments[k]];
    if (source.kind == Kind::kSize) {
      arguments.push_back(host_.own(sizes[buffer.number->value]));
    } else {
      arguments.push_back(
          host_.own(source.kind == Kind::kInput ? given[source.number] : tensors_[k]));
    }
  }
  Executor::Progress progress;
  const HostValue results = executor_.run(std::move(arguments), progress).results;
  if (!results) fail(Fault::kInput, "an op returned other sizes than it was exported with");
  return NativeHost::unpack(results);
}

}  // namespace kiln::standalone
