// Reads and writes elements whose type is known only at run time.
#pragma once

#include "scifuse/dtype.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#else
#include <bit>
#endif

namespace scifuse::opm {

#ifdef __CUDACC__
using Float16 = __half;
using BFloat16 = __nv_bfloat16;
#else
#if defined(__aarch64__) && !defined(__clang__)
using Float16 = __fp16;  // Debian 12's cross compiler has _Float16 only in C
#else
using Float16 = _Float16;
#endif

class BFloat16 {
 public:
  // Rounds to nearest, ties to even.
  SCIFUSE_INLINE explicit BFloat16(float x) {
    const auto word = std::bit_cast<uint32_t>(x);
    bits_ = static_cast<uint16_t>(is_nan(x) ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16);
  }
  SCIFUSE_INLINE explicit operator float() const {
    return std::bit_cast<float>(static_cast<uint32_t>(bits_) << 16);
  }

 private:
  uint16_t bits_;
};
#endif

// The 16-bit types convert through float.
template <class To, class From>
SCIFUSE_INLINE To convert(From x) {
  if constexpr (sizeof(To) == 2 || sizeof(From) == 2) {
    return static_cast<To>(static_cast<float>(x));
  } else {
    return static_cast<To>(x);
  }
}

// Calls body.template operator()<T>() with the C++ type of a floating `type`.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Body>
SCIFUSE_INLINE auto with_floating(DType type, const Body& body) {
  switch (type) {
    case DType::float16:
      return body.template operator()<Float16>();
    case DType::bfloat16:
      return body.template operator()<BFloat16>();
    case DType::float32:
      return body.template operator()<float>();
    default:
      return body.template operator()<double>();
  }
}

// Calls body.template operator()<T, In>(), where `In` is T or, beside a 16-bit one, float.
template <class Body>
void with_types(DType type, DType given, const Body& body) {
  with_floating(type, [&]<class T>() {
    if constexpr (sizeof(T) == 2) {
      if (given == DType::float32) return body.template operator()<T, float>();
    }
    body.template operator()<T, T>();
  });
}

#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Body>
SCIFUSE_INLINE auto with_any_type(DType type, const Body& body) {
  if (is_floating(type)) return with_floating(type, body);
  switch (type) {
    case DType::uint8:
      return body.template operator()<unsigned char>();
    case DType::int8:
      return body.template operator()<signed char>();
    case DType::int16:
      return body.template operator()<short>();
    case DType::int32:
      return body.template operator()<int32_t>();
    default:
      return body.template operator()<int64_t>();
  }
}

template <class To>
SCIFUSE_INLINE To load_element(const void* data, DType type, int64_t index) {
  return with_any_type(
      type, [&]<class From>() { return convert<To>(static_cast<const From*>(data)[index]); });
}

template <class From>
SCIFUSE_INLINE void store_element(void* data, DType type, int64_t index, From value) {
  with_floating(type, [&]<class To>() { static_cast<To*>(data)[index] = convert<To>(value); });
}

}  // namespace scifuse::opm
