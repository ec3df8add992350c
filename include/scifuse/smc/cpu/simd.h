// Makes xsimd's batches numbers of the filter, for whichever instruction set is being compiled.
#pragma once

#include <array>
#include <bit>
#include <concepts>
#include <functional>
#include <xsimd/xsimd.hpp>

#include "scifuse/smc/random.h"

namespace scifuse::smc {

namespace cpu {

// Applies `f` to each batch of a number, which is one batch or a Pack of them.
template <class F, class... V>
SCIFUSE_INLINE auto each(F f, const V&... x) {
  return f(x...);
}

template <class F, int N, class... V>
SCIFUSE_INLINE auto each(F f, const Pack<V, N>&... x) {
  Pack<decltype(f(x.lane[0]...)), N> result;
  SCIFUSE_UNROLL
  for (int n = 0; n < N; ++n) result.lane[n] = f(x.lane[n]...);
  return result;
}

// xsimd's functions spend most of their time on special cases that seldom or never arise here, so
// some have polynomials of their own, fitted on the reduced range. Largest errors: exp2 and exp
// 2 ULP; abs_log2 and log 3 ULP; sine and cosine 2.5e-7 in float32 and 1e-15 in float64, absolute.
//
// A Pack's batches take each operation in turn. One batch after another would fill the processor's
// queues with a single chain.
template <class V>
struct BatchMath {
  using Batch = typename Unpacked<V>::V;
  using Real = typename Batch::value_type;

  static SCIFUSE_INLINE V splat(Real x) {
    return each([=](const Batch&) { return Batch(x); }, V{});
  }
  static SCIFUSE_INLINE V mul_add(const V& a, const V& b, const V& c) {
    return each([](const auto&... x) { return xsimd::fma(x...); }, a, b, c);
  }
  static SCIFUSE_INLINE V abs(const V& x) {
    return each([](const Batch& y) { return xsimd::abs(y); }, x);
  }
  static SCIFUSE_INLINE V sqrt(const V& x) {
    return each([](const Batch& y) { return xsimd::sqrt(y); }, x);
  }

  // For x <= 1. It goes no lower than 2^-100.
  static SCIFUSE_INLINE V exp2(const V& x) {
    const V clamped = each([](const Batch& y) { return xsimd::max(y, Batch(-100)); }, x);
    const V shifted = clamped + splat(kRounder);
    return scaled_power(clamped - (shifted - splat(kRounder)), shifted);
  }

  // For a result that is a normal number.
  static SCIFUSE_INLINE V exp(const V& x) {
    // The first part of log 2 has so few bits that its products are exact.
    constexpr double kHigh = kSingle ? 0x1.62ep-1 : 0x1.62e42feep-1,
                     kLow = kSingle ? 3.194618494530942e-05 : 1.9082149292705877e-10;
    const V shifted = mul_add(x, splat(kLog2E), splat(kRounder)), whole = shifted - splat(kRounder);
    return scaled_power(
        mul_add(whole, splat(-kLow), mul_add(whole, splat(-kHigh), x)) * splat(kLog2E), shifted);
  }

  // These two are for normal, positive numbers.
  static SCIFUSE_INLINE V abs_log2(const V& x) { return abs(logarithm<true>(x)); }
  static SCIFUSE_INLINE V log(const V& x) { return logarithm<false>(x); }

  static SCIFUSE_INLINE void sincos_turns(const V& x, Real unit, V& sin, V& cos) {
    // Each half turn flips both signs.
    const V shifted = mul_add(x, splat(unit), splat(kRounder / 2));
    const V sign =
        each([](const Batch& y) { return number(bits(y) << (8 * sizeof(T) - 1)); }, shifted);
    const V rest = mul_add(x, splat(unit), splat(kRounder / 2) - shifted), square = rest * rest;
    if constexpr (kSingle) {
      sin = polynomial(square, 6.283185F, -41.341656F, 81.601006F, -76.54978F, 39.536705F);
      cos = polynomial(square, 1.0F, -19.739182F, 64.93522F, -85.254005F, 56.340637F);
    } else {
      sin = polynomial(square, 6.283185307179586, -41.341702240399755, 81.60524927607362,
                       -76.70585975282492, 42.058693925428685, -15.0946416761179,
                       3.8199280942271643, -0.7177337921413454, 0.10089695501646812);
      cos = polynomial(square, 1.0, -19.739208802178716, 64.93939402266777, -85.45681720652034,
                       60.24464134967237, -26.4262553864964, 7.903488624557531, -1.7134856385866277,
                       0.2730491551892733);
    }
    sin = each(std::bit_xor<>(), rest * sin, sign);
    cos = each(std::bit_xor<>(), cos, sign);
  }

 private:
  using T = Real;
  using Arch = typename Batch::arch_type;
  using Bits = xsimd::batch<xsimd::as_unsigned_integer_t<T>, Arch>;

  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr int kFractionBits = kSingle ? 23 : 52;
  // Adding it leaves the nearest whole number in the low bits.
  static constexpr T kRounder = kSingle ? 0x1.8p23 : 0x1.8p52;

  // 2^(fraction + shifted - kRounder), for a fraction of at most a half.
  static SCIFUSE_INLINE V scaled_power(const V& fraction, const V& shifted) {
    V power;
    if constexpr (kSingle) {
      power = polynomial(fraction, 1.0F, 0.6931472F, 0.24022648F, 0.055503324F, 0.009618437F,
                         0.0013398875F, 0.0001535336F);
    } else {
      power = polynomial(fraction, 1.0, 0.6931471805599453, 0.24022650695910097, 0.0555041086648216,
                         0.009618129107606888, 0.0013333558146416936, 0.0001540353044173605,
                         1.525273382983612e-05, 1.321544258792169e-06, 1.0178062445845774e-07,
                         7.072585949269223e-09, 4.4549605981865186e-10);
    }
    return each(
        [](const Batch& a, const Batch& b) { return number(bits(a) + (bits(b) << kFractionBits)); },
        power, shifted);
  }

  // x is a power of two times a number between the roots of a half and of two.
  static SCIFUSE_INLINE Bits power_bits(const Batch& x) {
    return bits(x) - bits(Batch(0.7071067811865476));
  }

  static SCIFUSE_INLINE Batch nearest_exponent(const Batch& x) {
    if constexpr (kSingle) {
      return xsimd::to_float(xsimd::bitwise_cast<int32_t>(power_bits(x)) >> kFractionBits);
    } else {
      // AVX2 can neither shift a signed 64-bit number nor convert one.
      const Bits biased = (power_bits(x) + bits(Batch(1))) >> kFractionBits;
      return number(biased | bits(Batch(0x1p52))) - Batch(0x1p52 + 1023);
    }
  }

  static SCIFUSE_INLINE Batch nearest_fraction(const Batch& x) {
    return number(bits(x) - (power_bits(x) & Bits(~typename Bits::value_type{} << kFractionBits)));
  }

  template <bool Binary>
  static SCIFUSE_INLINE V logarithm(const V& x) {
    const V exponent = each([](const Batch& y) { return nearest_exponent(y); }, x),
            excess = each([](const Batch& y) { return nearest_fraction(y); }, x) - splat(1);
    if constexpr (kSingle) {
      const V ratio = polynomial(excess, 1.442695F, -0.7213472F, 0.48091027F, -0.36071625F,
                                 0.28793907F, -0.2386758F, 0.21521251F, -0.20893306F, 0.12926264F);
      const V binary = mul_add(excess, ratio, exponent);
      return Binary ? binary : binary * splat(kLn2);
    } else {
      const V ratio = each(std::divides<>(), excess, excess + splat(2)), square = ratio * ratio;
      const V series =
          square * polynomial(square, 0.666666666666667, 0.39999999999899505, 0.28571428625975487,
                              0.2222221113479508, 0.18182889125261723, 0.15331721600556042,
                              0.14616449685043406);
      const V natural = mul_add(ratio, series - excess, excess);
      return Binary ? mul_add(natural, splat(kLog2E), exponent)
                    : mul_add(exponent, splat(kLn2), natural);
    }
  }

  static SCIFUSE_INLINE Bits bits(const Batch& x) {
    return xsimd::bitwise_cast<typename Bits::value_type>(x);
  }
  static SCIFUSE_INLINE Batch number(const Bits& x) { return xsimd::bitwise_cast<T>(x); }

  // Horner's rule takes the fewest operations. A lone batch goes in pairs of terms, by that rule in
  // the square, which halves the chain that the processor must overlap with the next batch's.
  template <class... Higher>
  static SCIFUSE_INLINE V polynomial(const V& x, T constant, T linear, Higher... higher) {
    if constexpr (sizeof...(Higher) == 0 || !std::same_as<V, Batch>) {
      return mul_add(polynomial(x, linear, higher...), x, splat(constant));
    } else {
      return mul_add(polynomial(x, higher...), x * x, polynomial(x, constant, linear));
    }
  }
  static SCIFUSE_INLINE V polynomial(const V&, T constant) { return splat(constant); }
};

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

template <int Word>
constexpr int word_of_pairs(int k, int size) {
  return k / 2 * 2 + Word + k % 2 * size;
}
constexpr int middles_exchanged(int k, int) { return k / 4 * 4 + k % 2 * 2 + k % 4 / 2; }
constexpr int odd_words(int k, int size) { return k / 4 * 4 + k % 2 * 2 + 1 + k % 4 / 2 * size; }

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

template <class T, class Arch>
struct Math<xsimd::batch<T, Arch>> : cpu::BatchMath<xsimd::batch<T, Arch>> {};

template <class T, class Arch, int N>
struct Math<Pack<xsimd::batch<T, Arch>, N>> : cpu::BatchMath<Pack<xsimd::batch<T, Arch>, N>> {};

template <class Arch>
struct Words<xsimd::batch<uint32_t, Arch>> {
  using W = xsimd::batch<uint32_t, Arch>;
  static constexpr bool kShufflesFreely = sizeof(W) == 64;

  static SCIFUSE_INLINE W splat(uint32_t x) { return W(x); }

  static SCIFUSE_INLINE void multiply(const W& a, uint32_t b, W& high, W& low) {
    using Wide = xsimd::batch<uint64_t, Arch>;
    const Wide pairs = xsimd::bitwise_cast<uint64_t>(a),
               even = cpu::multiply_low_words(pairs, Wide(b)),
               odd = cpu::multiply_low_words(pairs >> 32, Wide(b));
    const auto words = [](const Wide& x) { return xsimd::bitwise_cast<uint32_t>(x); };
    const auto singles = [](const Wide& x) { return xsimd::bitwise_cast<float>(x); };
    if constexpr (kShufflesFreely) {
      high = cpu::permute<cpu::word_of_pairs<1>>(words(even), words(odd));
    } else {
      high =
          xsimd::bitwise_cast<uint32_t>(cpu::permute<cpu::odd_words>(singles(even), singles(odd)));
    }
    // Only AVX2's product is quicker than shuffling.
    low = sizeof(W) == 32 ? a * W(b) : cpu::permute<cpu::word_of_pairs<0>>(words(even), words(odd));
  }

  static SCIFUSE_INLINE W exchange(const W& a) {
    return kShufflesFreely ? a : cpu::permute<cpu::middles_exchanged>(a, a);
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

  static SCIFUSE_INLINE W exchange(const W& a) { return a; }

  static SCIFUSE_INLINE xsimd::batch<double, Arch> whole(const W& high, const W& low) {
    const W mantissa = ((high << 32) | (low & W(0xffffffff))) >> 12;
    return xsimd::bitwise_cast<double>(mantissa | W(std::bit_cast<uint64_t>(0x1p52))) -
           xsimd::batch<double, Arch>(0x1p52);
  }
};

}  // namespace scifuse::smc
