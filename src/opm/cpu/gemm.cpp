#include "opm/gemm.h"

#include <cblas.h>

#include "scifuse/runtime.h"

namespace scifuse {

std::string cpu_blas_name() { return std::string("OpenBLAS, ") + scipy_openblas_get_corename(); }

namespace opm {
namespace {

// Our threads each run whole products, so that the bits do not depend on how many there are. This
// copy of OpenBLAS is ours alone, and NumPy's keeps its threads.
[[gnu::constructor]] void use_one_thread() { scipy_openblas_set_num_threads(1); }

template <class T, auto Routine>
void multiply(const Gemm& g) {
  const auto order = [](const Matrix& matrix) {
    return matrix.transposed ? CblasTrans : CblasNoTrans;
  };
  for (int64_t item = 0; item < g.batch; ++item) {
    const auto data = [&](const Matrix& matrix) {
      return static_cast<const T*>(matrix.data) + item * matrix.batch_stride;
    };
    Routine(CblasRowMajor, order(g.A), order(g.B), static_cast<blasint>(g.m),
            static_cast<blasint>(g.n), static_cast<blasint>(g.k), 1, data(g.A),
            static_cast<blasint>(g.A.pitch), data(g.B), static_cast<blasint>(g.B.pitch),
            g.accumulate ? 1 : 0, const_cast<T*>(data(g.C)), static_cast<blasint>(g.C.pitch));
  }
}

}  // namespace

void cpu_gemm(const Gemm& gemm) {
  if (gemm.C.dtype == DType::float32)
    return multiply_in_runs(gemm, 256, multiply<float, scipy_cblas_sgemm>);
  multiply<double, scipy_cblas_dgemm>(gemm);
}

}  // namespace opm
}  // namespace scifuse
