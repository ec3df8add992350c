// The elementary functions of a model, for a float, a double or a SIMD batch of either. Most
// are those of the C library, of CUDA and of xsimd. They treat infinities and NaN as NumPy does.
#pragma once

#ifdef __CUDACC__
#include "scifuse/smc/random.h"
#else
#include <math.h>  // NOLINT(modernize-deprecated-headers): it has the global overloads for float

#include "scifuse/smc/cpu/simd.h"
#endif

namespace scifuse::smc::fn {

// A truth value for each lane.
template <class V>
using Mask = decltype(V() < V());

template <class V>
inline constexpr bool kIsScalar = sizeof(V) == sizeof(typename Math<V>::Real);
template <class V>
inline constexpr bool kIsSingle = sizeof(typename Math<V>::Real) == 4;

template <class V>
SCIFUSE_INLINE V nan() {
  return V(quiet_nan<typename Math<V>::Real>());
}
template <class V>
SCIFUSE_INLINE V inf() {
  return V(infinity<typename Math<V>::Real>());
}

template <class V>
SCIFUSE_INLINE V where(const Mask<V>& condition, const V& yes, const V& no) {
  if constexpr (kIsScalar<V>) {
    return condition ? yes : no;
  } else {
    return select(condition, yes, no);
  }
}

SCIFUSE_INLINE bool any_of(bool condition) { return condition; }
template <class M>
SCIFUSE_INLINE bool any_of(const M& condition) {
  return any(condition);
}

// Stops the compiler from computing both sides of the branch that it is in.
SCIFUSE_INLINE void keep_branch() { asm volatile(""); }

template <class V>
SCIFUSE_INLINE V fma(const V& a, const V& b, const V& c) {
  return Math<V>::mul_add(a, b, c);
}

// Of derivatives. With care, zero times anything is zero; without, it may be NaN.
template <bool Careful, class V>
SCIFUSE_INLINE V product(const V& a, const V& b) {
  if constexpr (Careful) return where(a == V(0) || b == V(0), V(0), a * b);
  return a * b;
}

template <class V>
SCIFUSE_INLINE V reciprocal(const V& x) {
  return V(1) / x;
}

#ifdef __CUDA_ARCH__
static __device__ __noinline__ float unless_unusual(float quick, float dividend, float divisor) {
  return ::fabsf(quick) > 0 ? quick : dividend / divisor;
}
#endif

// For particles that advance together; `quotient` first holds the dividend. A GPU's own float32
// division takes ten instructions and a branch for each. This gives the same but for one quotient
// in millions, which is a neighbour, and never for one that a float32 holds exactly.
template <class V, int L>
SCIFUSE_INLINE void divide(V (&quotient)[L], const V (&divisor)[L]) {
#ifdef __CUDA_ARCH__
  if constexpr (kIsSingle<V>) {
    constexpr int kRun = smaller(L, 4);  // more would spill
    SCIFUSE_UNROLL
    for (int first = 0; first < L; first += kRun) {
      V quick[kRun];
      bool usual = true;
      SCIFUSE_UNROLL
      for (int k = 0; k < kRun; ++k) {
        const V a = quotient[first + k], b = divisor[first + k];
        V inverse;
        asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(b));
        quick[k] = ::fmaf(::fmaf(-b, a * inverse, a), inverse, a * inverse);
        usual &= ::fabsf(quick[k]) > 0;
      }
      if (!usual) [[unlikely]] {
        SCIFUSE_UNROLL
        for (int k = 0; k < kRun; ++k)
          quick[k] = unless_unusual(quick[k], quotient[first + k], divisor[first + k]);
      }
      SCIFUSE_UNROLL
      for (int k = 0; k < kRun; ++k) quotient[first + k] = quick[k];
    }
    return;
  }
#endif
  SCIFUSE_UNROLL
  for (int k = 0; k < L; ++k) quotient[k] /= divisor[k];
}

// The constant comes first.
template <class V, class... Higher>
SCIFUSE_INLINE V polynomial(const V& x, double constant, Higher... higher) {
  if constexpr (sizeof...(Higher) == 0) {
    return V(constant);
  } else {
    return fn::fma(fn::polynomial(x, higher...), x, V(constant));
  }
}

// Not forced inline, so that a model compiles each once however often it calls it.
#define SCIFUSE_ELEMENTARY(name)             \
  template <class V, class... More>          \
  SCIFUSE_SHARED V name(V x, More... more) { \
    using ::name;                            \
    return name(x, more...);                 \
  }
SCIFUSE_ELEMENTARY(acos)
SCIFUSE_ELEMENTARY(acosh)
SCIFUSE_ELEMENTARY(asin)
SCIFUSE_ELEMENTARY(asinh)
SCIFUSE_ELEMENTARY(atan)
SCIFUSE_ELEMENTARY(atan2)
SCIFUSE_ELEMENTARY(atanh)
SCIFUSE_ELEMENTARY(cbrt)
SCIFUSE_ELEMENTARY(copysign)
SCIFUSE_ELEMENTARY(cos)
SCIFUSE_ELEMENTARY(cosh)
SCIFUSE_ELEMENTARY(erf)
SCIFUSE_ELEMENTARY(erfc)
SCIFUSE_ELEMENTARY(exp)
SCIFUSE_ELEMENTARY(exp2)
SCIFUSE_ELEMENTARY(expm1)
SCIFUSE_ELEMENTARY(fabs)
SCIFUSE_ELEMENTARY(floor)
SCIFUSE_ELEMENTARY(log)
SCIFUSE_ELEMENTARY(log10)
SCIFUSE_ELEMENTARY(log1p)
SCIFUSE_ELEMENTARY(log2)
SCIFUSE_ELEMENTARY(pow)
SCIFUSE_ELEMENTARY(rint)
SCIFUSE_ELEMENTARY(sin)
SCIFUSE_ELEMENTARY(sinh)
SCIFUSE_ELEMENTARY(sqrt)
SCIFUSE_ELEMENTARY(tan)
SCIFUSE_ELEMENTARY(tanh)
#undef SCIFUSE_ELEMENTARY

#ifdef __CUDACC__
// The card's own: its error is 2 ULP, plus that of rounding x, and subnormal results are zero.
SCIFUSE_SHARED float exp(float x) { return Math<float>::exp2(x * static_cast<float>(kLog2E)); }

// Within 1 ULP, and with none of a division's branches.
SCIFUSE_SHARED float reciprocal(float x) {
  asm("rcp.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// CUDA's may miss a whole result by 2 ULP, and it may then be rounded down.
SCIFUSE_SHARED double pow(double x, double y) {
  const double value = ::pow(x, y);
  return x == ::floor(x) && y == ::floor(y) && y > 0 ? ::rint(value) : value;
}

// Within 4 ULP. CUDA's own branches, so that a thread's particles cannot overlap.
SCIFUSE_SHARED float atan2(float y, float x) {
  constexpr float kPi = 3.14159265358979F;
  const bool steep = ::fabsf(y) > ::fabsf(x);
  const float small = ::fabsf(steep ? x : y), large = ::fabsf(steep ? y : x);
  float ratio = small;
  asm("div.full.f32 %0, %0, %1;" : "+f"(ratio) : "f"(large));
  if (small == large) ratio = large == 0 ? 0 : 1;
  const float square = ratio * ratio;
  float angle = ::fmaf(ratio * square,
                       polynomial(square, -0.333331527, 0.199937728, -0.142110547, 0.106660018,
                                  -0.0755220757, 0.0432117745, -0.0163678707, 0.00292067688),
                       ratio);
  if (steep) angle = kPi / 2 - angle;
  return ::copysignf(__float_as_int(x) < 0 ? kPi - angle : angle, y);
}
#else
// These take a quick way with the usual lanes, and leave any others to the C library.
template <class V, class Exact>
SCIFUSE_COLD V with_rare_lanes(Mask<V> usual, V value, V x, V y, Exact exact) {
  typename V::value_type lanes[V::size];
  for (std::size_t k = 0; k < V::size; ++k)
    lanes[k] = usual.get(k) ? value.get(k) : exact(x.get(k), y.get(k));
  return V::load_unaligned(lanes);
}

template <class T, class Arch, class V = xsimd::batch<T, Arch> >
SCIFUSE_SHARED V exp(xsimd::batch<T, Arch> x) {
  const Mask<V> usual = xsimd::abs(x) < V(kIsSingle<V> ? 86 : 707);
  const V value = Math<V>::exp(x);
  if (all(usual)) return value;
  // Underflow is common in a filter's weights.
  const Mask<V> vanishes = x < V(kIsSingle<V> ? -104 : -746);
  const V settled = where(vanishes, V(0), value);
  if (all(usual || vanishes)) return settled;
  return with_rare_lanes(usual || vanishes, settled, x, x, [](T a, T) { return ::exp(a); });
}

template <class T, class Arch, class V = xsimd::batch<T, Arch> >
SCIFUSE_SHARED V log(xsimd::batch<T, Arch> x) {
  const Mask<V> usual = x >= V(std::numeric_limits<T>::min()) && x < inf<V>();
  const V value = Math<V>::log(x);
  if (all(usual)) return value;
  // A branch that np.where discards often takes the logarithm of anything.
  const Mask<V> subnormal = x > V(0) && x < V(std::numeric_limits<T>::min());
  const V settled = where(usual, value, where(x == V(0), -inf<V>(), where(x > V(0), x, nan<V>())));
  if (!any(subnormal)) return settled;
  return with_rare_lanes(!subnormal, settled, x, x, [](T a, T) { return ::log(a); });
}

// The second term restores what rounding took from 1 + x.
template <class T, class Arch, class V = xsimd::batch<T, Arch> >
SCIFUSE_SHARED V log1p(xsimd::batch<T, Arch> x) {
  const V sum = V(1) + x, lost = (x - (sum - V(1))) / sum;
  return fn::log(sum) + where(isnan(lost), V(0), lost);
}

template <class T, class Arch, class V = xsimd::batch<T, Arch> >
SCIFUSE_SHARED V pow(xsimd::batch<T, Arch> x, xsimd::batch<T, Arch> y) {
  const V exponent = y * fn::log(x), value = fn::exp(exponent);
  // A whole power of a number of few digits should come out exact, as it may then be rounded down.
  const V digits = x * V(256);
  const Mask<V> exact = y == xsimd::floor(y) && digits == xsimd::floor(digits) &&
                        value < V(kIsSingle<V> ? 0x1p24 : 0x1p53);
  const Mask<V> usual = !exact && !isnan(exponent) && (x != V(0) || y > V(0));
  return all(usual) ? value
                    : with_rare_lanes(usual, value, x, y, [](T a, T b) { return ::pow(a, b); });
}

template <class T, class Arch, class V = xsimd::batch<T, Arch> >
SCIFUSE_SHARED V atan2(xsimd::batch<T, Arch> y, xsimd::batch<T, Arch> x) {
  const Mask<V> usual = isfinite(x) && isfinite(y) && x != V(0) && y != V(0);
  const V value = xsimd::atan2(y, x);
  return all(usual) ? value
                    : with_rare_lanes(usual, value, y, x, [](T a, T b) { return ::atan2(a, b); });
}

// In float64, xsimd's lose four digits.
template <class Arch, class V = xsimd::batch<double, Arch> >
SCIFUSE_SHARED V erf(xsimd::batch<double, Arch> x) {
  return with_rare_lanes(Mask<V>(false), x, x, x, [](double a, double) { return ::erf(a); });
}

template <class Arch, class V = xsimd::batch<double, Arch> >
SCIFUSE_SHARED V erfc(xsimd::batch<double, Arch> x) {
  return with_rare_lanes(Mask<V>(false), x, x, x, [](double a, double) { return ::erfc(a); });
}
#endif

}  // namespace scifuse::smc::fn
