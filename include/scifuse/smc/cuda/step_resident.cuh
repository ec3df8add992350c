// The whole step in one launch. A block owns one tile, whose states stay in its shared memory from
// the load to the resampled store. A filter of several tiles is a cluster: each block sends its sums
// to all the others, and then writes its own particles' offspring wherever they fall.
#pragma once

#include "scifuse/smc/cuda/ancestors.cuh"
#include "scifuse/smc/cuda/cluster.cuh"
#include "scifuse/smc/cuda/step_tile.cuh"

namespace scifuse::smc::cuda {

template <class M>
__device__ void clear_window(const Block<M>& block) {
  SCIFUSE_UNROLL
  for (int k = 0; k < kResidentStep.marks; ++k) own_items(block.marks + k * BlockTeam::size() * kItems) = {};
}

template <class M, class Real>
__device__ void write_offspring(const StepIo<Real>& io, uint32_t item, const Block<M>& block,
                                const TileSlots& slots, const Cumulative& cumulative) {
  const int span = BlockTeam::size() * kItems, window = kResidentStep.marks * span;
  for (int base = slots.begin & -kChunk;;) {
    const int low = max(slots.begin, base), high = min(slots.end, base + window);
    mark_offspring(block.marks, base, low, high, slots, cumulative, BlockTeam::rank() * kItems);
    __syncthreads();
    const int64_t first = int64_t{item} * io.num_particles + base;
    SCIFUSE_NO_UNROLL
    for (int chunk = chunk_start(); chunk < high - base; chunk += span) {
      fill_gaps(block.marks + chunk);
      copy_rows<M::kWidth>(io.out_particles + first * io.state_size, block.states.data, block.states.kPitch,
                           io.state_size, chunk, low - base, high - base, [&](int row) { return block.marks[row]; });
      if (!io.ancestors) continue;
      SCIFUSE_NO_UNROLL
      for (int row = max(chunk, low - base) + lane_index(); row < min(chunk + kChunk, high - base); row += 32) {
        io.ancestors[first + row] = block.first + block.marks[row];
      }
    }
    base += window;
    if (base >= slots.end) return;
    __syncwarp();
    clear_window(block);
    __syncthreads();
  }
}

template <Model M>
__global__ void __launch_bounds__(kTileThreads, tiles_per_multiprocessor<M>())
    step_resident(const __grid_constant__ StepIo<typename M::Real> io, const __grid_constant__ typename M::Params params) {
  using Real = typename M::Real;
  __shared__ TileReduction<Real> prior, posterior;
  __shared__ Mailbox mailbox;
  __shared__ TileSlots cluster_slots[kMaxClusterTiles];
  __shared__ double offset;

  const int tiles = io.num_tiles, tile = rank_in_cluster();
  const uint32_t item = io.first_item + cluster_index();
  Block<M> block(params, kResidentStep);
  block.take_tile(io, tile);
  if (tiles > 1) mailbox.open(tiles);
  clear_window(block);
  posterior.open();
  predict_tile<M, Real>(io, params, item, block, block.scratch, nullptr, prior, [&](const Stream& stream) {
    if (BlockTeam::rank() == 0) offset = io.resampling.offset(io.batch, item, stream);
  });
  const WeighedTile<Real> weighed = weigh(posterior, own_items(block.log_weights));

  WeightSum filter = weighed.sum;
  TileSlots slots;
  if (tiles == 1) {
    slots = Positions(filter, io.num_particles, offset).of_only_tile();
  } else {
    Mailbox::await_open();
    if (warp_index() == 0) {
      if (lane_index() < tiles) {
        mailbox.send(lane_index(), 0, weighed.sum);
        mailbox.send(lane_index(), 1, io.log_likelihood ? prior.sum(0) : weighed.sum);
      }
      mailbox.receive();
      filter = Weights{nullptr, mailbox.sums[0], cluster_slots, io.num_particles}.place<WarpTeam>(io.num_particles, offset);
    }
    __syncthreads();
    slots = cluster_slots[tile];
  }

  if (slots.begin < 0) {
    io.template write_failure<BlockTeam>(item, block.first, block.first + block.count);
  } else {
    write_striped(io.out_log_weights + int64_t{item} * io.num_particles + block.first, block.count,
                  [&](int) { return io.equal_log_weight; });
    write_offspring(io, item, block, slots, weighed.cumulative);
  }
  if (io.log_likelihood && tile == 0 && warp_index() == 0) {
    const WeightSum before = tiles == 1 ? prior.sum(0) : SumOverTiles<WarpTeam>(mailbox.sums[1], tiles).sum();
    if (lane_index() == 0) io.log_likelihood[item] = log_ratio(filter, before, M(params, block.scratch).constant());
  }
}

}  // namespace scifuse::smc::cuda
