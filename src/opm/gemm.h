// A batch of matrix products, C = A B, for a library to compute.
#pragma once

#include <cstddef>

#include "scifuse/dtype.h"

namespace scifuse::opm {

// Row-major. A transposed matrix is stored as its transpose.
struct Matrix {
  const void* data;
  DType dtype;
  int64_t pitch;
  int64_t batch_stride = 0;
  bool transposed = false;

  Matrix shifted(int64_t elements) const {
    Matrix moved = *this;
    moved.data = static_cast<const std::byte*>(data) + elements * size_of(dtype);
    return moved;
  }

  Matrix transpose() const { return {data, dtype, pitch, batch_stride, !transposed}; }

  // The part that starts at this row and column.
  Matrix from(int64_t row, int64_t column) const {
    return shifted(transposed ? column * pitch + row : row * pitch + column);
  }
};

struct Gemm {
  int64_t m, n, k;
  Matrix A, B, C;  // [m, k], [k, n], [m, n]
  int64_t batch = 1;
  bool tf32 = false;
  bool accumulate = false;  // adds to C
};

// Calls multiply() for each run of `run` along k. A library may add a product's terms one by one,
// and in float32 shorter runs of them lose less.
template <class Multiply>
void multiply_in_runs(const Gemm& whole, int64_t run, Multiply multiply) {
  for (int64_t first = 0; first < whole.k; first += run) {
    Gemm part = whole;
    part.k = smaller(run, whole.k - first);
    part.A = whole.A.from(0, first);
    part.B = whole.B.from(first, 0);
    part.accumulate = whole.accumulate || first > 0;
    multiply(part);
  }
}

// On the calling thread, in float32 or float64.
void cpu_gemm(const Gemm& gemm);

// In pieces that depend on the shape alone, so that the bits do not depend on the threads.
void cpu_gemm_in_parallel(const Gemm& gemm, int threads);

// Every matrix is aligned to 16 bytes.
void cuda_gemm(const Gemm& gemm, void* space, int64_t space_bytes, void* stream);

}  // namespace scifuse::opm
