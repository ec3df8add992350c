// Moves particles between rows in memory and the lanes of SIMD batches, and scans a batch.
#pragma once

#include <variant>

#include "scifuse/smc/cpu/simd.h"

namespace scifuse::smc::cpu {

// Batches side by side, whose chains then overlap and which share each load of a parameter.
template <class V, int Batches>
using Abreast = std::conditional_t<Batches == 1, V, Pack<V, Batches>>;

template <class Number>
SCIFUSE_INLINE auto& batch_of(Number& x, int n) {
  return Unpacked<Number>::lane(x, n);
}

// The range need not be valid memory.
SCIFUSE_INLINE void prefetch(const void* first, int bytes) {
  for (int k = 0; k < bytes; k += 64) __builtin_prefetch(static_cast<const char*>(first) + k);
}

// AVX2 shuffles cheaply only within each half of a register, so there each half is transposed
// alone.
template <class V>
constexpr int kBlock = sizeof(V) == 32 ? V::size / 2 : V::size;

// Applies a shuffle of two blocks to each pair of blocks.
template <auto Source, int Block>
constexpr int in_blocks(int k, int size) {
  const int source = Source(k % Block, Block);
  return k / Block * Block + source % Block + source / Block * size;
}

constexpr int even_lanes(int k, int) { return 2 * k; }
constexpr int odd_lanes(int k, int) { return 2 * k + 1; }
constexpr int low_halves(int k, int size) { return k / 2 + k % 2 * size; }
constexpr int high_halves(int k, int size) { return (size + k) / 2 + k % 2 * size; }
template <int Step>
constexpr int moved_up(int k, int size) {
  return size + k - Step;
}

// A register whose blocks lie `gap` elements apart.
template <class V, int Block, class T>
SCIFUSE_INLINE V load_blocks(const T* from, [[maybe_unused]] int gap) {
#ifdef __AVX__
  if constexpr (Block < V::size) {
    if (gap == Block) return V::load_unaligned(from);
    const auto at = [&](int k) { return reinterpret_cast<const float*>(from + k * gap); };
    xsimd::batch<float, typename V::arch_type> all;
    if constexpr (sizeof(V) == 32) {
      all = _mm256_loadu2_m128(at(1), at(0));
    } else {
      all = _mm512_castps128_ps512(_mm_loadu_ps(at(0)));
      all = _mm512_insertf32x4(all, _mm_loadu_ps(at(1)), 1);
      all = _mm512_insertf32x4(all, _mm_loadu_ps(at(2)), 2);
      all = _mm512_insertf32x4(all, _mm_loadu_ps(at(3)), 3);
    }
    return xsimd::bitwise_cast<T>(all);
  }
#endif
  return V::load_unaligned(from);
}

template <int Block, class V, class T>
SCIFUSE_INLINE void store_blocks(T* to, [[maybe_unused]] int gap, const V& x) {
#ifdef __AVX__
  if constexpr (Block < V::size) {
    if (gap == Block) return x.store_unaligned(to);
    const auto at = [&](int k) { return reinterpret_cast<float*>(to + k * gap); };
    const auto all = xsimd::bitwise_cast<float>(x);
    if constexpr (sizeof(V) == 32) {
      _mm256_storeu2_m128(at(1), at(0), all);
    } else {
      _mm_storeu_ps(at(0), _mm512_castps512_ps128(all));
      _mm_storeu_ps(at(1), _mm512_extractf32x4_ps(all, 1));
      _mm_storeu_ps(at(2), _mm512_extractf32x4_ps(all, 2));
      _mm_storeu_ps(at(3), _mm512_extractf32x4_ps(all, 3));
    }
    return;
  }
#endif
  x.store_unaligned(to);
}

// Rows are transposed kGroup components at a time, within blocks of kLanes. `Width` is a power of
// two or a multiple of 16 bytes.
template <class V, int Width>
struct Transposition {
  static constexpr int kLanes =
      std::has_single_bit(unsigned{Width}) ? kBlock<V> : 16 / sizeof(typename V::value_type);
  static constexpr int kGroup = smaller(Width, kLanes),
                       kRounds = std::countr_zero(unsigned{kGroup});

  // Where register k starts.
  static constexpr int offset(int k) {
    return k / kGroup * kGroup + k % kGroup * kLanes / kGroup * Width;
  }
  // Where the results of the shuffles of registers 2 k and 2 k + 1 go.
  static constexpr int low(int k) { return 2 * k / kGroup * kGroup + 2 * k % kGroup / 2; }
  static constexpr int high(int k) { return low(k) + kGroup / 2; }
};

// `rows` holds one row for each lane.
template <class V, int Width>
SCIFUSE_INLINE void load_rows(const typename V::value_type* rows, V (&component)[Width]) {
  using T = Transposition<V, Width>;
  SCIFUSE_UNROLL
  for (int k = 0; k < Width; ++k)
    component[k] = load_blocks<V, T::kLanes>(rows + T::offset(k), Width * T::kLanes);
  SCIFUSE_UNROLL
  for (int round = 0; round < T::kRounds; ++round) {
    V split[Width];
    SCIFUSE_UNROLL
    for (int k = 0; k < Width / 2; ++k) {
      const V &a = component[2 * k], &b = component[2 * k + 1];
      split[T::low(k)] = permute<in_blocks<even_lanes, T::kLanes>>(a, b);
      split[T::high(k)] = permute<in_blocks<odd_lanes, T::kLanes>>(a, b);
    }
    SCIFUSE_UNROLL
    for (int k = 0; k < Width; ++k) component[k] = split[k];
  }
}

// The inverse of load_rows(). It scrambles `component`.
template <class V, int Width>
SCIFUSE_INLINE void store_rows(typename V::value_type* rows, V (&component)[Width]) {
  using T = Transposition<V, Width>;
  SCIFUSE_UNROLL
  for (int round = 0; round < T::kRounds; ++round) {
    V merged[Width];
    SCIFUSE_UNROLL
    for (int k = 0; k < Width / 2; ++k) {
      const V &a = component[T::low(k)], &b = component[T::high(k)];
      merged[2 * k] = permute<in_blocks<low_halves, T::kLanes>>(a, b);
      merged[2 * k + 1] = permute<in_blocks<high_halves, T::kLanes>>(a, b);
    }
    SCIFUSE_UNROLL
    for (int k = 0; k < Width; ++k) component[k] = merged[k];
  }
  SCIFUSE_UNROLL
  for (int k = 0; k < Width; ++k)
    store_blocks<T::kLanes>(rows + T::offset(k), Width * T::kLanes, component[k]);
}

// An inclusive scan of batches that come in order. It doubles a sliding window until that is a
// batch wide, so that lanes never wait for the last of the batch before. A lane that it is given
// already combines `Window` elements. Zero must be neutral for `combine`.
template <class V, int Window = 1>
class RunningScan {
 public:
  template <class Combine>
  SCIFUSE_INLINE V next(const V& x, Combine combine) {
    if constexpr (Window == V::size) {
      return before_ = combine(before_, x);
    } else {
      const V wider = combine(x, permute<moved_up<Window>>(before_, x));
      before_ = x;
      return rest_.next(wider, combine);
    }
  }

 private:
  V before_ = V(0);
  std::conditional_t<Window == V::size, std::monostate, RunningScan<V, 2 * Window>> rest_;
};

// A batch of doubles, from as many floats or doubles.
template <class Wide, class Real>
SCIFUSE_INLINE Wide load_widened(const Real* from) {
#ifdef __AVX__
  if constexpr (sizeof(Real) == 4 && sizeof(Wide) == 64) {
    return _mm512_cvtps_pd(_mm256_loadu_ps(from));
  } else if constexpr (sizeof(Real) == 4 && sizeof(Wide) == 32) {
    return _mm256_cvtps_pd(_mm_loadu_ps(from));
  }
#endif
  return Wide::load_unaligned(from);
}

}  // namespace scifuse::smc::cpu
