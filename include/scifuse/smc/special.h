// The special functions that densities and samplers are made of. Each is in a form that cancels
// nothing for large arguments, so float32 serves for counts in the millions.
#pragma once

#include "scifuse/smc/elementary.h"

namespace scifuse::smc::fn {

inline constexpr double kLogRootTwoPi = 0.9189385332046728;

// log z! less Stirling's formula, for z >= 1: a rational function fitted in w = 1 / z, to 1e-16. In
// float32 a polynomial does, to 1e-7.
template <class V>
SCIFUSE_INLINE V stirling_error_from_inverse(const V& w) {
  if constexpr (kIsSingle<V>)
    return w * polynomial(w, 0.0833332675, 4.69255354e-06, -0.00282959381, 0.000189990945,
                          0.000580916548, -0.0002178683);
  return w *
         polynomial(w, 1.0 / 12, 0.3299447871608336, 0.7541477353376347, 0.938812621679057,
                    0.7062070855572982, 0.276399876154468, 0.046748226350198846,
                    0.0006043812435089513) /
         polynomial(w, 1.0, 3.9593374459073747, 9.083106159348418, 11.39772930691491,
                    8.767732719286286, 3.658999311581885, 0.7739995833621716, 0.04823065462080969);
}

// For z > 0.
template <class V>
SCIFUSE_SHARED V stirling_error(V z) {
  const Mask<V> small = z < V(1);
  const V error = stirling_error_from_inverse(V(1) / where(small, z + V(1), z));
  if (!any_of(small)) return error;
  return where(small, error + (z + V(0.5)) * (fn::log1p(z) - fn::log(z)) - V(1), error);
}

// x log(x / mean) - gap, where gap is x - mean (Loader, 2000). The caller often knows the gap more
// exactly than it does the two.
template <class V>
SCIFUSE_SHARED V deviance(V x, V mean, V gap) {
  const V v = gap / (x + mean), square = v * v;
  const Mask<V> near = square < V(0.01);
  const V series = kIsSingle<V> ? polynomial(square, 1.0 / 3, 1.0 / 5, 1.0 / 7)
                                : polynomial(square, 1.0 / 3, 1.0 / 5, 1.0 / 7, 1.0 / 9, 1.0 / 11,
                                             1.0 / 13, 1.0 / 15, 1.0 / 17);
  const V close = v * fn::fma(V(2) * x * square, series, gap);
  if (!any_of(!near)) return close;
  const V ratio = x / mean;
  V logarithm = fn::log(ratio);
  const Mask<V> extreme = ratio < V(1e-30) || ratio > V(1e30);
  if (any_of(extreme)) logarithm = where(extreme, fn::log(x) - fn::log(mean), logarithm);
  return where(near, close, where(x == V(0) || mean == inf<V>(), V(0), x * logarithm) - gap);
}

// The logarithm of the standard normal distribution function.
template <class V>
SCIFUSE_SHARED V log_ndtr(V z) {
  const V tail = V(0.5) * fn::erfc(fn::fabs(z) * V(0.7071067811865476));
  const V value = where(z > V(0), fn::log1p(-tail), fn::log(tail));
  const Mask<V> far = z < V(-10);
  if (!any_of(far)) return value;
  const V w = V(1) / (z * z);
  V series(1);
  SCIFUSE_NO_UNROLL
  for (int odd = kIsSingle<V> ? 7 : 29; odd > 0; odd -= 2) series = V(1) - V(odd) * w * series;
  return where(far, V(-0.5) * z * z - V(kLogRootTwoPi) + fn::log(series / -z), value);
}

// The inverse of that function, by Newton's method on its logarithm, which is concave.
template <class V>
SCIFUSE_SHARED V ndtri(V p) {
  const V target = fn::log(where(p > V(0.5), V(1) - p, p));
  V z = V(1.1774100225154747) - fn::sqrt(V(-2) * target);
  SCIFUSE_NO_UNROLL
  for (int turn = 0; turn < (kIsSingle<V> ? 4 : 5); ++turn) {
    const V value = log_ndtr(z);
    z = z - (value - target) * fn::exp(value + V(0.5) * z * z + V(kLogRootTwoPi));
  }
  z = where(target == -inf<V>(), target, z);
  return where(p > V(0.5), -z, z);
}

// exp(-|x|) times the modified Bessel function of |x|: its power series, or the asymptotic one.
template <int Order, class V>
SCIFUSE_INLINE V scaled_bessel(V given) {
  const V x = fn::fabs(given);
  const Mask<V> small = x < V(20);
  const V factor = where(small, V(0.25) * x * x, V(0.125) / x);
  V sum(1);
  SCIFUSE_NO_UNROLL
  for (int k = 36; k > 0; --k) {
    const V far = V((2 * k - 1) * (2 * k - 1) - 4 * Order) / V(k);
    sum = fn::fma(sum, factor * where(small, V(1) / V(k * (k + Order)), far), V(1));
  }
  const V near = Order == 0 ? fn::exp(-x) : V(0.5) * x * fn::exp(-x);
  return sum * where(small, near, V(0.3989422804014327) / fn::sqrt(x));
}

template <class V>
SCIFUSE_SHARED V i0e(V x) {
  return scaled_bessel<0>(x);
}
template <class V>
SCIFUSE_SHARED V i1e(V x) {
  return scaled_bessel<1>(x);
}

}  // namespace scifuse::smc::fn
