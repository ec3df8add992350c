// How kernels address their inputs: a batch item's flat index gives an offset into each array.
#pragma once

#include "scifuse/portable.h"

namespace scifuse {

// Neighbouring axes that every input walks evenly are merged first, so one is the usual count.
inline constexpr int kMaxBatchAxes = 6;

// Innermost axis first.
struct BatchShape {
  int rank = 0;
  int64_t size[kMaxBatchAxes] = {};
};

// Strides count elements, and are zero along an axis that is broadcast.
struct Strided {
  const void* data = nullptr;
  int64_t stride[3] = {};  // the array's own axes, outermost first
  int64_t batch_stride[kMaxBatchAxes] = {};

  SCIFUSE_INLINE int64_t offset(const BatchShape& batch, int64_t item) const {
    int64_t sum = 0;
    int axis = 0;
    SCIFUSE_NO_UNROLL
    for (; axis + 1 < batch.rank; ++axis) {
      // A batch has fewer than 2^32 items, and 32-bit division is far cheaper on a GPU.
      const uint32_t outer = static_cast<uint32_t>(item) / static_cast<uint32_t>(batch.size[axis]);
      sum += (item - outer * batch.size[axis]) * batch_stride[axis];
      item = outer;
    }
    return sum + item * batch_stride[axis];
  }

  template <class T>
  SCIFUSE_INLINE const T* at(const BatchShape& batch, int64_t item) const {
    return static_cast<const T*>(data) + offset(batch, item);
  }
};

}  // namespace scifuse
