// Broadcasts the leading axes of several arrays, and turns them into what kernels index.
#pragma once

#include <optional>
#include <span>

#include "runtime/checks.h"
#include "scifuse/strided.h"

namespace scifuse {

inline constexpr int64_t kMaxBatch = (int64_t{1} << 32) - 1;

struct Batched {
  const char* name;
  const Tensor* tensor;  // null if absent
  int own_rank;          // the axes before these are batch axes
};

inline const Tensor* pointer_to(const std::optional<Tensor>& tensor) {
  return tensor ? &*tensor : nullptr;
}

// Broadcasts as NumPy does. Throws if the shapes disagree or the batch is past a limit.
Shape broadcast_batch(std::span<const Batched> arrays);

// Fills one Strided for each array.
BatchShape stride_batch(const Shape& batch, std::span<const Batched> arrays,
                        std::span<Strided* const> strided);

}  // namespace scifuse
