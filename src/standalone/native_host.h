// The host of one program. It has tensors of its own, and passes ops to the model's KilnHost.
#pragma once

#include <variant>

#include "runtime/openmp.h"
#include "standalone/model.h"

namespace kiln::standalone {

class NativeHost final : public Host {
 public:
  // Nothing, the bits of a number, a tensor, or a program's results.
  using Content = std::variant<std::monostate, int64_t, Tensor, std::vector<Tensor>>;

  // Without a variant it serves a folding, whose results outlast any stream.
  explicit NativeHost(Model& model, const package::Variant* variant = nullptr)
      : model_(model), variant_(variant), openmp_(RTLD_DEFAULT) {}

  HostValue own(Content content);
  static std::vector<Tensor> unpack(const HostValue& results);

  void release(void* handle) override;
  HostValue share(void* handle) override;
  TensorInfo describe(void* tensor) override;
  int64_t number_bits(void* number) override;
  HostValue allocate(const TensorInfo& type) override;
  HostValue borrow(const TensorInfo& tensor) override;
  HostValue view(void* base, Extents sizes, Extents strides, int64_t offset) override;
  void copy(void* to, void* from) override;
  std::vector<HostValue> call(const Call& call, std::span<void* const> tensors,
                              Extents sizes) override;
  HostValue pack(const Call& call, std::span<void* const> tensors, Extents sizes) override;
  void* current_stream(Device /*device*/) override { return stream; }
  std::pair<int64_t, int64_t> draw(Device device, int64_t count) override;
  void while_blocked(const std::function<void()>& body) override { body(); }
  void on_all_threads(const std::function<void(int, int)>& body) override;

  int64_t library_settings() override { return 0; }
  HostValue capture(Device device, void* users_stream, const CaptureNeeds& needs,
                    const std::function<void(void*)>& body, std::string& failure) override;

  void* stream = nullptr;  // of the call under way

 private:
  std::vector<HostValue> invoke(const void* op, std::string_view name,
                                std::span<const KilnValue> arguments);

  Model& model_;
  const package::Variant* variant_;
  OpenMp openmp_;
  GraphMemory* capture_ = nullptr;  // that is under way
};

}  // namespace kiln::standalone
