// A range of a series, for a filter that fits one block's shared memory and resamples systematically.
// Each step gathers from one buffer of states and predicts into the other. It has three barriers:
// after the peaks, after the sums, and after the marks, which also covers the next step's parameters.
// A filter of several tiles needs a fourth, to place them.
#pragma once

#include "scifuse/smc/cuda/advance.cuh"
#include "scifuse/smc/cuda/ancestors.cuh"
#include "scifuse/smc/cuda/summarise.cuh"

namespace scifuse::smc::cuda {

template <Model M>
__global__ void __launch_bounds__(kTileThreads * tiles_per_multiprocessor<M>(), 1)
    series_resident(const __grid_constant__ SeriesIo<typename M::Real> io, const __grid_constant__ typename M::Params params) {
  using Real = typename M::Real;
  constexpr int kTiles = tiles_per_multiprocessor<M>();
  __shared__ TileReduction<Real, kTiles> reduction;
  __shared__ WeightSum sums[2][kTiles], totals[2];
  __shared__ TileSlots tile_slots[kTiles];
  __shared__ Ledger<Real> ledger;
  __shared__ double offsets[32];  // drawn for 32 steps at a time
  __shared__ int heaviest[kTiles];

  const uint32_t item = blockIdx.y * gridDim.x + blockIdx.x;
  if (item >= io.filters) return;
  const int tiles = io.num_tiles, P = io.num_particles, D = io.state_size;
  Block<M> block(params, kResidentSeries);
  block.count = P;
  const Summary<Real, kTiles> summary{heaviest, block.moments, D};
  const M model(params, block.scratch);
  reduction.open();
  await_previous_kernel();
  block.states.stage(Rows<Real>::of(io.particles, io, item), [&](int row) { return block.particle(row); });
  own_items(block.log_weights) = load_log_weights(io, item, 0, P);
  Stream stream = uniform_stream(io, item);
  --stream.time;
  if (BlockTeam::rank() == 0) ledger.open(io, item);
  await_copies();

  for (int step = -1;;) {
    const bool summarise = io.mean && step >= 0, last = step + 1 == io.steps;
    if (warp_index() == 0 && (step + 1) % 32 == 0) {
      offsets[lane_index()] = io.resampling.offset(io.batch, item, {stream.key, stream.time + lane_index(), stream.filter});
    }
    own_items(block.marks) = {};
    if (summarise) summary.reset();
    const auto log_weights = own_items(block.log_weights);
    const WeighedTile<Real> weighed = weigh(reduction, log_weights, io.needs_squares, [&](const TileScale<Real>& scale) {
      if (summarise) summary.nominate(scale, log_weights);
    });

    WeightSum sum = weighed.sum, squares{};
    const double offset = offsets[(step + 1) % 32U];
    TileSlots slots;
    if (tiles == 1) {
      if (io.needs_squares) squares = reduction.squares(weighed.scale, 0);
      slots = Positions(sum, P, offset).of_only_tile();
    } else {
      if (warp_index() < (io.needs_squares ? 2 : 1)) {
        const int tile = lane_index(), which = warp_index();
        if (tile < tiles) sums[which][tile] = which == 0 ? reduction.sum(tile) : reduction.squares(reduction.scale(tile), tile);
        const WeightSum total = which == 0 ? Weights{nullptr, sums[0], tile_slots, P}.place<WarpTeam>(P, offset) : SumOverTiles<WarpTeam>(sums[1], tiles).sum();
        if (lane_index() == 0) totals[which] = total;
      }
      __syncthreads();
      sum = totals[0];
      if (io.needs_squares) squares = totals[1];
      slots = tile_slots[reduction.own_tile()];
    }
    if (BlockTeam::rank() == 0) ledger.record(io, item, step, sum, squares);
    if (!sum.usable()) {
      __syncthreads();
      return io.template write_failure<BlockTeam>(item, step, 0, P);
    }

    const bool resample = io.resamples(step, sum, squares);
    if (summarise) summary.template sum<smaller(M::kWidth, 4)>(weighed.scale, block.log_weights, block.states);
    if (!last) {
      block.prepare(params, io.batch, {item, io.first_step + step + 1, step < 0});
      if (resample) mark_offspring(block.marks, 0, slots.begin, slots.end, slots, weighed.cumulative, BlockTeam::rank() * kItems);
    }
    __syncthreads();

    if (summarise && warp_index() == (warp_count() > 1 ? 1 : 0) && lane_index() < D) {
      const auto of = [&](int tile) { return summary.of(tile, lane_index()); };
      io.write_moments(item, step, lane_index(), merge_moments<SoloTeam>(sum, sums[0], tiles, of));
    }
    if (last) break;
    if (resample) {
      fill_gaps(block.marks + chunk_start());
    } else {
      keep_particles(block.marks, 0, P);
    }

    ++step;
    ++stream.time;
    if (BlockTeam::rank() == 0) ledger.constant = model.constant();
    const Real shift = io.shift(sum);
    const auto ancestor = [&](int row) { return block.marks[row]; };
    const auto previous = block.states;
    block.states = block.other_states;
    block.other_states = previous;
    block.advance(model, io.predict || step > 0, stream, nullptr, previous, block.states, ancestor,
                  [&](int row) { return resample ? io.equal_log_weight : block.log_weights[row] - shift; });
    if (io.all_particles) {
      const int64_t first = io.row(item, step) * P;
      block.write_states(io.all_particles + first * D, D);
      block.write_log_weights(io.all_log_weights + first);
      write_striped(io.all_ancestors + first, P, ancestor);
      __syncwarp();
    }
  }
  block.write_states(io.out_particles + int64_t{item} * P * D, D);
  block.write_log_weights(io.out_log_weights + int64_t{item} * P);
}

}  // namespace scifuse::smc::cuda
