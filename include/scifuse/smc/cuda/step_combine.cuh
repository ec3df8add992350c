// The tiled step's second pass: a block adds up one filter's tile sums, gives each tile its slots,
// and completes the log-likelihood.
#pragma once

#include "scifuse/smc/cuda/block.cuh"
#include "scifuse/smc/step.h"

namespace scifuse::smc::cuda {

inline constexpr int kCombineThreads = 1024;

template <class Real>
__global__ void __launch_bounds__(kCombineThreads)
    step_combine(const __grid_constant__ StepIo<Real> io, const StepWorkspace<Real> work) {
  __shared__ BlockMax<double, kCombineThreads / 32> posterior_peak, prior_peak;
  __shared__ BlockScan<Limbs, kCombineThreads / 32> posterior_sum, prior_sum;

  const int tiles = io.num_tiles(), share = ceil_div(tiles, BlockTeam::size());
  const int begin = BlockTeam::rank() * share, end = smaller(begin + share, tiles);
  const int64_t item = io.first_item + blockIdx.x;
  const TileSums* sums = work.sums + int64_t{blockIdx.x} * tiles;
  await_previous_kernel();
  const double uniform = io.resampling_draw(item);

  TileSums filter{{-infinity<double>(), 0}, {-infinity<double>(), 0}};
#pragma unroll 4
  for (int tile = begin; tile < end; ++tile) {
    filter.posterior.exponent = larger(filter.posterior.exponent, sums[tile].posterior.exponent);
    filter.prior.exponent = larger(filter.prior.exponent, sums[tile].prior.exponent);
  }
  posterior_peak.offer(filter.posterior.exponent);
  prior_peak.offer(filter.prior.exponent);
  __syncthreads();
  filter.posterior.exponent = posterior_peak.result();
  filter.prior.exponent = prior_peak.result();

  Limbs own, own_prior;
  for (int tile = begin; tile < end; ++tile) {
    own = own + Limbs::of(sums[tile].posterior, filter.posterior.exponent);
    if (io.log_likelihood) own_prior = own_prior + Limbs::of(sums[tile].prior, filter.prior.exponent);
  }
  const Limbs in_warp = posterior_sum.offer(own);
  if (io.log_likelihood) prior_sum.offer(own_prior);
  __syncthreads();
  const Scanned<Limbs> scanned = posterior_sum.result(in_warp);
  filter.posterior.total = scanned.total.value();

  const Systematic scheme(filter.posterior, io.num_particles, uniform);
  Limbs before = scanned.through - own;
  for (int tile = begin; tile < end; ++tile) {
    const Limbs through = before + Limbs::of(sums[tile].posterior, filter.posterior.exponent);
    TileSlots slots = scheme.slots(sums[tile].posterior, before.value(), through.value());
    if (!filter.posterior.usable()) slots.begin = -1;
    work.slots[int64_t{blockIdx.x} * tiles + tile] = slots;
    before = through;
  }

  if (io.log_likelihood && warp_index() == 0) {
    filter.prior.total = prior_sum.result({}).total.value();
    if (lane_index() == 0) io.log_likelihood[item] += log_ratio(filter.posterior, filter.prior);
  }
}

}  // namespace scifuse::smc::cuda
