// Exact samplers, for each lane of a number. Invalid parameters give NaN, and so would 63
// rejections in a row, so every loop ends.
#pragma once

#include "scifuse/smc/special.h"

namespace scifuse::smc::fn {

inline constexpr uint32_t kAttempts = (1 << (kMethodShift - kAttemptShift)) - 1;

// Where one call of a sampler gets its random numbers. W is the type of V's Words.
template <class V, class W>
struct Site {
  Stream stream;
  W particle;
  uint32_t group;

  SCIFUSE_INLINE void wholes(uint32_t attempt, V (&whole)[4]) const {
    draw_wholes(Philox<W>(stream), {particle}, group + (attempt << kAttemptShift), &whole);
  }
};

// attempt(whole, pending, value) returns the lanes that accept their value.
template <class V, class W, class Attempt>
SCIFUSE_INLINE V first_accepted(const Site<V, W>& site, Mask<V> pending, Attempt attempt) {
  V result = nan<V>();
  SCIFUSE_NO_UNROLL
  for (uint32_t count = 0; count < kAttempts && any_of(pending); ++count) {
    V whole[4], value;
    site.wholes(count, whole);
    const Mask<V> accepted = attempt(whole, pending, value);
    result = where(pending && accepted, value, result);
    pending = pending && !accepted;
  }
  return result;
}

// Strictly between 0 and 1. Attempts that no rejection reaches are free for such extra draws.
template <class V, class W>
SCIFUSE_INLINE V uniform(const Site<V, W>& site, uint32_t attempt = 0) {
  V whole[4];
  site.wholes(attempt, whole);
  const V u = unit_interval(whole[0]);
  return kIsSingle<V> ? where(u < V(1), u, V(1 - 0x1p-24)) : u;
}

// A gamma variate of unit scale, as draw * exp(log_factor), since that of a small shape underflows.
// Marsaglia and Tsang (2000).
template <class V, class W>
SCIFUSE_COLD V gamma_in_parts(Site<V, W> site, V shape, V& log_factor) {
  const Mask<V> small = shape < V(1);
  const V d = where(small, shape + V(1), shape) - V(1.0 / 3), c = V(1.0 / 3) / fn::sqrt(d);
  log_factor = V(0);
  if (any_of(small))
    log_factor = where(small, fn::log(uniform(site, kAttempts)) / fn::fabs(shape), V(0));
  const auto attempt = [&](V(&whole)[4], const Mask<V>& pending, V& value) {
    V z = normal_radius(whole[0]);
    rotate(z, whole[1]);
    const V u = unit_interval(whole[2]), e = c * z, root = V(1) + e, square = z * z;
    const V excess = d * e * fn::fma(e, V(3) + e, V(3));
    value = where(e > V(-0.25), d + excess, d * root * root * root);
    Mask<V> accepted = u < V(1) - V(0.0331) * square * square;
    if (any_of(pending && !accepted))
      accepted = accepted || fn::log(u) < V(0.5) * square - deviance(d, value, -excess);
    return accepted && root > V(0);
  };
  return first_accepted(site, shape >= V(0) && shape < inf<V>(), attempt);
}

template <class V, class W>
SCIFUSE_SHARED V gamma(const Site<V, W>& site, V shape) {
  V log_factor;
  const V draw = gamma_in_parts(site, shape, log_factor);
  return any_of(log_factor < V(0)) ? draw * fn::exp(log_factor) : draw;
}

template <class V, class W>
SCIFUSE_SHARED V log_of_gamma(const Site<V, W>& site, V shape) {
  V log_factor;
  const V draw = gamma_in_parts(site, shape, log_factor);
  return fn::log(draw) + log_factor;
}

// About 0, by rejection from an angular Gaussian (Kent, Ganeiber and Mardia, 2018).
template <class V, class W>
SCIFUSE_COLD V von_mises(Site<V, W> site, V kappa) {
  const V narrowing = V(0.5) / fn::sqrt(V(0.25) + kappa);
  const auto attempt = [&](V(&whole)[4], const Mask<V>&, V& slope) {
    V across(1);
    rotate(across, whole[0]);
    const V along = narrowing * whole[0], square = along * along;
    const V w = V(2) * (kappa * square) / fn::fma(across, across, square);
    slope = along / across;
    return unit_interval(whole[1]) < fn::exp(V(0.5) - w) * (V(0.5) + w);
  };
  return V(2) * fn::atan(first_accepted(site, kappa >= V(0) && kappa < inf<V>(), attempt));
}

// Counts of a smaller mean are drawn by inversion, and the rest by rejection.
inline constexpr double kLeastRejectedMean = 10;

// Where P(0) = mass and P(k + 1) / P(k) = (ratio - k * slope) / (k + 1). The uniform draw is
// multiplied by k + 1 in place of that division.
template <class V, class W>
SCIFUSE_INLINE V invert(const Site<V, W>& site, Mask<V> pending, V mass, V ratio, const V& slope) {
  V rest = uniform(site), count(0), next(1);
  SCIFUSE_NO_UNROLL
  for (int k = 0; k < 64; ++k, next = next + V(1)) {
    pending = pending && rest > mass;
    if (!any_of(pending)) break;
    count = where(pending, next, count);
    rest = (rest - mass) * next;
    mass = mass * ratio;
    ratio = ratio - slope;
  }
  return count;
}

// The terms of a rejection test. In float32 they are the card's quick ones, with errors of about
// 1e-7 in a logarithm, and of that share in the others.
template <class U>
struct Terms {
  static SCIFUSE_INLINE U over(const U& a, const U& b) { return a / b; }
  static SCIFUSE_INLINE U log(const U& x) { return fn::log(x); }
  // log(to / from), where gap is to - from.
  static SCIFUSE_INLINE U log_step(const U& gap, const U& from, const U& /*to*/) {
    return fn::log1p(gap / from);
  }
  static SCIFUSE_INLINE U stirling(const U& z) { return stirling_error_from_inverse(U(1) / z); }
};

#ifdef __CUDA_ARCH__
template <>
struct Terms<float> {
  static __device__ float over(float a, float b) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b));
    return a * b;
  }
  static __device__ float log(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x * static_cast<float>(kLn2);
  }
  static __device__ float log_step(float gap, float from, float to) {
    const float v = over(gap, from + to), square = v * v;
    const float series = v * polynomial(square, 2, 2.0 / 3, 2.0 / 5, 2.0 / 7, 2.0 / 9);
    return square < 0.04F ? series : log(over(to, from));
  }
  static __device__ float stirling(float z) { return stirling_error_from_inverse(over(1, z)); }
};
#endif

// Hormann's (1993) transformed rejection with a squeeze.
template <class V>
struct Hat {
  V a, b, centre;
  V sure;  // the height below which a draw near the centre is always accepted
  V most;

  // excess(count, height) is the logarithm of the distribution over that height of the hat,
  // in the type of `height`, with an error of a few roundings for each count from the centre.
  template <class W, class Excess>
  SCIFUSE_INLINE V draw(const Site<V, W>& site, const Mask<V>& wanted, Excess excess) const {
    return first_accepted(site, wanted, [&](V(&whole)[4], const Mask<V>& pending, V& count) {
      const V u = unit_interval(whole[0]) - V(0.5), v = unit_interval(whole[1]);
      const V margin = V(0.5) - fn::fabs(u), inverse = V(1) / margin,
              whole_centre = fn::floor(centre);
      const V offset = fn::floor(fn::fma(fn::fma(V(2) * a, inverse, b), u, centre - whole_centre));
      count = whole_centre + offset;
      const Mask<V> accepted = margin >= V(0.07) && v <= sure;
      const Mask<V> doubtful = pending && !accepted && count >= V(0) && count <= most;
      if (!any_of(doubtful)) return accepted;
      const V slope = fn::fma(a * inverse, inverse, b);
      // A GPU's warp nearly always has a doubtful lane, and float32 settles nearly all of them.
      if constexpr (kIsScalar<V>) {
        const float rough =
            excess(count, Terms<float>::over(static_cast<float>(v), static_cast<float>(slope)));
        if (fn::fabs(rough) > 4e-6F * (fn::fabs(static_cast<float>(offset)) + 16) &&
            is_finite(rough))
          return rough > 0;
      }
      return accepted || (doubtful && excess(count, v / slope) >= V(0));
    });
  }
};

template <class V, class W>
SCIFUSE_COLD V poisson(Site<V, W> site, V mean) {
  static_assert(!kIsSingle<V>, "counts need float64");
  const Mask<V> small = mean >= V(0) && mean < V(kLeastRejectedMean),
                large = mean >= V(kLeastRejectedMean) && mean < inf<V>();
  V count = nan<V>();
  if (any_of(small)) count = where(small, invert(site, small, fn::exp(-mean), mean, V(0)), count);
  if (!any_of(large)) return count;
  const V deviation = fn::sqrt(mean), b = V(0.931) + V(2.53) * deviation;
  const Hat<V> hat{V(0.02483) * b - V(0.059), b, mean + V(0.43), V(0.9277) - V(3.6224) / (b - V(2)),
                   inf<V>()};
  const auto excess = [&]<class U>(const V& k, const U& height) {
    using T = Terms<U>;
    const U scale = (U(1.1239) + T::over(U(1.1328), U(b) - U(3.4))) * U(deviation),
            next = U(k + V(1)), gap = U(k - mean + V(1));
    return gap - (next - U(0.5)) * T::log_step(gap, U(mean), next) - T::stirling(next) -
           (T::log(height * scale) + U(kLogRootTwoPi));
  };
  return where(large, hat.draw(site, large, excess), count);
}

template <class V, class W>
SCIFUSE_COLD V binomial(Site<V, W> site, V n, V chance) {
  static_assert(!kIsSingle<V>, "counts need float64");
  const Mask<V> valid = n >= V(0) && n < inf<V>() && n == fn::floor(n) && chance >= V(0) &&
                        chance <= V(1),
                flipped = chance > V(0.5);
  const V p = where(flipped, V(1) - chance, chance), mean = n * p, odds = p / (V(1) - p);
  const Mask<V> small = valid && mean < V(kLeastRejectedMean), large = valid && !small;
  V count = nan<V>();
  if (any_of(small)) {
    const V found = invert(site, small, fn::exp(n * fn::log1p(-p)), n * odds, odds);
    count = where(small, where(found < n, found, n), count);
  }
  if (any_of(large)) {
    const V deviation = fn::sqrt(mean * (V(1) - p)), b = V(1.15) + V(2.53) * deviation,
            inverse = V(1) / b;
    const Hat<V> hat{V(0.0248) * b + V(0.01) * p - V(0.0873), b, mean + V(0.5),
                     V(0.92) - V(4.2) * inverse, n};
    // Against the mode's probability.
    const auto excess = [&]<class U>(const V& k, const U& height) {
      using T = Terms<U>;
      const V mode = fn::floor(mean + p);
      const U gap = U(k - mode), up_to_mode = U(mode + V(1)), from_mode = U(n - mode + V(1)),
              up_to = U(k + V(1)), from = U(n - k + V(1));
      return gap * T::log(T::over(U(odds) * from, up_to)) -
             (up_to_mode - U(0.5)) * T::log_step(gap, up_to_mode, up_to) -
             (from_mode - U(0.5)) * T::log_step(-gap, from_mode, from) + T::stirling(up_to_mode) +
             T::stirling(from_mode) - T::stirling(up_to) - T::stirling(from) -
             T::log(height * (U(2.83) + U(5.1) * U(inverse)) * U(deviation));
    };
    count = where(large, hat.draw(site, large, excess), count);
  }
  return where(flipped, n - count, count);
}

}  // namespace scifuse::smc::fn
