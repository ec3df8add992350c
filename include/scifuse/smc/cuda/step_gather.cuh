// The tiled step's last pass: a block rebuilds one tile's cumulative weights and writes its
// offspring. A heavy tile would leave one block with all the work, so the output is also cut into
// spans: a tile's own block stops at the end of the span after the one it starts in, and a helper
// block for each span covers what reaches it from further back. Helpers come first in the grid.
#pragma once

#include "scifuse/smc/cuda/offspring.cuh"

namespace scifuse::smc::cuda {

// Shorter spans balance a degenerate filter better, but launch more helpers that find nothing.
inline constexpr int kSpan = 8 * kTile;

SCIFUSE_INLINE int gather_helpers(int num_particles) {
  return larger(ceil_div(num_particles, kSpan) - 2, 0);
}

// The first tile that ends after `slot`.
__device__ inline int owner_of(const TileSlots* slots, int tiles, int slot) {
  int first = 0;
  for (int count = tiles; count > 1;) {
    const int step = ceil_div(count, 32), last = first + (lane_index() + 1) * step - 1;
    const bool before = last < tiles && slots[last].end <= slot;
    first += step * __popc(__ballot_sync(kFullWarp, before));
    count = step;
  }
  return first;
}

template <class Real>
__global__ void __launch_bounds__(kTileThreads, 6)
    step_gather(const __grid_constant__ StepIo<Real> io, const StepWorkspace<Real> work) {
  __shared__ __align__(16) uint16_t marks[kTileThreads * kWindowItems];
  __shared__ BlockScan<double, kTileThreads / 32> sum;

  // Last tile first: what the first pass wrote last is still in the cache.
  const int tiles = io.num_tiles(), blocks = tiles + gather_helpers(io.num_particles);
  const unsigned reversed = gridDim.x - 1 - blockIdx.x;
  const int64_t filter = reversed / blocks, item = io.first_item + filter;
  const TileSlots* all_slots = work.slots + filter * tiles;
  int tile = static_cast<int>(reversed % blocks);
  const bool helper = tile >= tiles;
  const int span = tile - tiles + 2;
  const Heads heads{marks};
  heads.clear();
  await_previous_kernel();

  if (helper) {
    if (all_slots[0].begin < 0) return;
    tile = owner_of(all_slots, tiles, span * kSpan);
    if (all_slots[tile].begin / kSpan + 2 > span) return;
  }
  const int64_t first = filter * work.particle_pitch + tile * kTile;
  const TileSlots slots = all_slots[tile];
  Cumulative cumulative(TileScale<Real>(work.peaks[filter * tiles + tile]), work.posterior + first);
  if (slots.begin < 0) {
    io.write_failure(item, tile * kTile, tile * kTile + io.tile_size(tile), BlockTeam{});
    return;
  }
  if (!helper) write_equal_weights(io, item, tile);
  if (slots.begin == slots.end) return;

  const double in_warp = sum.offer(cumulative.own());
  __syncthreads();
  cumulative.place(sum.result(in_warp).through);

  const int begin = helper ? span * kSpan : slots.begin;
  const int end = smaller(slots.end, (begin / kSpan + (helper ? 1 : 2)) * kSpan);
  const Rows<Real> predicted(work.predicted + first * work.state_pitch, work.state_pitch,
                             io.state_size);
  write_offspring<4>(io, item, tile, slots, begin, end, cumulative, predicted, heads);
}

}  // namespace scifuse::smc::cuda
