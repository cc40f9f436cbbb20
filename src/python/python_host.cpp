#include "python/python_host.h"

#include <dlfcn.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <map>

#include "base/error.h"
#include "python/numbers.h"
#include "python/tensors.h"
#include "python/watched_tensors.h"
#include "runtime/openmp.h"
#include "runtime/thread_pool.h"

namespace kiln::python {
namespace {

namespace nb = nanobind;

nb::handle object(void* handle) { return static_cast<PyObject*>(handle); }

void check(int status) {
  if (status != 0) throw nb::python_error();
}

template <typename Items, typename Convert>
nb::object tuple_of(const Items& items, const Convert& convert) {
  nb::object tuple = nb::steal(PyTuple_New(std::ssize(items)));
  if (!tuple) throw nb::python_error();
  Py_ssize_t position = 0;
  for (const auto& item : items)
    PyTuple_SetItem(tuple.ptr(), position++, convert(item).release().ptr());
  return tuple;
}

nb::object integers(Extents values) {
  return tuple_of(values, [](int64_t value) { return nb::int_(value); });
}

OpenMp openmp_of(const std::string& loaded_library) {
  void* library = dlopen(loaded_library.c_str(), RTLD_NOW | RTLD_NOLOAD);
  const OpenMp openmp(library);
  if (library != nullptr) dlclose(library);
  return openmp;
}

// Never destroyed: other threads may run programs while the process exits.
ThreadPool& own_threads() {
  static auto* const pool = new PerProcess<ThreadPool>;
  return pool->get();
}

class PythonHost final : public Host {
 public:
  PythonHost(const Program& program, const nb::object& services, const nb::list& constants)
      : services_(services),
        constants_(constants),
        view_(services.attr("view")),
        thread_count_(services.attr("thread_count")),
        library_settings_(services.attr("library_settings")),
        current_gpu_(services.attr("current_gpu")),
        openmp_(openmp_of(nb::cast<std::string>(services.attr("CPU_LIBRARY")))),
        api_(&exchange_api(services.attr("DLPACK_API"))) {
    for_each_host_call(program, [&](const Call& call) {
      const nb::object given =
          call.function >= 0 ? nb::object(constants_[call.function]) : nb::none();
      const nb::tuple found(services.attr("resolve")(call.name, given, call.writes_out));
      functions_.try_emplace(key_of(call), Function{found[0], nb::tuple(found[1])});
    });
  }

  void release(void* handle) override { object(handle).dec_ref(); }

  HostValue share(void* handle) override { return own(nb::borrow(object(handle))); }

  TensorInfo describe(void* tensor) override {
    dlpack::Tensor info{};
    if (!describe_watched(object(tensor).ptr(), info)) check(api_->describe_object(tensor, &info));
    return tensor_info(info);
  }

  void will_write(void* tensor) override {
    dlpack::Tensor info{};
    if (is_watched(object(tensor).ptr())) check(api_->describe_object(tensor, &info));
  }

  int64_t number_bits(void* number) override { return bits_of(object(number)); }

  HostValue allocate(const TensorInfo& type) override {
    const Allocator& allocator = allocator_for(type);
    const bool is_direct = allocator.direct.is(allocator.general) ||
                           nb::cast<int>(current_gpu_()) == type.device.cuda_index;
    const nb::object& make = is_direct ? allocator.direct : allocator.general;
    return own(make(integers(type.sizes), integers(type.strides), allocator.dtype));
  }

  HostValue borrow(const TensorInfo& tensor) override {
    if (std::ranges::count(tensor.sizes, 0) != 0) return allocate(tensor);
    struct Borrowed {
      dlpack::ManagedTensor managed;
      std::vector<int64_t> sizes;
      std::vector<int64_t> strides;
    };
    auto* borrowed = new Borrowed{{},
                                  {tensor.sizes.begin(), tensor.sizes.end()},
                                  {tensor.strides.begin(), tensor.strides.end()}};
    borrowed->managed = {
        .version = api_->version,
        .owner = borrowed,
        .deleter =
            [](dlpack::ManagedTensor* managed) { delete static_cast<Borrowed*>(managed->owner); },
        .tensor = {tensor.data, tensor.device.is_cuda() ? dlpack::kCuda : dlpack::kCpu,
                   std::max(tensor.device.cuda_index, 0), static_cast<int32_t>(tensor.sizes.size()),
                   dlpack_type(tensor.dtype), borrowed->sizes.data(), borrowed->strides.data(), 0}};
    void* made = nullptr;
    check(api_->managed_to_object(&borrowed->managed, &made));
    return {this, made};
  }

  HostValue view(void* base, Extents sizes, Extents strides, int64_t offset) override {
    return own(view_(object(base), integers(sizes), integers(strides), offset));
  }

  void copy(void* to, void* from) override { object(to).attr("copy_")(object(from)); }

  std::vector<HostValue> call(const Call& call, std::span<void* const> tensors,
                              Extents sizes) override {
    const Function& function = functions_.at(key_of(call));
    std::vector<nb::object> arguments;
    arguments.reserve(call.arguments.size() + 1);
    for (const Argument& argument : call.arguments)
      arguments.push_back(convert(argument, tensors, sizes));
    if (call.writes_out) arguments.push_back(nb::borrow(object(tensors[0])));
    const size_t keywords = function.keywords.size();
    static_assert(sizeof(nb::object) == sizeof(PyObject*));
    const nb::object result = nb::steal(PyObject_Vectorcall(
        function.callable.ptr(), reinterpret_cast<PyObject* const*>(arguments.data()),
        arguments.size() - keywords, keywords != 0 ? function.keywords.ptr() : nullptr));
    if (!result) throw nb::python_error();
    std::vector<HostValue> results;
    if (!call.writes_out) flatten(result, results);
    return results;
  }

  HostValue pack(const Call& call, std::span<void* const> tensors, Extents sizes) override {
    nb::list results;
    for (const Argument& argument : call.arguments)
      results.append(convert(argument, tensors, sizes));
    return own(std::move(results));
  }

  void* current_stream(Device device) override {
    void* stream = nullptr;
    check(api_->current_stream(dlpack::kCuda, device.cuda_index, &stream));
    return stream;
  }

  std::pair<int64_t, int64_t> draw(Device device, int64_t count) override {
    const nb::object state = services_.attr("draw")(device.cuda_index, count);
    return {static_cast<int64_t>(nb::cast<uint64_t>(state[0])), nb::cast<int64_t>(state[1])};
  }

  int64_t library_settings() override { return nb::cast<int64_t>(library_settings_()); }

  HostValue capture(Device device, void* stream, const CaptureNeeds& needs,
                    const std::function<void(void*)>& body, std::string& failure) override {
    const nb::object record =
        nb::cpp_function([&](uintptr_t side_stream) { body(std::bit_cast<void*>(side_stream)); });
    nb::object outcome =
        services_.attr("capture")(device.cuda_index, reinterpret_cast<uintptr_t>(stream),
                                  needs.bytes, needs.multiplies, record);
    if (nb::isinstance<nb::str>(outcome)) failure = nb::cast<std::string>(outcome);
    return outcome.is_none() || !failure.empty() ? HostValue() : own(std::move(outcome));
  }

  void while_blocked(const std::function<void()>& body) override {
    const nb::gil_scoped_release unlocked;
    body();
  }

  void on_all_threads(const std::function<void(int, int)>& body) override {
    const auto count = nb::cast<int>(thread_count_());
    const nb::gil_scoped_release unlocked;
    if (openmp_.is_usable()) return openmp_.run(count, body);
    own_threads().run(count, body);
  }

 private:
  struct Function {
    nb::object callable;
    nb::tuple keywords;  // the names of the last arguments
  };

  // See kiln._private.core.allocators.
  struct Allocator {
    nb::object direct;
    nb::object general;
    nb::object dtype;
  };

  using Key = std::tuple<int, bool, std::string_view>;

  const Allocator& allocator_for(const TensorInfo& type) {
    const std::pair key(type.device, type.dtype);
    if (const auto found = allocators_.find(key); found != allocators_.end()) return found->second;
    const nb::object made = services_.attr("allocators")(type.dtype, type.device.cuda_index);
    return allocators_.try_emplace(key, Allocator{made[0], made[1], made[2]}).first->second;
  }

  // The names belong to the program's steps, which do not move.
  static Key key_of(const Call& call) { return {call.function, call.writes_out, call.name}; }

  HostValue own(nb::object value) { return {this, value.release().ptr()}; }

  // Takes the tensors that it uses off the front of `tensors`.
  nb::object convert(const Argument& argument, std::span<void* const>& tensors, Extents sizes) {
    switch (argument.kind) {
      case Argument::Kind::kBool:
        return nb::bool_(evaluate(argument.expr, sizes) != 0);
      case Argument::Kind::kInt:
        return nb::int_(evaluate(argument.expr, sizes));
      case Argument::Kind::kFloat:
        return nb::float_(std::bit_cast<double>(evaluate(argument.expr, sizes)));
      case Argument::Kind::kString:
        return nb::cast(argument.text);
      case Argument::Kind::kList: {
        nb::list items;
        for (const Argument& item : argument.items) items.append(convert(item, tensors, sizes));
        return items;
      }
      case Argument::Kind::kTensor:
        return nb::borrow(object(std::exchange(tensors, tensors.subspan(1))[0]));
      case Argument::Kind::kObject:
        return constants_[argument.number];
      default:
        return nb::none();
    }
  }

  void flatten(nb::handle value, std::vector<HostValue>& leaves) {
    if (nb::isinstance<nb::tuple>(value) || nb::isinstance<nb::list>(value)) {
      for (const nb::handle item : value) flatten(item, leaves);
    } else {
      leaves.push_back(own(nb::borrow(value)));
    }
  }

  nb::object services_;
  nb::list constants_;
  nb::object view_;
  nb::object thread_count_;
  nb::object library_settings_;
  nb::object current_gpu_;
  OpenMp openmp_;
  const dlpack::ExchangeApi* api_;
  std::map<Key, Function> functions_;
  std::map<std::pair<Device, DType>, Allocator> allocators_;
};

}  // namespace

std::unique_ptr<Host> make_host(const Program& program, const nb::object& services,
                                const nb::list& constants) {
  return std::make_unique<PythonHost>(program, services, constants);
}

}  // namespace kiln::python
