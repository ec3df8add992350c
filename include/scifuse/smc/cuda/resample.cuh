// Resampling in passes over the device, which need no model: sum each tile's weights (or have
// step.cuh do so), place the tiles among the slots, and fill each tile of slots.
#pragma once

#include "scifuse/smc/cuda/advance.cuh"
#include "scifuse/smc/cuda/ancestors.cuh"

namespace scifuse::smc::cuda {

// A step's weights are in its output (step_spans.cuh). A second row of blocks sums its given ones.
template <class Real>
__global__ void __launch_bounds__(kTileThreads)
    resample_sum(const __grid_constant__ StepIo<Real> io, const Workspace<Real> work) {
  __shared__ TileReduction<Real> reduction;
  const uint32_t place = blockIdx.x / io.num_tiles;
  const int tile = static_cast<int>(blockIdx.x % io.num_tiles);
  reduction.open(warp_count());
  await_previous_kernel();
  const uint32_t item = io.first_item + place;
  const int first = tile * kTile, count = io.tile_size(tile);
  const auto log_weights =
      io.out_particles && blockIdx.y == 0
          ? load_log_weights<Real>(io.out_log_weights + int64_t{item} * io.num_particles + first, 1,
                                   count)
          : load_log_weights(io, item, first, count);
  const Cumulative cumulative = weigh(reduction, log_weights, false, [](const TileScale<Real>&) {});
  const Weights weights = work.weights(io, place);
  if (blockIdx.y == 0) return publish(weights, tile, cumulative, reduction.sum());
  if (BlockTeam::rank() == 0) weights.sums[io.num_tiles + tile] = reduction.sum();
}

// The grid is (filters, parts), with one more row, if asked, to write the log-likelihood or, with
// no particles, the log-total.
template <class Real>
__global__ void __launch_bounds__(kPlacingThreads)
    resample_place(const __grid_constant__ StepIo<Real> io, const Workspace<Real> work) {
  const uint32_t item = io.first_item + blockIdx.x;
  const Weights weights = work.weights(io, blockIdx.x);
  const int parts = static_cast<int>(gridDim.y) - (io.log_likelihood ? 1 : 0),
            part = static_cast<int>(blockIdx.y);
  await_previous_kernel();
  if (part < parts) {
    weights.place<BlockTeam>(io.resampling.num_slots,
                             io.resampling.offset(io.batch, item, io.stream(item)), part, parts);
    return;
  }
  WeightSum sums[2];
  SCIFUSE_NO_UNROLL
  for (int k = io.out_particles ? 1 : 0; k >= 0; --k) {
    sums[1] = sums[0];
    sums[0] = SumOverTiles<BlockTeam>(weights.sums + k * io.num_tiles, io.num_tiles).sum();
  }
  if (BlockTeam::rank() > 0) return;
  io.log_likelihood[item] =
      io.out_particles ? log_ratio(sums[0], sums[1], work.totals[2 * blockIdx.x]) : sums[0].log();
}

template <class Real>
__global__ void __launch_bounds__(kTileThreads)
    resample_split(const __grid_constant__ StepIo<Real> io, const Workspace<Real> work) {
  const uint32_t place = blockIdx.x / io.num_tiles;
  await_previous_kernel();
  split_residuals(work.weights(io, place), work.residuals(io, place),
                  static_cast<int>(blockIdx.x % io.num_tiles));
}

template <class Real>
__global__ void __launch_bounds__(kPlacingThreads)
    resample_place_residuals(const __grid_constant__ StepIo<Real> io, const Workspace<Real> work) {
  await_previous_kernel();
  work.residuals(io, blockIdx.x)
      .template place<BlockTeam>(io.resampling.num_slots, blockIdx.y, gridDim.y);
}

template <class Real>
__global__ void __launch_bounds__(kTileThreads, 1024 / kTileThreads)
    resample_fill(const __grid_constant__ StepIo<Real> io, const Workspace<Real> work) {
  __shared__ __align__(16) int marks[kTile];
  // Last tile first: what the first pass wrote last is still in the cache.
  const int num_slots = io.resampling.num_slots;
  const unsigned tiles = ceil_div<unsigned>(num_slots, kTile),
                 reversed = gridDim.x - 1 - blockIdx.x;
  const uint32_t place = reversed / tiles, item = io.first_item + place;
  const int first = static_cast<int>(reversed - place * tiles) * kTile,
            count = min(kTile, num_slots - first);
  const int64_t out = int64_t{item} * num_slots + first;
  const Weights weights = work.weights(io, place);
  own_items(marks) = {};
  __syncthreads();
  await_previous_kernel();
  if (weights.slots[0].begin < 0)
    return io.template write_failure<BlockTeam>(item, first, first + count);

  if (io.out_log_weights)
    write_striped(io.out_log_weights + out, count, [&](int) { return io.equal_log_weight; });
  const Window window{marks, first, count, owner_of(weights.slots, weights.tiles(), first)};
  pull_ancestors(io.resampling.scheme, weights, window, [&] {
    draw_ancestors<Real>(io, item, io.stream(item), weights, work.residuals(io, place), window);
  });
  const auto ancestor = [&](int row) { return marks[row]; };
  if (io.ancestors) write_striped(io.ancestors + out, count, ancestor);
  if (!io.out_particles) return;
  const int D = io.state_size;
  copy_rows<0>(io.out_particles + out * D, Rows<Real>::dense(work.states_at(place), D), D,
               chunk_start(), 0, count, ancestor);
}

}  // namespace scifuse::smc::cuda
