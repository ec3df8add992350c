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
};

struct Gemm {
  int64_t m, n, k;
  Matrix A, B, C;  // [m, k], [k, n], [m, n]
  int64_t batch = 1;
  bool tf32 = false;
  bool accumulate = false;  // adds to C
};

// On the calling thread, in float32 or float64.
void cpu_gemm(const Gemm& gemm);

// Every matrix is aligned to 16 bytes. `space` holds kLibraryBytes.
void cuda_gemm(const Gemm& gemm, void* space, void* stream);

}  // namespace scifuse::opm
