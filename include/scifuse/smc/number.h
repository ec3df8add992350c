// The operations that the filter's mathematics is written in. A number is a float, a double, a
// SIMD batch (cpu/simd.h) or a Pack of any of these, with one particle in each lane.
#pragma once

#include "scifuse/portable.h"

namespace scifuse::smc {

inline constexpr double kLog2E = 1.4426950408889634;
inline constexpr double kLn2 = 0.6931471805599453;

// Specialised for each kind of number. sincos_turns() takes an angle of x * unit turns, at most a
// half.
template <class V>
struct Math;

template <>
struct Math<double> {
  using Real = double;
  static SCIFUSE_INLINE double splat(double x) { return x; }
  static SCIFUSE_INLINE double mul_add(double a, double b, double c) { return ::fma(a, b, c); }
  static SCIFUSE_INLINE double abs(double x) { return ::fabs(x); }
  static SCIFUSE_INLINE double sqrt(double x) { return ::sqrt(x); }
  static SCIFUSE_INLINE double exp2(double x) { return ::exp2(x); }
  static SCIFUSE_INLINE double abs_log2(double x) { return ::fabs(::log2(x)); }
#ifdef __CUDACC__
  static __device__ __forceinline__ void sincos_turns(double x, double unit, double& sin,
                                                      double& cos) {
    sincospi(2 * unit * x, &sin, &cos);
  }
#endif
};

// On a GPU these are the card's own approximations: relative error 2^-22 for sqrt and exp2, and
// absolute error 2^-21 for the logarithm near 1 and for sine and cosine.
template <>
struct Math<float> {
  using Real = float;
  static SCIFUSE_INLINE float splat(float x) { return x; }
  static SCIFUSE_INLINE float mul_add(float a, float b, float c) { return ::fmaf(a, b, c); }
  static SCIFUSE_INLINE float abs(float x) { return ::fabsf(x); }
#ifdef __CUDACC__
  static __device__ __forceinline__ float sqrt(float x) {
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
  static __device__ __forceinline__ float exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
  static __device__ __forceinline__ float abs_log2(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return fabsf(x);
  }
  static __device__ __forceinline__ void sincos_turns(float x, float unit, float& sin, float& cos) {
    __sincosf(6.283185307179586F * unit * x, &sin, &cos);
  }
#endif
};

// N numbers side by side: a GPU thread's particles, or the CPU's batches. They then share each load
// of a parameter.
template <class T, int N>
struct Pack {
  T lane[N];

  template <class F>
  static SCIFUSE_INLINE Pack from(F&& lane_at) {
    Pack pack;
    SCIFUSE_UNROLL
    for (int k = 0; k < N; ++k) pack.lane[k] = lane_at(k);
    return pack;
  }
  friend SCIFUSE_INLINE Pack operator+(const Pack& a, const Pack& b) {
    return from([&](int k) { return a.lane[k] + b.lane[k]; });
  }
  friend SCIFUSE_INLINE Pack operator-(const Pack& a, const Pack& b) {
    return from([&](int k) { return a.lane[k] - b.lane[k]; });
  }
  friend SCIFUSE_INLINE Pack operator*(const Pack& a, const Pack& b) {
    return from([&](int k) { return a.lane[k] * b.lane[k]; });
  }
};

template <class T, int N>
struct Math<Pack<T, N>> {
  using V = Pack<T, N>;
  using Real = typename Math<T>::Real;
  static SCIFUSE_INLINE V splat(Real x) {
    return V::from([&](int) { return Math<T>::splat(x); });
  }
  static SCIFUSE_INLINE V mul_add(const V& a, const V& b, const V& c) {
    return V::from([&](int k) { return Math<T>::mul_add(a.lane[k], b.lane[k], c.lane[k]); });
  }
};

template <class Number>
struct Unpacked {
  using V = Number;
  static constexpr int kLanes = 1;
  static SCIFUSE_INLINE V& lane(Number& x, int) { return x; }
};

template <class T, int N>
struct Unpacked<Pack<T, N>> {
  using V = T;
  static constexpr int kLanes = N;
  static SCIFUSE_INLINE V& lane(Pack<T, N>& x, int k) { return x.lane[k]; }
};

// A state's components are read or set in order, in whole runs of this many. A run divides 16.
// Those past the last component read as zero, and are not stored.
template <class State>
SCIFUSE_INLINE constexpr int run_of() {
  if constexpr (requires { State::kRun; }) {
    return State::kRun;
  } else {
    return 1;
  }
}

// The state of each lane's particle, in registers.
template <class V, int Width>
struct RegisterState {
  using Number = V;
  V component[Width];

  SCIFUSE_INLINE const V& operator[](int d) const { return component[d]; }
  SCIFUSE_INLINE void set(int d, const V& value) { component[d] = value; }
};

}  // namespace scifuse::smc
