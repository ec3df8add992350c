// What both of the step's paths do with a tile first: load it, predict it and weight it.
#pragma once

#include "scifuse/smc/cuda/advance.cuh"
#include "scifuse/smc/cuda/weigh.cuh"

namespace scifuse::smc::cuda {

// Leaves the posterior log-weights in the block, and the states there too or, for a model of
// run-time size, in `to`. If the likelihood is wanted, `prior` has its sum after the next barrier.
// while_loading() runs in every thread before the first barrier.
template <class M, class Real, class WhileLoading>
__device__ void predict_tile(const StepIo<Real>& io, const typename M::Params& params, uint32_t item,
                             const Block<M>& block, const Real* scratch, Real* to, TileReduction<Real>& prior,
                             WhileLoading while_loading) {
  const auto particles = Rows<Real>::of(io.particles, io, item), normals = Rows<Real>::of(io.normals, io, item);
  const auto particle = [&](int row) { return block.particle(row); };
  prior.open();
  await_previous_kernel();
  const auto log_weights = load_log_weights(io, item, block.first, block.count);
  if constexpr (Block<M>::kInShared) block.states.stage(particles, particle);
  if (io.normals.data) {
    constexpr int kRowsPerSector = larger<int>(64 / (sizeof(Real) * larger(M::kWidth, 1)), 1);
    SCIFUSE_UNROLL
    for (int k = 0; k < kChunk; k += 32 * kRowsPerSector) {
      prefetch_to_l2(normals.at(particle(chunk_start() + k + lane_index() * kRowsPerSector), 0));
    }
  }
  const Stream stream = uniform_stream(io, item);
  if constexpr (Block<M>::kInShared) block.prepare(params, io.batch, {item, 0, true});
  while_loading(stream);
  own_items(block.log_weights) = log_weights;
  if (io.log_likelihood) prior.offer_peak(log_weights);
  await_copies();
  __syncthreads();

  if (io.log_likelihood) prior.offer_sum(prior.scale(), log_weights, false);
  const M model(params, scratch);
  const auto given = [&](int row) { return block.log_weights[row]; };
  if constexpr (Block<M>::kInShared) {
    block.advance(model, io.predict, stream, &normals, block.states, block.states, [](int row) { return row; }, given);
  } else {
    const auto own = Rows<Real>::dense(to + int64_t{block.first} * io.state_size, io.state_size);
    block.advance(model, io.predict, stream, &normals, particles, own, particle, given);
  }
}

}  // namespace scifuse::smc::cuda
