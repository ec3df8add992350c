// The first pass of a step whose tiles spread over the device: a block predicts and weights one
// tile, and publishes it in the workspace. resample.cuh has the other passes.
#pragma once

#include "scifuse/smc/cuda/step_tile.cuh"

namespace scifuse::smc::cuda {

// A model of run-time size has too much scratch for shared memory: a block prepares each filter's
// in the workspace beforehand.
template <Model M>
__global__ void step_prepare(const __grid_constant__ StepIo<typename M::Real> io,
                             const __grid_constant__ typename M::Params params, const Workspace<typename M::Real> work) {
  await_previous_kernel();
  prepare_all<M, BlockTeam>(params, io.batch, {io.first_item + blockIdx.x, 0, true}, work.scratch + blockIdx.x * work.scratch_pitch);
}

template <Model M>
__global__ void __launch_bounds__(kTileThreads, tiles_per_multiprocessor<M>())
    step_tiled(const __grid_constant__ StepIo<typename M::Real> io, const __grid_constant__ typename M::Params params,
               const Workspace<typename M::Real> work) {
  using Real = typename M::Real;
  __shared__ TileReduction<Real> prior, posterior;

  const uint32_t place = blockIdx.x / io.num_tiles, item = io.first_item + place;
  const int tile = static_cast<int>(blockIdx.x - place * io.num_tiles);
  const int64_t first = int64_t{item} * io.num_particles;
  Block<M> block(params, kTiledStep);
  block.take_tile(io, tile);
  Real* const states = io.resample ? work.states_at(place) : io.out_particles + first * io.state_size;
  const Real* scratch = Block<M>::kInShared ? block.scratch : work.scratch + place * work.scratch_pitch;
  posterior.open();
  predict_tile<M, Real>(io, params, item, block, scratch, states, prior, [](const Stream&) {});
  if constexpr (Block<M>::kInShared) block.write_states(states, io.state_size);
  if (!io.resample) return block.write_log_weights(io.out_log_weights + first);

  const WeighedTile<Real> weighed = weigh(posterior, own_items(block.log_weights));
  const Weights weights = work.weights(io, place);
  publish(weights, tile, weighed.cumulative, weighed.sum);
  if (io.log_likelihood && BlockTeam::rank() == 0) {
    weights.sums[io.num_tiles + tile] = prior.sum(0);
    if (tile == 0) work.totals[2 * place] = M(params, scratch).constant();
  }
}

}  // namespace scifuse::smc::cuda
