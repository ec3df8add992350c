// A warp's 16 x 8 x 32 product (tensor_cores.cuh) for all four types, and the vectors that feed it.
#pragma once

#include <type_traits>

#include "opm/element.h"
#include "runtime/tensor_cores.cuh"

namespace scifuse::opm {

template <class T>
using Accumulator = std::conditional_t<sizeof(T) == 8, double, float>;

template <class T>
using Eight = Vector<T, 8>;

template <class Real>
__device__ Real quad_sum(Real x) {
  x += __shfl_xor_sync(kFullWarp, x, 1);
  return x + __shfl_xor_sync(kFullWarp, x, 2);
}

// Which column of B to bring as column g of product `tile`, so that the lane's results over `Tiles`
// products are 2 * Tiles consecutive columns.
template <int Tiles>
__device__ int interleaved_column(int tile, int g) {
  return g / 2 * (2 * Tiles) + tile * 2 + g % 2;
}

template <class T, int N = 8>
__device__ Vector<T, N> load_vector(const void* array, int64_t index) {
  return *reinterpret_cast<const Vector<T, N>*>(static_cast<const T*>(array) + index);
}

template <class T, int N>
__device__ void store_vector(void* array, int64_t index, const Vector<T, N>& value) {
  *reinterpret_cast<Vector<T, N>*>(static_cast<T*>(array) + index) = value;
}

// To global memory. Left to itself, the compiler may split it into a store for each element.
template <class T>
__device__ void store_vector(void* array, int64_t index, const Eight<T>& value) {
  SCIFUSE_UNROLL
  for (int k = 0; k < int{sizeof(T)} / 2; ++k) {
    __stwb(reinterpret_cast<uint4*>(static_cast<T*>(array) + index) + k,
           reinterpret_cast<const uint4*>(&value)[k]);
  }
}

// An Eight as words, or the compiler would give each 16-bit element a register of its own.
template <class T>
using Packed = Vector<uint32_t, 2 * sizeof(T)>;

// `count` channels at any stride, and zeros after them. It is out of line, so that the code of the
// usual, dense case stays short.
template <class T>
__device__ __noinline__ Packed<T> gather_channels(const T* from, int64_t stride, int count) {
  Packed<T> words{};
  SCIFUSE_UNROLL
  for (int e = 0; e < 8; ++e, from += stride) {
    if (e >= count) continue;
    if constexpr (sizeof(T) == 2) {
      words.element[e / 2] |= uint32_t{*reinterpret_cast<const uint16_t*>(from)} << (e % 2 * 16);
    } else {
      reinterpret_cast<T*>(words.element)[e] = *from;
    }
  }
  return words;
}

// Four 8 x 8 blocks of 16-bit numbers, transposed. Lane l names row l % 8 of block l / 8.
__device__ inline void load_transposed(uint32_t (&blocks)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
               : "r"(shared_address(row))
               : "memory");
}

// Two 16-bit values in a word.
template <class T>
__device__ uint32_t round_pair(float low, float high) {
  uint32_t word;
  if constexpr (std::is_same_v<T, Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

template <class T, int N>
__device__ Vector<T, N> round_to(const Vector<Accumulator<T>, N>& x) {
  if constexpr (sizeof(T) == 2) {
    Vector<uint32_t, N / 2> words;
    SCIFUSE_UNROLL
    for (int k = 0; k < N / 2; ++k)
      words.element[k] = round_pair<T>(x.element[2 * k], x.element[2 * k + 1]);
    return reinterpret_cast<const Vector<T, N>&>(words);
  } else {
    return x;
  }
}

template <class T, int N>
__device__ Vector<Accumulator<T>, N> widen(const Vector<T, N>& x) {
  Vector<Accumulator<T>, N> wide;
  SCIFUSE_UNROLL
  for (int k = 0; k < N; ++k) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      const uint32_t word = reinterpret_cast<const uint32_t*>(x.element)[k / 2];
      wide.element[k] = __uint_as_float(k % 2 ? word & 0xffff0000 : word << 16);
    } else {
      wide.element[k] = convert<Accumulator<T>>(x.element[k]);
    }
  }
  return wide;
}

template <class T>
__device__ Eight<T> mul_add(Eight<T> x, const Eight<T>& factor, const Eight<T>& term) {
  if constexpr (sizeof(T) == 2) {
    using Two = std::conditional_t<std::is_same_v<T, Float16>, __half2, __nv_bfloat162>;
    const auto two = [](const Eight<T>& all, int k) {
      return reinterpret_cast<const Two*>(all.element)[k];
    };
    Vector<Two, 4> result;
    SCIFUSE_UNROLL
    for (int k = 0; k < 4; ++k)
      result.element[k] = __hfma2(two(x, k), two(factor, k), two(term, k));
    return reinterpret_cast<const Eight<T>&>(result);
  } else {
    SCIFUSE_UNROLL
    for (int k = 0; k < 8; ++k) x.element[k] = x.element[k] * factor.element[k] + term.element[k];
    return x;
  }
}

// Zeros if `array` is null.
template <class T, int N = 8>
__device__ Vector<Accumulator<T>, N> load_bias(const void* array, int index) {
  return array ? widen(load_vector<T, N>(array, index)) : Vector<Accumulator<T>, N>{};
}

// 16 x 8 x 16, with the instruction's own operands.
template <class T>
__device__ void mma_16(float (&sum)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3,
                       uint32_t b0, uint32_t b1) {
#define SCIFUSE_MMA(type)                                          \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])     \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Float16>) {
    SCIFUSE_MMA("f16");
  } else {
    SCIFUSE_MMA("bf16");
  }
#undef SCIFUSE_MMA
}

using scifuse::mma;

template <class T>
  requires(sizeof(T) == 2)
__device__ void mma(float (&sum)[4], const Operand<T>& top, const Operand<T>& bottom,
                    const Operand<T>& b) {
  SCIFUSE_UNROLL
  for (int k = 0; k < 4; k += 2)
    mma_16<T>(sum, top.word[k], bottom.word[k], top.word[k + 1], bottom.word[k + 1], b.word[k],
              b.word[k + 1]);
}

// The lane's consecutive columns of its top (0) or bottom (1) row, from `Tiles` interleaved
// products.
template <int Tiles, class Real>
__device__ Vector<Real, 2 * Tiles> row_of(const Real (*sum)[4], int half) {
  Vector<Real, 2 * Tiles> row;
  SCIFUSE_UNROLL
  for (int k = 0; k < 2 * Tiles; ++k) row.element[k] = sum[k / 2][2 * half + k % 2];
  return row;
}

}  // namespace scifuse::opm
