// A warp's 16 x 8 x 4N product on the tensor cores of sm_80 and later, to its type's full accuracy.
//
// Lane 4 g + t brings elements N t to N t + N - 1 of rows g and g + 8 of A and of column g of B.
// The instructions number the inner axis differently, but they do so for both operands alike, so
// plain vector loads feed them. The lane receives columns 2 t and 2 t + 1 of those two rows.
#pragma once

#include "scifuse/device.cuh"

namespace scifuse {

__device__ inline int quad_index() { return lane_index() / 4; }    // g
__device__ inline int lane_in_quad() { return lane_index() % 4; }  // t

// It may turn a NaN into zero.
__device__ inline float nearest_tf32(float x) {
  return __uint_as_float((__float_as_uint(x) + 0x1000) & 0xffffe000);
}

// 16 x 8 x 8. The instruction ignores each operand's low 13 bits.
__device__ inline void mma_tf32(float (&sum)[4], const float* top, const float* bottom,
                                const float* b) {
  const auto r = [](float x) { return __float_as_uint(x); };
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(r(top[0])), "r"(r(bottom[0])), "r"(r(top[1])), "r"(r(bottom[1])), "r"(r(b[0])),
        "r"(r(b[1])));
}

template <class T, int N = 8>
struct Operand {
  Vector<T, N> value;

  Operand() = default;
  __device__ explicit Operand(const Vector<T, N>& x) : value(x) {}
};

// Of 16 bits: as words, or the compiler would move each 16-bit element about by itself.
template <class T>
  requires(sizeof(T) == 2)
struct Operand<T, 8> {
  uint32_t word[4];

  Operand() = default;
  __device__ explicit Operand(const Vector<T, 8>& x) { memcpy(word, &x, sizeof word); }
};

// float32 is the sum of two TF32 numbers. The instruction completes the second one's rounding.
template <int N>
struct Operand<float, N> {
  float high[N], low[N];

  Operand() = default;
  __device__ explicit Operand(const Vector<float, N>& x) {
    SCIFUSE_UNROLL
    for (int k = 0; k < N; ++k) {
      high[k] = nearest_tf32(x.element[k]);
      // It has at most one bit too many, so this factor rounds it. Unlike a carry, it keeps a NaN.
      low[k] = (x.element[k] - high[k]) * (1 + 0x1p-11F);
    }
  }
};

// Tensor cores truncate as they add, so the large terms are added to `sum` outside them.
template <int N>
__device__ void mma(float (&sum)[4], const Operand<float, N>& top, const Operand<float, N>& bottom,
                    const Operand<float, N>& b) {
  SCIFUSE_UNROLL
  for (int half = 0; half < N; half += 4) {
    float part[4] = {};
    SCIFUSE_UNROLL
    for (int k = half; k < half + 4; k += 2) {
      mma_tf32(part, top.low + k, bottom.low + k, b.high + k);
      mma_tf32(part, top.high + k, bottom.high + k, b.low + k);
    }
    SCIFUSE_UNROLL
    for (int k = half; k < half + 4; k += 2)
      mma_tf32(part, top.high + k, bottom.high + k, b.high + k);
    SCIFUSE_UNROLL
    for (int e = 0; e < 4; ++e) sum[e] += part[e];
  }
}

template <int N>
__device__ void mma(double (&sum)[4], const Operand<double, N>& top,
                    const Operand<double, N>& bottom, const Operand<double, N>& b) {
#if __CUDA_ARCH__ >= 900
  // The older, smaller instruction runs at half the rate here.
  SCIFUSE_UNROLL
  for (int k = 0; k < N; ++k) {
    asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
        "{%0,%1,%2,%3};"
        : "+d"(sum[0]), "+d"(sum[1]), "+d"(sum[2]), "+d"(sum[3])
        : "d"(top.value.element[k]), "d"(bottom.value.element[k]), "d"(b.value.element[k]));
  }
#else
  SCIFUSE_UNROLL
  for (int e = 0; e < 2 * N; ++e) {
    const int k = e / 2, half = e % 2;
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+d"(sum[2 * half]), "+d"(sum[2 * half + 1])
        : "d"((half ? bottom : top).value.element[k]), "d"(b.value.element[k]));
  }
#endif
}

}  // namespace scifuse
