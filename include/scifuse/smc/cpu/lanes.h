// Moves particles between rows in memory and the lanes of SIMD batches, and scans a batch.
#pragma once

#include "scifuse/smc/cpu/simd.h"

namespace scifuse::smc::cpu {

// The range need not be valid memory.
SCIFUSE_INLINE void prefetch(const void* first, int bytes) {
  for (int k = 0; k < bytes; k += 64) __builtin_prefetch(static_cast<const char*>(first) + k);
}

template <int Width>
constexpr int kRounds = std::countr_zero(unsigned{Width});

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
constexpr int last_lane(int, int size) { return size - 1; }
template <int Step>
constexpr int moved_up(int k, int size) {
  return size + k - Step;
}

// A register whose second block, if it has one, lies `gap` elements after its first.
template <class V, class T>
SCIFUSE_INLINE V load_blocks(const T* from, [[maybe_unused]] int gap) {
#ifdef __AVX__
  if constexpr (sizeof(V) == 32) {
    if (gap == kBlock<V>) return V::load_unaligned(from);
    const xsimd::batch<float, typename V::arch_type> both = _mm256_loadu2_m128(
        reinterpret_cast<const float*>(from + gap), reinterpret_cast<const float*>(from));
    return xsimd::bitwise_cast<T>(both);
  }
#endif
  return V::load_unaligned(from);
}

template <class V, class T>
SCIFUSE_INLINE void store_blocks(T* to, [[maybe_unused]] int gap, const V& x) {
#ifdef __AVX__
  if constexpr (sizeof(V) == 32) {
    if (gap == kBlock<V>) return x.store_unaligned(to);
    return _mm256_storeu2_m128(reinterpret_cast<float*>(to + gap), reinterpret_cast<float*>(to),
                               xsimd::bitwise_cast<float>(x));
  }
#endif
  x.store_unaligned(to);
}

// `rows` holds one row of Width, a power of two, for each lane.
template <class V, int Width>
SCIFUSE_INLINE void load_rows(const typename V::value_type* rows, V (&component)[Width]) {
  SCIFUSE_UNROLL
  for (int k = 0; k < Width; ++k)
    component[k] = load_blocks<V>(rows + k * kBlock<V>, Width * kBlock<V>);
  SCIFUSE_UNROLL
  for (int round = 0; round < kRounds<Width>; ++round) {
    V split[Width];
    SCIFUSE_UNROLL
    for (int k = 0; k < Width / 2; ++k) {
      split[k] = permute<in_blocks<even_lanes, kBlock<V>>>(component[2 * k], component[2 * k + 1]);
      split[Width / 2 + k] =
          permute<in_blocks<odd_lanes, kBlock<V>>>(component[2 * k], component[2 * k + 1]);
    }
    SCIFUSE_UNROLL
    for (int k = 0; k < Width; ++k) component[k] = split[k];
  }
}

// The inverse of load_rows(). It scrambles `component`.
template <class V, int Width>
SCIFUSE_INLINE void store_rows(typename V::value_type* rows, V (&component)[Width]) {
  SCIFUSE_UNROLL
  for (int round = 0; round < kRounds<Width>; ++round) {
    V merged[Width];
    SCIFUSE_UNROLL
    for (int k = 0; k < Width / 2; ++k) {
      merged[2 * k] =
          permute<in_blocks<low_halves, kBlock<V>>>(component[k], component[Width / 2 + k]);
      merged[2 * k + 1] =
          permute<in_blocks<high_halves, kBlock<V>>>(component[k], component[Width / 2 + k]);
    }
    SCIFUSE_UNROLL
    for (int k = 0; k < Width; ++k) component[k] = merged[k];
  }
  SCIFUSE_UNROLL
  for (int k = 0; k < Width; ++k)
    store_blocks(rows + k * kBlock<V>, Width * kBlock<V>, component[k]);
}

// Inclusive. Zero must be neutral for `combine`.
template <int Step = 1, class V, class Combine>
SCIFUSE_INLINE V scan_lanes(const V& x, Combine combine) {
  if constexpr (Step < kBlock<V>) {
    return scan_lanes<2 * Step>(combine(x, permute<in_blocks<moved_up<Step>, kBlock<V>>>(V(0), x)),
                                combine);
  } else if constexpr (Step < V::size) {
    const V ends = permute<in_blocks<last_lane, kBlock<V>>>(x, x);
    return combine(x, permute<moved_up<Step>>(V(0), ends));
  } else {
    return x;
  }
}

template <class V>
SCIFUSE_INLINE V splat_last(const V& x) {
  return permute<last_lane>(x, x);
}

}  // namespace scifuse::smc::cpu
