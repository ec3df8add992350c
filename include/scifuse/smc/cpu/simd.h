// Makes xsimd's batches numbers of the filter, for whichever instruction set is being compiled.
#pragma once

#include <array>
#include <bit>
#include <xsimd/xsimd.hpp>

#include "scifuse/smc/random.h"

namespace scifuse::smc {

// xsimd's float32 functions spend most of their time on special cases that cannot arise here, so
// three have polynomials of their own, fitted on the reduced range. Largest errors: exp2 2 ULP,
// flushing below 2^-100; abs_log2 3 ULP, for normal numbers; sine and cosine 2e-7, absolute.
template <class T, class Arch>
struct Math<xsimd::batch<T, Arch>> {
  using V = xsimd::batch<T, Arch>;
  using Real = T;
  using Bits = xsimd::batch<xsimd::as_integer_t<T>, Arch>;

  static SCIFUSE_INLINE V splat(T x) { return V(x); }
  static SCIFUSE_INLINE V mul_add(const V& a, const V& b, const V& c) {
    return xsimd::fma(a, b, c);
  }
  static SCIFUSE_INLINE V abs(const V& x) { return xsimd::abs(x); }
  static SCIFUSE_INLINE V sqrt(const V& x) { return xsimd::sqrt(x); }

  // For x <= 1.
  static SCIFUSE_INLINE V exp2(const V& x) {
    if constexpr (sizeof(T) == 8) {
      return xsimd::exp2(x);
    } else {
      const V clamped = xsimd::max(x, V(-100));
      const V shifted = clamped + V(kRounder);
      const V power = polynomial(clamped - (shifted - V(kRounder)), 1.0F, 0.6931472F, 0.24022648F,
                                 0.055503324F, 0.009618437F, 0.0013398875F, 0.0001535336F);
      return number(bits(power) + (bits(shifted) << 23));
    }
  }

  static SCIFUSE_INLINE V abs_log2(const V& x) {
    if constexpr (sizeof(T) == 8) {
      return xsimd::abs(xsimd::log(x)) * V(1.4426950408889634);
    } else {
      constexpr int32_t kRootHalf = 0x3f3504f3;
      const Bits exponent = (bits(x) - Bits(kRootHalf)) >> 23;
      const V excess = number(bits(x) - (exponent << 23)) - V(1);
      const V ratio = polynomial(excess, 1.442695F, -0.7213472F, 0.48091027F, -0.36071625F,
                                 0.28793907F, -0.2386758F, 0.21521251F, -0.20893306F, 0.12926264F);
      return xsimd::abs(mul_add(excess, ratio, xsimd::to_float(exponent)));
    }
  }

  static SCIFUSE_INLINE void sincos_turns(const V& x, T unit, V& sin, V& cos) {
    const V turns = x * V(unit);
    if constexpr (sizeof(T) == 8) {
      std::tie(sin, cos) = xsimd::sincos(turns * V(6.283185307179586));
    } else {
      // Each half turn flips both signs.
      const V shifted = mul_add(turns, V(2), V(kRounder));
      const V sign = number(bits(shifted) << 31);
      const V rest = mul_add(shifted - V(kRounder), V(-0.5F), turns), square = rest * rest;
      sin =
          (rest * polynomial(square, 6.283185F, -41.341656F, 81.601006F, -76.54978F, 39.536705F)) ^
          sign;
      cos = polynomial(square, 1.0F, -19.739182F, 64.93522F, -85.254005F, 56.340637F) ^ sign;
    }
  }

 private:
  // Adding it leaves the nearest whole number in the low bits.
  static constexpr float kRounder = 0x1.8p23F;

  static SCIFUSE_INLINE Bits bits(const V& x) {
    return xsimd::bitwise_cast<typename Bits::value_type>(x);
  }
  static SCIFUSE_INLINE V number(const Bits& x) { return xsimd::bitwise_cast<T>(x); }

  // In pairs of terms, by Horner's rule in the square, which halves the chain that the processor
  // must overlap with the next batch's.
  template <class... Higher>
  static SCIFUSE_INLINE V polynomial(const V& x, float constant, float linear, Higher... higher) {
    const V pair = mul_add(V(linear), x, V(constant));
    if constexpr (sizeof...(Higher) == 0) {
      return pair;
    } else {
      return mul_add(polynomial(x, higher...), x * x, pair);
    }
  }
  static SCIFUSE_INLINE V polynomial(const V&, float constant) { return V(constant); }
};

namespace cpu {

// xsimd has no 32 x 32 -> 64 bit product.
template <class Arch>
SCIFUSE_INLINE xsimd::batch<uint64_t, Arch> multiply_low_words(xsimd::batch<uint64_t, Arch> a,
                                                               xsimd::batch<uint64_t, Arch> b) {
#ifdef __x86_64__
  if constexpr (sizeof(a) == 64) {
    return _mm512_mul_epu32(a, b);
  } else if constexpr (sizeof(a) == 32) {
    return _mm256_mul_epu32(a, b);
  } else {
    return _mm_mul_epu32(a, b);
  }
#else
  return vmull_u32(vmovn_u64(a), vmovn_u64(b));
#endif
}

// Lane k of the result is lane Source(k, size) of a and b laid end to end.
template <auto Source, class T, class Arch>
SCIFUSE_INLINE xsimd::batch<T, Arch> permute(const xsimd::batch<T, Arch>& a,
                                             const xsimd::batch<T, Arch>& b) {
  using Native [[gnu::vector_size(sizeof(a))]] = T;
  return [&]<std::size_t... K>(std::index_sequence<K...>) __attribute__((always_inline)) {
    const Native result =
        __builtin_shufflevector(reinterpret_cast<Native>(a.data), reinterpret_cast<Native>(b.data),
                                Source(K, sizeof...(K))...);
    return reinterpret_cast<decltype(a.data)>(result);
  }(std::make_index_sequence<xsimd::batch<T, Arch>::size>{});
}

constexpr int alternating(int k, int size) { return k + k % 2 * size; }

// A word for each lane of a batch of `Real`. In float64 it is the low half of its lane, where the
// widening product reads it, and the high half holds rubbish.
template <class Real, class Arch>
using WordBatch = xsimd::batch<xsimd::as_unsigned_integer_t<Real>, Arch>;

template <class W>
SCIFUSE_INLINE W counting_from(uint32_t first) {
  static constexpr auto kSteps = [] {
    std::array<typename W::value_type, W::size> steps{};
    for (std::size_t k = 0; k < steps.size(); ++k) steps[k] = k;
    return steps;
  }();
  return W::load_unaligned(kSteps.data()) + W(first);
}

}  // namespace cpu

template <class Arch>
struct Words<xsimd::batch<uint32_t, Arch>> {
  using W = xsimd::batch<uint32_t, Arch>;

  static SCIFUSE_INLINE W splat(uint32_t x) { return W(x); }

  static SCIFUSE_INLINE void multiply(const W& a, uint32_t b, W& high, W& low) {
    using Wide = xsimd::batch<uint64_t, Arch>;
    const Wide pairs = xsimd::bitwise_cast<uint64_t>(a),
               even = cpu::multiply_low_words(pairs, Wide(b)),
               odd = cpu::multiply_low_words(pairs >> 32, Wide(b));
    const auto blend = [](const Wide& x, const Wide& y) {
      return cpu::permute<cpu::alternating>(xsimd::bitwise_cast<uint32_t>(x),
                                            xsimd::bitwise_cast<uint32_t>(y));
    };
    high = blend(even >> 32, odd);
    low = sizeof(W) > 16 ? a * W(b) : blend(even, odd << 32);  // SSE2 has no such product
  }

  static SCIFUSE_INLINE xsimd::batch<float, Arch> whole(const W& word) {
    return xsimd::to_float(xsimd::bitwise_cast<int32_t>(word));
  }
};

template <class Arch>
struct Words<xsimd::batch<uint64_t, Arch>> {
  using W = xsimd::batch<uint64_t, Arch>;

  static SCIFUSE_INLINE W splat(uint32_t x) { return W(x); }

  static SCIFUSE_INLINE void multiply(const W& a, uint32_t b, W& high, W& low) {
    low = cpu::multiply_low_words(a, W(b));
    high = low >> 32;
  }

  static SCIFUSE_INLINE xsimd::batch<double, Arch> whole(const W& high, const W& low) {
    const W mantissa = ((high << 32) | (low & W(0xffffffff))) >> 12;
    return xsimd::bitwise_cast<double>(mantissa | W(std::bit_cast<uint64_t>(0x1p52))) -
           xsimd::batch<double, Arch>(0x1p52);
  }
};

}  // namespace scifuse::smc
