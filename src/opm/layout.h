// Lays out a forward plan's workspace, and describes the call to the paths.
#pragma once

#include "opm/setup.h"

namespace scifuse::opm {

inline constexpr int64_t kLibraryBytes = int64_t{4} << 20;

struct Call : Setup {
  FusedSpace fused;
  void* kept;  // general path: [blocks of columns, batch, rows, H^2, block.columns]

  // What a CPU thread, or the GPU, needs for one block of pairs.
  PerThread intermediate;  // the outer products, or the side that W is folded into
  PerThread joined;        // the outer products as one row, if joins_rows()
  PerThread products;
  PerThread counts;  // on a GPU, of all the rows at once
};

// What a backward pass needs kept of this plan's outer product.
int64_t bytes_to_keep(const Plan& plan, const Problem& sizes, int64_t items);

Call lay_out(Arena& arena, const Plan& plan, const Args& args, void* kept = nullptr);

template <Isa>
void run_on_cpu(const Call& call);

void run_on_cuda(const Call& call, Device device, void* stream);

}  // namespace scifuse::opm
