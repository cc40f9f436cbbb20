// cuBLAS is column-major, so it is asked for the transposed result: right' * left'.
#include "runtime/gpu_products.h"

#include <algorithm>
#include <bit>

#include "base/error.h"
#include "runtime/cuda_driver.h"

namespace kiln {
namespace {

constexpr size_t kMostRecipes = 4096;

struct Cublas {
  // Null if the library is not to be had. Never destroyed, like the driver.
  static Cublas* get() {
    static Cublas* const instance = [] {
      auto library =
          SharedLibrary::find({"libcublasLt.so.14", "libcublasLt.so.13", "libcublasLt.so.12"});
      return library ? new Cublas(std::move(library)) : nullptr;
    }();
    return instance;
  }

  explicit Cublas(std::unique_ptr<SharedLibrary> opened)
      : library(std::move(opened)){KILN_CUBLAS(KILN_BIND_FUNCTION)}

        std::unique_ptr<SharedLibrary> library;
  KILN_CUBLAS(KILN_DECLARE_FUNCTION)
  std::mutex mutex;
  std::map<Device, void*> handles;
};

void check(int status, std::string_view doing) {
  if (status != 0)
    fail(Fault::kEnvironment, "cuBLASLt failed with status ", status, " while ", doing);
}

using Owned = std::unique_ptr<void, int (*)(void*)>;

template <typename... Parameters, typename... Arguments>
Owned make(int (*create)(void**, Parameters...), int (*destroy)(void*), Arguments... arguments) {
  void* made = nullptr;
  check(create(&made, arguments...), "describing a product");
  return {made, destroy};
}

void set(int (*setter)(void*, int, const void*, size_t), const Owned& object, int attribute,
         const auto& value) {
  check(setter(object.get(), attribute, static_cast<const void*>(&value), sizeof value),
        "describing a product");
}

// As cuBLAS sees a matrix, which is its transpose unless that has no columns with a stride of one.
struct Matrix {
  explicit Matrix(const TensorInfo& tensor)
      : is_transposed(tensor.strides.back() != 1 || tensor.strides.end()[-2] < tensor.sizes.back()),
        rows(tensor.sizes.end()[is_transposed ? -2 : -1]),
        columns(tensor.sizes.end()[is_transposed ? -1 : -2]),
        leading(std::max(tensor.strides.end()[is_transposed ? -1 : -2], rows)),
        batch(tensor.sizes.size() == 3 ? tensor.sizes[0] : 1),
        batch_stride(batch > 1 ? tensor.strides[0] : 0) {}

  bool is_transposed;
  int64_t rows;
  int64_t columns;
  int64_t leading;
  int64_t batch;
  int64_t batch_stride;
};

// Anything beyond 16 bytes would make the choice, and so the bits, depend on where a tensor lies.
uint32_t alignment(const TensorInfo& tensor) {
  return 1U << std::countr_zero(reinterpret_cast<uintptr_t>(tensor.data) | 16);
}

}  // namespace

class GpuProducts::Recipe {
 public:
  Recipe(void* handle, const Product& product)
      : operation_(make(api_.cublasLtMatmulDescCreate, api_.cublasLtMatmulDescDestroy,
                        product.allows_tf32 ? cublas::kComputeTf32 : cublas::kComputeF32,
                        cublas::kF32)),
        a_(describe(product.right)),
        b_(describe(product.left)),
        d_(describe(product.result)) {
    const auto set_operation = [&](int attribute, int32_t value) {
      set(api_.cublasLtMatmulDescSetAttribute, operation_, attribute, value);
    };
    set_operation(cublas::kTransposesA, Matrix(product.right).is_transposed ? 1 : 0);
    set_operation(cublas::kTransposesB, Matrix(product.left).is_transposed ? 1 : 0);
    if (has_bias(product)) set_operation(cublas::kEpilogue, cublas::kAddsBias);
    point_at_bias(product);

    const Owned wishes =
        make(api_.cublasLtMatmulPreferenceCreate, api_.cublasLtMatmulPreferenceDestroy);
    const auto wish = [&](int attribute, auto value) {
      set(api_.cublasLtMatmulPreferenceSetAttribute, wishes, attribute, value);
    };
    wish(cublas::kWorkspaceBytes, product.workspace.sizes[0]);
    wish(cublas::kReductionSchemes, uint32_t{cublas::kReducesInComputeType});
    int attribute = cublas::kAlignmentOfA;
    for (const TensorInfo* one : {&product.right, &product.left, &product.addend, &product.result})
      wish(attribute++, alignment(*one));
    int found = 0;
    check(
        api_.cublasLtMatmulAlgoGetHeuristic(handle, operation_.get(), a_.get(), b_.get(), d_.get(),
                                            d_.get(), wishes.get(), 1, &choice_, &found),
        "choosing an algorithm");
    if (found == 0) fail(Fault::kEnvironment, "cuBLASLt has no algorithm for a product");
  }

  void enqueue(void* handle, const Product& product, void* stream) {
    point_at_bias(product);
    const bool is_whole = product.addend.sizes.size() > 1;
    const float beta = is_whole ? product.beta : 0;
    check(api_.cublasLtMatmul(handle, operation_.get(), &product.alpha, product.right.data,
                              a_.get(), product.left.data, b_.get(), &beta,
                              (is_whole ? product.addend : product.result).data, d_.get(),
                              product.result.data, d_.get(), &choice_.algorithm,
                              product.workspace.data, product.workspace.sizes[0], stream),
          "multiplying");
  }

 private:
  static bool has_bias(const Product& product) { return product.addend.sizes.size() == 1; }

  void point_at_bias(const Product& product) {
    if (has_bias(product))
      set(api_.cublasLtMatmulDescSetAttribute, operation_, cublas::kBiasPointer,
          product.addend.data);
  }

  Owned describe(const TensorInfo& tensor) const {
    const Matrix matrix(tensor);
    const int half = tensor.dtype == DType::kF16 ? cublas::kF16 : cublas::kBF16;
    Owned layout = make(api_.cublasLtMatrixLayoutCreate, api_.cublasLtMatrixLayoutDestroy,
                        is_half(tensor.dtype) ? half : cublas::kF32, matrix.rows, matrix.columns,
                        matrix.leading);
    set(api_.cublasLtMatrixLayoutSetAttribute, layout, cublas::kBatchCount,
        static_cast<int32_t>(matrix.batch));
    set(api_.cublasLtMatrixLayoutSetAttribute, layout, cublas::kBatchStride, matrix.batch_stride);
    return layout;
  }

  const Cublas& api_ = *Cublas::get();
  Owned operation_;
  Owned a_;
  Owned b_;
  Owned d_;
  CublasChoice choice_{};
};

bool GpuProducts::is_available() { return Cublas::get() != nullptr; }

GpuProducts::GpuProducts(Device device) : device_(device) {
  if (!is_available()) {
    fail(Fault::kEnvironment,
         "this program multiplies matrices with cuBLASLt, and libcublasLt cannot "
         "be found. Add its folder to LD_LIBRARY_PATH.");
  }
  Cublas& api = *Cublas::get();
  const CudaDevice::Current current(CudaDevice::get(device));
  const BesideCaptures beside;
  const std::scoped_lock lock(api.mutex);
  void*& handle = api.handles[device];
  if (handle == nullptr) check(api.cublasLtCreate(&handle), "starting");
  handle_ = handle;
}

GpuProducts::~GpuProducts() = default;

void GpuProducts::enqueue(const Product& product, void* stream) {
  if (std::ranges::count(product.result.sizes, 0) != 0) return;
  std::vector<int64_t> key{static_cast<int>(product.result.dtype), product.allows_tf32 ? 1 : 0};
  for (const TensorInfo* one :
       {&product.left, &product.right, &product.addend, &product.result, &product.workspace}) {
    key.insert(key.end(), {std::ssize(one->sizes), alignment(*one)});
    key.insert(key.end(), one->sizes.begin(), one->sizes.end());
    key.insert(key.end(), one->strides.begin(), one->strides.end());
  }
  const CudaDevice::Current current(CudaDevice::get(device_));
  const std::scoped_lock lock(mutex_);
  if (recipes_.size() >= kMostRecipes) recipes_.clear();
  std::unique_ptr<Recipe>& recipe = recipes_[key];
  if (!recipe) recipe = std::make_unique<Recipe>(handle_, product);
  recipe->enqueue(handle_, product, stream);
}

}  // namespace kiln
