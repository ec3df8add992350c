// What headers shared by the host compiler, nvcc and NVRTC need. NVRTC has no standard library.
#pragma once

#ifndef __CUDACC_RTC__
#include <cmath>
#include <cstdint>
#include <cstring>
#endif

// Always inline; as the compiler sees fit; and never.
#ifdef __CUDACC__
#define SCIFUSE_INLINE __host__ __device__ __forceinline__
#define SCIFUSE_SHARED __device__ inline
#define SCIFUSE_COLD __host__ __device__ __noinline__
#else
#define SCIFUSE_INLINE inline __attribute__((always_inline))
#define SCIFUSE_SHARED inline
#define SCIFUSE_COLD __attribute__((noinline))
#endif

#ifdef __CUDA_ARCH__
#define SCIFUSE_UNROLL _Pragma("unroll")
#define SCIFUSE_NO_UNROLL _Pragma("unroll 1")
#elif defined(__CUDACC__)
#define SCIFUSE_UNROLL
#define SCIFUSE_NO_UNROLL
#else
#define SCIFUSE_UNROLL _Pragma("GCC unroll 16")
#define SCIFUSE_NO_UNROLL
#endif

namespace scifuse {

#ifdef __CUDACC_RTC__
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long;
using uint64_t = unsigned long;
#else
using std::int32_t;
using std::int64_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
#endif

// N values that move as one access, or as several of 16 bytes.
template <class T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Vector {
  T element[N];
};

template <class To, class From>
SCIFUSE_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T>
SCIFUSE_INLINE T infinity() {
  return bit_cast<float>(0x7f800000);
}

template <class T>
SCIFUSE_INLINE T quiet_nan() {
  return bit_cast<float>(0x7fc00000);
}

template <class T>
SCIFUSE_INLINE constexpr bool is_nan(T x) {
  return x != x;  // NOLINT(misc-redundant-expression)
}

template <class T>
SCIFUSE_INLINE constexpr bool is_finite(T x) {
  return x * 0 == 0;
}

template <class T>
SCIFUSE_INLINE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
SCIFUSE_INLINE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

template <class T, class U>
SCIFUSE_INLINE constexpr auto ceil_div(T a, U b) {
  return (a + b - 1) / b;
}

template <class T, class U>
SCIFUSE_INLINE constexpr auto round_up(T a, U b) {
  return ceil_div(a, b) * b;
}

template <class T>
SCIFUSE_INLINE bool is_aligned(const T* pointer, unsigned bytes) {
  return reinterpret_cast<uint64_t>(pointer) % bytes == 0;
}

}  // namespace scifuse
