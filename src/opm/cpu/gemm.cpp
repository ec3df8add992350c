#include "opm/gemm.h"

#include <cblas.h>

#include "runtime/threads.h"
#include "scifuse/runtime.h"

// SciPy's build of OpenBLAS has a prefix on every name.
#ifdef SCIFUSE_SCIPY_OPENBLAS
#define SCIFUSE_BLAS(name) scipy_##name
#else
#define SCIFUSE_BLAS(name) name
extern "C" void gotoblas_init();
#endif

namespace scifuse {

std::string cpu_blas_name() {
  return std::string("OpenBLAS, ") + SCIFUSE_BLAS(openblas_get_corename)();
}

namespace opm {
namespace {

// Our threads each run whole products, so that the bits do not depend on how many there are. NumPy
// and SciPy have their own copies of OpenBLAS, which keep their threads.
[[gnu::constructor]] void use_one_thread() {
#ifndef SCIFUSE_SCIPY_OPENBLAS
  gotoblas_init();  // linked statically, its own constructor would run after this one
#endif
  SCIFUSE_BLAS(openblas_set_num_threads)(1);
}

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
    return multiply_in_runs(gemm, 256, multiply<float, SCIFUSE_BLAS(cblas_sgemm)>);
  multiply<double, SCIFUSE_BLAS(cblas_dgemm)>(gemm);
}

void cpu_gemm_in_parallel(const Gemm& gemm, int threads) {
  // Smaller pieces serve more threads, but each packs its operands again.
  constexpr int64_t kEnoughPieces = 16, kLeastSide = 128, kLeastWork = 1 << 21;
  int64_t m = gemm.m, n = gemm.n;
  const auto pieces = [&] { return ceil_div(gemm.m, m) * ceil_div(gemm.n, n); };
  while (gemm.batch * pieces() < kEnoughPieces && larger(m, n) >= 2 * kLeastSide &&
         m * n * gemm.k >= 2 * kLeastWork) {
    int64_t& side = m > n ? m : n;
    side = round_up(ceil_div(side, 2), 16);
  }
  const bool small = gemm.batch * gemm.m * gemm.n * gemm.k < kLeastWork;
  parallel_for(gemm.batch * pieces(), small ? 1 : threads, [&](int64_t task, int) {
    const int64_t item = task / pieces(), across = ceil_div(gemm.n, n);
    const int64_t row = task % pieces() / across * m, column = task % across * n;
    const auto part = [&](const Matrix& matrix, int64_t first_row, int64_t first_column) {
      return matrix.shifted(item * matrix.batch_stride).from(first_row, first_column);
    };
    cpu_gemm({smaller(m, gemm.m - row), smaller(n, gemm.n - column), gemm.k, part(gemm.A, row, 0),
              part(gemm.B, 0, column), part(gemm.C, row, column), 1, false, gemm.accumulate});
  });
}

}  // namespace opm
}  // namespace scifuse
