#pragma once

#include "runtime/launch.h"
#include "scifuse/smc/cuda/shape.h"

namespace scifuse::smc {

inline scifuse::cuda::Grid packed_grid(const PackedShape& shape, int64_t filters) {
  return {.blocks = ceil_div(filters, shape.filters),
          .threads = shape.lanes,
          .shared_bytes = shape.bytes,
          .thread_rows = shape.filters};
}

}  // namespace scifuse::smc
