// The tiled step's first pass: a block predicts and weights one tile, and leaves its states,
// log-weights and sums in the workspace.
#pragma once

#include "scifuse/smc/cuda/weigh.cuh"

namespace scifuse::smc::cuda {

// A model of run-time size has too much scratch for shared memory: a block prepares each filter's
// in the workspace beforehand.
template <StepModel Model>
__global__ void step_prepare(const __grid_constant__ StepIo<typename Model::Real> io,
                             const __grid_constant__ typename Model::Params params,
                             const StepWorkspace<typename Model::Real> work) {
  await_previous_kernel();
  Model::prepare(params, io.batch, io.first_item + blockIdx.x,
                 work.scratch + blockIdx.x * work.scratch_pitch, BlockTeam{});
}

template <StepModel Model>
__global__ void __launch_bounds__(kTileThreads, blocks_per_multiprocessor<Model>())
    step_weigh(const __grid_constant__ StepIo<typename Model::Real> io,
               const __grid_constant__ typename Model::Params params,
               const StepWorkspace<typename Model::Real> work) {
  using Real = typename Model::Real;
  extern __shared__ __align__(16) unsigned char dynamic_shared[];
  __shared__ TileCollectives<Real> collectives;

  const int tile = static_cast<int>(blockIdx.x % io.num_tiles());
  const int64_t filter = blockIdx.x / io.num_tiles(), item = io.first_item + filter;
  const int64_t first = filter * work.particle_pitch + tile * kTile;
  const TileMemory<Model> memory(dynamic_shared);
  Real* const states = work.predicted + first * work.state_pitch;

  await_previous_kernel();
  stage_tile(io, item, tile, memory);
  Real* const scratch =
      Model::kWidth > 0 ? memory.scratch : work.scratch + filter * work.scratch_pitch;
  if constexpr (Model::kWidth > 0) Model::prepare(params, io.batch, item, scratch, BlockTeam{});

  const Model model(params, scratch);
  const WeighedTile<Real> weighed = weigh_tile(
      io, item, tile, model, memory, {states, work.state_pitch, io.state_size}, collectives);

  if constexpr (Model::kWidth > 0) memory.states.copy_out(states, io.tile_size(tile), io.state_size);
  using Mine = Vector<Real, kItems>;
  reinterpret_cast<Mine*>(work.posterior + first)[threadIdx.x] =
      reinterpret_cast<const Mine*>(memory.posterior)[threadIdx.x];
  if (BlockTeam::rank() == 0) {
    work.sums[blockIdx.x] = weighed.sums;
    work.peaks[blockIdx.x] = weighed.peak;
    if (io.log_likelihood && tile == 0) io.log_likelihood[item] = model.log_constant();
  }
}

}  // namespace scifuse::smc::cuda
