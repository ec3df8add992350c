// The elementary functions of a model, for a float, a double or a SIMD batch of either. They are
// those of the C library, of CUDA and of xsimd, and treat infinities and NaN as NumPy does.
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

template <class V>
SCIFUSE_INLINE V fma(const V& a, const V& b, const V& c) {
  return Math<V>::mul_add(a, b, c);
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
SCIFUSE_ELEMENTARY(lgamma)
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
SCIFUSE_ELEMENTARY(tgamma)
#undef SCIFUSE_ELEMENTARY

#ifdef __CUDACC__
// The card's own: its error is 2 ULP, plus that of rounding x.
SCIFUSE_SHARED float exp(float x) { return __expf(x); }
#endif

// The constant comes first.
template <class V, class... Higher>
SCIFUSE_INLINE V polynomial(const V& x, double constant, Higher... higher) {
  if constexpr (sizeof...(Higher) == 0) {
    return V(constant);
  } else {
    return fn::fma(fn::polynomial(x, higher...), x, V(constant));
  }
}

}  // namespace scifuse::smc::fn
