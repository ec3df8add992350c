// The products, by cuBLASLt.
#include "opm/gemm.h"

#include <cublasLt.h>

#include <map>
#include <mutex>

#include "runtime/cuda_library.h"
#include "runtime/launch.h"

namespace scifuse::opm {
namespace {

const scifuse::cuda::Library& cublas() {
  static const scifuse::cuda::Library library("cublasLt", CUBLAS_VER_MAJOR, "this shape");
  return library;
}

#define SCIFUSE_CUBLAS(function, ...)                                                             \
  [&] {                                                                                           \
    static const auto pointer = cublas().find<decltype(function)>(#function);                     \
    const cublasStatus_t status = pointer(__VA_ARGS__);                                           \
    if (status != CUBLAS_STATUS_SUCCESS) fail<std::runtime_error>(#function " failed: ", status); \
  }()

// Setting cuBLASLt up may allocate, which would otherwise end a graph capture.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

cudaDataType cuda_type(DType type) {
  constexpr std::array kTypes{CUDA_R_16F, CUDA_R_16BF, CUDA_R_32F, CUDA_R_64F};
  return kTypes.at(static_cast<std::size_t>(type));
}

// cuBLASLt is column-major, so it is given each matrix's transpose and computes C' = B' A'.
cublasLtMatrixLayoutOpaque_t layout_of(const Matrix& matrix, int64_t rows, int64_t columns,
                                       int64_t batch) {
  cublasLtMatrixLayoutOpaque_t layout;
  if (matrix.transposed) std::swap(rows, columns);
  SCIFUSE_CUBLAS(cublasLtMatrixLayoutInit_internal, &layout, sizeof layout, cuda_type(matrix.dtype),
                 columns, rows, matrix.pitch);
  const auto set = [&](cublasLtMatrixLayoutAttribute_t which, auto value) {
    SCIFUSE_CUBLAS(cublasLtMatrixLayoutSetAttribute, &layout, which, &value, sizeof value);
  };
  if (batch > 1) {
    set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch));
    set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
  }
  return layout;
}

cublasLtMatmulDescOpaque_t describe(const Gemm& gemm) {
  const bool wide = gemm.A.dtype == DType::float64;
  const bool tf32 = gemm.tf32 && gemm.A.dtype == DType::float32;
  cublasLtMatmulDescOpaque_t operation;
  SCIFUSE_CUBLAS(cublasLtMatmulDescInit_internal, &operation, sizeof operation,
                 wide   ? CUBLAS_COMPUTE_64F
                 : tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32
                        : CUBLAS_COMPUTE_32F,
                 wide ? CUDA_R_64F : CUDA_R_32F);
  const auto orient = [&](cublasLtMatmulDescAttributes_t which, const Matrix& matrix) {
    const cublasOperation_t value = matrix.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    SCIFUSE_CUBLAS(cublasLtMatmulDescSetAttribute, &operation, which, &value, sizeof value);
  };
  orient(CUBLASLT_MATMUL_DESC_TRANSA, gemm.B);
  orient(CUBLASLT_MATMUL_DESC_TRANSB, gemm.A);
  return operation;
}

cublasLtMatmulPreferenceOpaque_t preferences(int64_t space_bytes) {
  cublasLtMatmulPreferenceOpaque_t preference;
  SCIFUSE_CUBLAS(cublasLtMatmulPreferenceInit_internal, &preference, sizeof preference);
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t which, auto value) {
    SCIFUSE_CUBLAS(cublasLtMatmulPreferenceSetAttribute, &preference, which, &value, sizeof value);
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, static_cast<uint64_t>(space_bytes));
  // Split sums are then added in a fixed order and at full precision.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  for (const auto which :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    set(which, uint32_t{16});
  }
  return preference;
}

struct Choice {
  cublasLtHandle_t handle;
  cublasLtMatmulDescOpaque_t operation;
  cublasLtMatrixLayoutOpaque_t A, B, C;
  cublasLtMatmulAlgo_t algorithm;
};

Choice choose(cublasLtHandle_t handle, const Gemm& gemm, int64_t space_bytes) {
  Choice choice{handle, describe(gemm), layout_of(gemm.A, gemm.m, gemm.k, gemm.batch),
                layout_of(gemm.B, gemm.k, gemm.n, gemm.batch),
                layout_of(gemm.C, gemm.m, gemm.n, gemm.batch)};
  auto preference = preferences(space_bytes);
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  SCIFUSE_CUBLAS(cublasLtMatmulAlgoGetHeuristic, handle, &choice.operation, &choice.B, &choice.A,
                 &choice.C, &choice.C, &preference, 1, &best, &found);
  if (found == 0) {
    fail<std::runtime_error>("cuBLASLt has no kernel for ", gemm.m, " x ", gemm.n, " x ", gemm.k);
  }
  choice.algorithm = best.algo;
  return choice;
}

// Choosing takes longer than launching, so recent choices are remembered.
Choice remembered_choice(const Gemm& gemm, int64_t space_bytes) {
  constexpr std::size_t kMostRemembered = 1024;
  using Form = std::tuple<DType, int64_t, int64_t, bool>;
  static std::mutex mutex;
  static std::map<int, cublasLtHandle_t> handles;
  static std::map<std::tuple<std::array<int64_t, 7>, Form, Form, Form>, Choice> choices;

  int device = 0;
  cuda::check(cudaGetDevice(&device), "find the current device");
  const auto form = [](const Matrix& x) {
    return Form{x.dtype, x.pitch, x.batch_stride, x.transposed};
  };
  const std::tuple key{
      std::array<int64_t, 7>{device, space_bytes, gemm.m, gemm.n, gemm.k, gemm.batch, gemm.tf32},
      form(gemm.A), form(gemm.B), form(gemm.C)};
  const std::lock_guard lock(mutex);
  if (const auto found = choices.find(key); found != choices.end()) return found->second;
  cublasLtHandle_t& handle = handles[device];
  if (!handle) SCIFUSE_CUBLAS(cublasLtCreate, &handle);
  if (choices.size() == kMostRemembered) choices.clear();
  return choices.emplace(key, choose(handle, gemm, space_bytes)).first->second;
}

}  // namespace

void cuda_gemm(const Gemm& gemm, void* space, int64_t space_bytes, void* stream) {
  const RelaxedCapture relaxed;
  auto choice = remembered_choice(gemm, space_bytes);

  const float one = 1;
  const double wide_one = 1, zero = 0;  // zero reads the same in both types
  const void* alpha = gemm.A.dtype == DType::float64 ? static_cast<const void*>(&wide_one) : &one;
  void* result = const_cast<void*>(gemm.C.data);
  SCIFUSE_CUBLAS(cublasLtMatmul, choice.handle, &choice.operation, alpha, gemm.B.data, &choice.B,
                 gemm.A.data, &choice.A, gemm.accumulate ? alpha : &zero, result, &choice.C, result,
                 &choice.C, &choice.algorithm, space, space_bytes,
                 static_cast<cudaStream_t>(stream));
}

}  // namespace scifuse::opm
