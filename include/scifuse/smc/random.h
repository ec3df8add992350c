// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011) and the draws made from it. The counter is
// (particle, draw, time, filter), so a draw is the same whoever computes it, and in whatever order.
#pragma once

#include "scifuse/smc/number.h"

namespace scifuse::smc {

// Models number their draws from 0.
inline constexpr uint32_t kResamplingDraw = 0xffffffff;
// The time of the first particles' draws, which no observation has.
inline constexpr uint32_t kInitialTime = 0xffffffff;

struct Stream {
  uint64_t key;
  uint32_t time;
  uint32_t filter;
};

// 32-bit words, one for each lane of a number. Specialised for SIMD batches in cpu/simd.h.
template <class W>
struct Words;

template <>
struct Words<uint32_t> {
  static SCIFUSE_INLINE uint32_t splat(uint32_t x) { return x; }
  static SCIFUSE_INLINE void multiply(uint32_t a, uint32_t b, uint32_t& high, uint32_t& low) {
    #ifdef __CUDA_ARCH__
    // As C++ this costs a third instruction.
    asm("{.reg .b64 p; mul.wide.u32 p, %2, %3; mov.b64 {%0, %1}, p;}" : "=r"(low), "=r"(high) : "r"(a), "r"(b));
#else
    const uint64_t product = static_cast<uint64_t>(a) * b;
    high = static_cast<uint32_t>(product >> 32);
    low = static_cast<uint32_t>(product);
#endif
  }
  // As a signed whole number.
  static SCIFUSE_INLINE float whole(uint32_t word) {
    return static_cast<float>(static_cast<int32_t>(word));
  }
  // The top 52 bits of a pair.
  static SCIFUSE_INLINE double whole(uint32_t high, uint32_t low) {
    return static_cast<double>(static_cast<int64_t>((uint64_t{high} << 20) | (low >> 12)));
  }
};

template <class W>
SCIFUSE_INLINE void philox(const Stream& stream, const W& particle, uint32_t draw, W (&word)[4]) {
  using Op = Words<W>;
  word[0] = particle;
  word[1] = Op::splat(draw);
  word[2] = Op::splat(stream.time);
  word[3] = Op::splat(stream.filter);
  auto key0 = static_cast<uint32_t>(stream.key);
  auto key1 = static_cast<uint32_t>(stream.key >> 32);
  SCIFUSE_UNROLL
  for (int round = 0; round < 10; ++round) {
    W high0, low0, high1, low1;
    Op::multiply(word[0], 0xD2511F53, high0, low0);
    Op::multiply(word[2], 0xCD9E8D57, high1, low1);
    word[0] = high1 ^ word[1] ^ Op::splat(key0);
    word[1] = low1;
    word[2] = high0 ^ word[3] ^ Op::splat(key1);
    word[3] = low0;
    key0 += 0x9E3779B9;
    key1 += 0xBB67AE85;
  }
}

// In [0, 1).
SCIFUSE_INLINE double resampling_uniform(const Stream& stream, uint32_t slot) {
  uint32_t word[4];
  philox<uint32_t>(stream, slot, kResamplingDraw, word);
  return Words<uint32_t>::whole(word[0], word[1]) * 0x1p-52;
}

// Two standard normals from whole numbers: `radial` in [0, 1 / unit], and `angular` within half a
// turn of `turn` units. The tails end at 6.7 standard deviations in float32 and 8.6 in float64.
template <class V, class Real>
SCIFUSE_INLINE void box_muller(const V& radial, Real unit, const V& angular, Real turn, V& first, V& second) {
  using M = Math<V>;
  constexpr auto kTwoLn2 = static_cast<Real>(1.3862943611198906);
  const V positive = M::mul_add(radial, M::splat(unit), M::splat(unit / 2));
  const V radius = M::sqrt(M::abs_log2(positive) * M::splat(kTwoLn2));
  V sin, cos;
  M::sincos_turns(angular, 1 / turn, sin, cos);
  first = radius * cos;
  second = radius * sin;
}

// Normals 4 * group to 4 * group + 3 of each lane's particle.
template <class V, class W>
SCIFUSE_INLINE void draw_normals(const Stream& stream, const W& particle, uint32_t group,
                                 V (&normal)[4]) {
  using Op = Words<W>;
  W word[4];
  if constexpr (sizeof(typename Math<V>::Real) == 4) {
    philox(stream, particle, group, word);
    SCIFUSE_UNROLL
    for (int k = 0; k < 4; k += 2) {
      box_muller<V>(Math<V>::abs(Op::whole(word[k])), 0x1p-31F, Op::whole(word[k + 1]), 0x1p32F, normal[k], normal[k + 1]);
    }
  } else {
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      philox(stream, particle, 2 * group + half, word);
      box_muller<V>(Op::whole(word[0], word[1]), 0x1p-52, Op::whole(word[2], word[3]) - Math<V>::splat(0x1p51), 0x1p52,
                    normal[2 * half], normal[2 * half + 1]);
    }
  }
}

}  // namespace scifuse::smc
