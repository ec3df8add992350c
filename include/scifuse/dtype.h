#pragma once

#include "scifuse/portable.h"

namespace scifuse {

// Booleans are uint8.
enum class DType : unsigned char {
  float16,
  bfloat16,
  float32,
  float64,
  uint8,
  int8,
  int16,
  int32,
  int64,
};

SCIFUSE_INLINE constexpr bool is_floating(DType type) { return type <= DType::float64; }

SCIFUSE_INLINE constexpr int size_of(DType type) {
  switch (type) {
    case DType::uint8:
    case DType::int8:
      return 1;
    case DType::float16:
    case DType::bfloat16:
    case DType::int16:
      return 2;
    case DType::float32:
    case DType::int32:
      return 4;
    default:
      return 8;
  }
}

}  // namespace scifuse
