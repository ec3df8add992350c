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

  // A batch has fewer than 2^32 items.
  SCIFUSE_INLINE int64_t offset(const BatchShape& batch, uint32_t item) const {
    return batch.rank <= 1 ? item * batch_stride[0] : offset_over_axes(batch, item);
  }

  template <class T>
  SCIFUSE_INLINE const T* at(const BatchShape& batch, uint32_t item) const {
    return static_cast<const T*>(data) + offset(batch, item);
  }

 private:
  SCIFUSE_COLD int64_t offset_over_axes(const BatchShape& batch, uint32_t item) const {
    int64_t sum = 0;
    SCIFUSE_NO_UNROLL
    for (int axis = 0; axis < batch.rank; ++axis) {
      const auto size = static_cast<uint32_t>(batch.size[axis]);
      sum += item % size * batch_stride[axis];
      item /= size;
    }
    return sum;
  }
};

}  // namespace scifuse
