#include "standalone/native_host.h"

#include <bit>
#include <deque>

#include "base/error.h"

namespace kiln::standalone {
namespace {

// An instance's calls take turns, so the count needs no lock.
struct Counted {
  NativeHost::Content content;
  int references = 1;
};

NativeHost::Content& content_of(void* handle) { return static_cast<Counted*>(handle)->content; }
const Tensor& tensor_of(void* handle) { return std::get<Tensor>(content_of(handle)); }
KilnValue lend(void* tensor) { return {.kind = KILN_TENSOR, .tensor = tensor_of(tensor).lend()}; }

Tensor borrowed(const TensorInfo& info) {
  return {nullptr,
          info.data,
          element_type(info.dtype),
          info.device,
          {info.sizes.begin(), info.sizes.end()},
          {info.strides.begin(), info.strides.end()}};
}

KilnValueKind kind_of(const package::Constant& constant) {
  if (constant.kind == "dtype") return KILN_DTYPE;
  if (constant.kind == "device") return KILN_DEVICE;
  if (constant.kind == "layout") return KILN_LAYOUT;
  return constant.kind == "memory_format" ? KILN_MEMORY_FORMAT : KILN_NONE;
}

class Converter {
 public:
  Converter(const package::Variant& variant, std::span<void* const> tensors, Extents sizes)
      : variant_(variant), tensors_(tensors), sizes_(sizes) {}

  std::vector<KilnValue>& convert(const std::vector<Argument>& arguments) {
    std::vector<KilnValue>& values = lists_.emplace_back();
    for (const Argument& argument : arguments) values.push_back(convert(argument));
    return values;
  }

 private:
  KilnValue convert(const Argument& argument) {
    switch (argument.kind) {
      case Argument::Kind::kBool:
        return {.kind = KILN_BOOL, .integer = evaluate(argument.expr, sizes_)};
      case Argument::Kind::kInt:
        return {.kind = KILN_INT, .integer = evaluate(argument.expr, sizes_)};
      case Argument::Kind::kFloat:
        return {.kind = KILN_FLOAT, .real = std::bit_cast<double>(evaluate(argument.expr, sizes_))};
      case Argument::Kind::kString:
        return {.kind = KILN_STRING, .text = argument.text.c_str()};
      case Argument::Kind::kList:
        return {.kind = KILN_LIST,
                .integer = std::ssize(argument.items),
                .items = convert(argument.items).data()};
      case Argument::Kind::kTensor:
        return lend(tensors_[next_tensor_++]);
      case Argument::Kind::kObject: {
        const package::Constant& constant = variant_.constants[argument.number];
        return {.kind = kind_of(constant), .text = constant.value.c_str()};
      }
      default:
        return {};
    }
  }

  const package::Variant& variant_;
  std::span<void* const> tensors_;
  Extents sizes_;
  size_t next_tensor_ = 0;
  std::deque<std::vector<KilnValue>> lists_;
};

}  // namespace

HostValue NativeHost::own(Content content) { return {this, new Counted{std::move(content)}}; }

std::vector<Tensor> NativeHost::unpack(const HostValue& results) {
  return std::get<std::vector<Tensor>>(std::move(content_of(results.handle())));
}

void NativeHost::release(void* handle) {
  auto* counted = static_cast<Counted*>(handle);
  if (--counted->references == 0) delete counted;
}

HostValue NativeHost::share(void* handle) {
  ++static_cast<Counted*>(handle)->references;
  return {this, handle};
}

TensorInfo NativeHost::describe(void* tensor) { return tensor_of(tensor).info(); }

int64_t NativeHost::number_bits(void* number) { return std::get<int64_t>(content_of(number)); }

HostValue NativeHost::allocate(const TensorInfo& type) {
  Tensor tensor = borrowed(type);
  tensor.allocate([&](int64_t bytes) {
    if (variant_ == nullptr) return CudaDevice::get(type.device).allocate_lasting(bytes);
    return capture_ != nullptr ? capture_->take(bytes)
                               : CudaDevice::get(type.device).allocate(bytes, stream);
  });
  return own(std::move(tensor));
}

HostValue NativeHost::borrow(const TensorInfo& tensor) { return own(borrowed(tensor)); }

HostValue NativeHost::view(void* base, Extents sizes, Extents strides, int64_t offset) {
  Tensor tensor = tensor_of(base);
  if (offset != 0) tensor.data = static_cast<char*>(tensor.data) + offset * (tensor.type.bits / 8);
  tensor.sizes.assign(sizes.begin(), sizes.end());
  tensor.strides.assign(strides.begin(), strides.end());
  return own(std::move(tensor));
}

void NativeHost::copy(void* to, void* from) {
  constexpr const char* kCopy = "aten.copy_.default";
  const void* op = model_.host != nullptr ? model_.host->find(kCopy, 0) : nullptr;
  if (op == nullptr) return standalone::copy(tensor_of(to), tensor_of(from), stream);
  invoke(op, kCopy, std::array{lend(to), lend(from)});
}

std::vector<HostValue> NativeHost::invoke(const void* op, std::string_view name,
                                          std::span<const KilnValue> arguments) {
  std::vector<KilnValue> given;
  const auto give = [](void* receiver, const KilnValue* result) {
    static_cast<std::vector<KilnValue>*>(receiver)->push_back(*result);
  };
  const char* error = model_.host->call(op, arguments.data(), arguments.size(),
                                        dl_device(model_.gpu), stream, give, &given);
  std::vector<HostValue> results;
  for (const KilnValue& result : given) {
    if (result.kind == KILN_TENSOR) {
      results.push_back(own(Tensor::adopt(result.tensor)));
    } else if (result.kind == KILN_NONE) {
      results.push_back(own({}));
    } else {
      results.push_back(
          own(result.kind == KILN_FLOAT ? std::bit_cast<int64_t>(result.real) : result.integer));
    }
  }
  if (error != nullptr) fail(Fault::kInput, name, ": ", error);
  return results;
}

std::vector<HostValue> NativeHost::call(const Call& call, std::span<void* const> tensors,
                                        Extents sizes) {
  Converter converter(*variant_, tensors, sizes);
  std::vector<KilnValue>& arguments = converter.convert(call.arguments);
  if (call.writes_out) arguments.push_back(lend(tensors.back()));
  return invoke(model_.ops.at({call.name, call.writes_out}), call.name, arguments);
}

HostValue NativeHost::pack(const Call& /*call*/, std::span<void* const> tensors,
                           Extents /*sizes*/) {
  std::vector<Tensor> results;
  results.reserve(tensors.size());
  for (void* tensor : tensors) results.push_back(tensor_of(tensor));
  return own(std::move(results));
}

std::pair<int64_t, int64_t> NativeHost::draw(Device /*device*/, int64_t /*count*/) {
  fail(Fault::kInput, "a package leaves its random numbers to libtorch");
}

HostValue NativeHost::capture(Device device, void* users_stream, const CaptureNeeds& /*needs*/,
                              const std::function<void(void*)>& body, std::string& failure) {
  const std::unique_lock lock(model_.capturing, std::try_to_lock);
  const KilnHost* host = model_.ops.empty() ? nullptr : model_.host;
  // That handle names another stream on each thread, and those could not share memory.
  if (!lock || std::bit_cast<uintptr_t>(users_stream) == kCudaStreamPerThread ||
      (host != nullptr && host->begin_capture == nullptr))
    return {};
  try {
    capture_ = &model_.graph_memory.try_emplace({device, users_stream}, device, host).first->second;
    capture_->record([&](void* side_stream) { body(stream = side_stream); });
  } catch (const std::exception& error) {
    failure = error.what();
  }
  capture_ = nullptr;
  stream = users_stream;
  return failure.empty() ? own({}) : HostValue();
}

void NativeHost::on_all_threads(const std::function<void(int, int)>& body) {
  const int count = model_.host != nullptr ? model_.host->thread_count() : model_.thread_count;
  if (model_.host != nullptr && openmp_.is_usable()) return openmp_.run(count, body);
  model_.threads.get().run(count, body);
}

}  // namespace kiln::standalone
