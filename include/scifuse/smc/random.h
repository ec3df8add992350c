// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011) and the draws made from it. The counter is
// (draw, particle, time, filter), so a draw is the same whoever computes it, and in whatever order.
// With the particle second, four of the twenty products are the same for every particle.
#pragma once

#include "scifuse/smc/number.h"

namespace scifuse::smc {

// Models number their draws from 0.
inline constexpr uint32_t kResamplingDraw = 0xffffffff;
// The time of the first particles' draws, which no observation has.
inline constexpr uint32_t kInitialTime = 0xffffffff;

// A custom model's groups of draws are numbered by method, rejection attempt and place in the
// method.
inline constexpr int kAttemptShift = 23, kMethodShift = 29;

struct Stream {
  uint64_t key;
  uint32_t time;
  uint32_t filter;
};

// Streams that are known only on the device, each for a run of consecutive filters.
struct StreamTable {
  const Stream* rows;  // or null
  uint32_t filters_each;

  SCIFUSE_INLINE const Stream& of(uint32_t item) const { return rows[item / filters_each]; }
};

// 32-bit words, one for each lane of a number. Specialised for SIMD batches in cpu/simd.h.
// multiply() may leave `high` with pairs of lanes exchanged, as exchange() does, which saves it a
// shuffle. In Philox each high word then meets a low one that is in the same order.
template <class W>
struct Words;

template <>
struct Words<uint32_t> {
  static SCIFUSE_INLINE uint32_t splat(uint32_t x) { return x; }
  static SCIFUSE_INLINE void multiply(uint32_t a, uint32_t b, uint32_t& high, uint32_t& low) {
#ifdef __CUDA_ARCH__
    // As C++ this costs a third instruction.
    asm("{.reg .b64 p; mul.wide.u32 p, %2, %3; mov.b64 {%0, %1}, p;}"
        : "=r"(low), "=r"(high)
        : "r"(a), "r"(b));
#else
    const uint64_t product = static_cast<uint64_t>(a) * b;
    high = static_cast<uint32_t>(product >> 32);
    low = static_cast<uint32_t>(product);
#endif
  }
  static SCIFUSE_INLINE uint32_t exchange(uint32_t a) { return a; }
  // As a signed whole number.
  static SCIFUSE_INLINE float whole(uint32_t word) {
    return static_cast<float>(static_cast<int32_t>(word));
  }
  // The top 52 bits of a pair.
  static SCIFUSE_INLINE double whole(uint32_t high, uint32_t low) {
    return static_cast<double>(static_cast<int64_t>((uint64_t{high} << 20) | (low >> 12)));
  }
};

// A stream with its round keys spread over the lanes, which a loop can then do once.
template <class W>
struct Philox {
  static constexpr int kRounds = 10;
  W key[kRounds][2];
  W time, filter;

  SCIFUSE_INLINE explicit Philox(const Stream& stream)
      : time(Words<W>::splat(stream.time)), filter(Words<W>::splat(stream.filter)) {
    SCIFUSE_UNROLL
    for (uint32_t round = 0; round < kRounds; ++round) {
      key[round][0] = Words<W>::splat(static_cast<uint32_t>(stream.key) + round * 0x9E3779B9);
      key[round][1] = Words<W>::splat(static_cast<uint32_t>(stream.key >> 32) + round * 0xBB67AE85);
    }
  }

  // For N sets of particles, round by round, so that their chains overlap.
  template <int N>
  SCIFUSE_INLINE void operator()(const W (&particle)[N], uint32_t draw, W (&words)[N][4]) const {
    SCIFUSE_UNROLL
    for (int n = 0; n < N; ++n) {
      words[n][0] = Words<W>::splat(draw);
      words[n][1] = particle[n];
      words[n][2] = time;
      words[n][3] = filter;
    }
    SCIFUSE_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      SCIFUSE_UNROLL
      for (W(&word)[4] : words) {
        W high0, low0, high1, low1;
        Words<W>::multiply(word[0], 0xD2511F53, high0, low0);
        Words<W>::multiply(word[2], 0xCD9E8D57, high1, low1);
        word[0] = high1 ^ (word[1] ^ key[round][0]);
        word[1] = low1;
        word[2] = high0 ^ (word[3] ^ key[round][1]);
        word[3] = low0;
      }
    }
    SCIFUSE_UNROLL
    for (W(&word)[4] : words) {
      word[0] = Words<W>::exchange(word[0]);
      word[2] = Words<W>::exchange(word[2]);
    }
  }
};

// In [0, 1).
template <class W>
SCIFUSE_INLINE auto resampling_uniform(const Philox<W>& philox, const W& slot) {
  W words[1][4];
  philox({slot}, kResamplingDraw, words);
  return Words<W>::whole(words[0][0], words[0][1]) * 0x1p-52;
}

// Draws 4 * group to 4 * group + 3 of each lane's particle, as whole numbers: signed and of 32 bits
// for float32, and of 52 bits for float64.
template <class V, class W, int N>
SCIFUSE_INLINE void draw_wholes(const Philox<W>& philox, const W (&particle)[N], uint32_t group,
                                V (*whole)[4]) {
  using Op = Words<W>;
  W words[N][4];
  if constexpr (sizeof(typename Math<V>::Real) == 4) {
    philox(particle, group, words);
    SCIFUSE_UNROLL
    for (int e = 0; e < 4 * N; ++e) whole[e / 4][e % 4] = Op::whole(words[e / 4][e % 4]);
  } else {
    SCIFUSE_UNROLL
    for (int k = 0; k < 4; k += 2) {
      philox(particle, 2 * group + k / 2, words);
      SCIFUSE_UNROLL
      for (int n = 0; n < N; ++n) {
        whole[n][k] = Op::whole(words[n][0], words[n][1]);
        whole[n][k + 1] = Op::whole(words[n][2], words[n][3]);
      }
    }
  }
}

// Above 0, and below 1 unless float32 rounds it up.
template <class V>
SCIFUSE_INLINE V unit_interval(const V& whole) {
  using M = Math<V>;
  using Real = typename M::Real;
  constexpr auto kUnit = static_cast<Real>(sizeof(Real) == 4 ? 0x1p-31 : 0x1p-52);
  return M::mul_add(M::abs(whole), M::splat(kUnit), M::splat(kUnit / 2));
}

// Box and Muller's method turns two such numbers into two standard normals: the first gives the
// radius, and the second the angle. The tails end at 6.7 standard deviations in float32, 8.6 in
// float64.
template <class V>
SCIFUSE_INLINE V squared_radius(const V& whole) {
  using M = Math<V>;
  constexpr auto kTwoLn2 = static_cast<typename M::Real>(1.3862943611198906);
  return M::abs_log2(unit_interval(whole)) * M::splat(kTwoLn2);
}

template <class V>
SCIFUSE_INLINE V normal_radius(const V& whole) {
  return Math<V>::sqrt(squared_radius(whole));
}

template <class V>
SCIFUSE_INLINE void rotate(V& radius, V& whole) {
  using M = Math<V>;
  V sin, cos;
  if constexpr (sizeof(typename M::Real) == 4) {
    M::sincos_turns(whole, 0x1p-32F, sin, cos);
  } else {
    M::sincos_turns(whole - M::splat(0x1p51), 0x1p-52, sin, cos);
  }
  whole = radius * sin;
  radius = radius * cos;
}

template <class V, class W>
SCIFUSE_INLINE void draw_normals(const Stream& stream, const W& particle, uint32_t group,
                                 V (&normal)[4]) {
  draw_wholes(Philox<W>(stream), {particle}, group, &normal);
  SCIFUSE_UNROLL
  for (int k = 0; k < 4; k += 2) {
    normal[k] = normal_radius(normal[k]);
    rotate(normal[k], normal[k + 1]);
  }
}

// Particles that want only N normals of a group, 1 or 2, share it. They lie 32 apart, as a GPU
// thread's do, and the first of them names the draw.
template <int N>
struct Sharing {
  static constexpr int kParticles = 4 / N, kSpan = 32 * kParticles;

  static SCIFUSE_INLINE int leader(int particle) { return particle & ~(kSpan - 32); }
  static SCIFUSE_INLINE int first_element(int particle) {
    return (particle & (kSpan - 32)) / 32 * N;
  }
};

// N of a group's normals, from element `first`, which is a multiple of N.
template <class V, class W, int N>
SCIFUSE_INLINE void draw_normals(const Stream& stream, const W& particle, uint32_t group, int first,
                                 V (&normal)[N]) {
  if constexpr (N == 4) {
    draw_normals(stream, particle, group, normal);
  } else {
    V whole[4];
    draw_wholes(Philox<W>(stream), {particle}, group, &whole);
    V even = normal_radius(first < 2 ? whole[0] : whole[2]), odd = first < 2 ? whole[1] : whole[3];
    rotate(even, odd);
    normal[N - 1] = odd;
    if (first % 2 == 0) normal[0] = even;
  }
}

}  // namespace scifuse::smc
