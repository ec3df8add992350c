// One step of a model of run-time size, as far as its weights. resample.cuh does the rest.
#pragma once

#include "scifuse/smc/cuda/advance.cuh"
#include "scifuse/smc/cuda/span.cuh"

namespace scifuse::smc::cuda {

// Such a model has too much scratch for shared memory, so each filter's is prepared in the
// workspace. The grid is (filters, blocks that share its parts).
template <Model M>
__global__ void __launch_bounds__(kMostPreparingThreads)
    step_prepare(const __grid_constant__ StepIo<typename M::Real> io,
                 const __grid_constant__ typename M::Params params,
                 const Workspace<typename M::Real> work) {
  await_previous_kernel();
  prepare_all<M, BlockTeam>(params, io.batch, {io.first_item + blockIdx.x, 0, true},
                            work.scratch + blockIdx.x * work.scratch_pitch, blockIdx.y, gridDim.y);
}

// A block for each span. The weights go to the output, even if they are yet to be resampled.
template <Model M>
__global__ void __launch_bounds__(kTileThreads, SpanShape::kBlocks)
    step_spans(const __grid_constant__ StepIo<typename M::Real> io,
               const __grid_constant__ typename M::Params params,
               const __grid_constant__ Workspace<typename M::Real> work) {
  using Real = typename M::Real;
  Digits digits{blockIdx.x};
  const int first = digits.take(ceil_div(io.num_particles, work.span)) * work.span;
  const uint32_t place = digits.rest, item = io.first_item + place;
  const int64_t first_slot = int64_t{item} * io.num_particles;
  await_previous_kernel();
  const M model(params, work.scratch + place * work.scratch_pitch);
  if (io.log_likelihood && first == 0 && BlockTeam::rank() == 0)
    work.totals[2 * place] = model.constant();
  const Stream stream = uniform_stream<Real>(io, item);
  const Span<Real> span{
      Rows<Real>::of(io.particles, io, item),
      nullptr,
      Rows<Real>::of(io.normals, io, item),
      io.resample ? work.states_at(place) : io.out_particles + first_slot * io.state_size,
      stream,
      io.predicts(stream),
      work.span,
      first,
      smaller(work.span, io.num_particles - first)};
  advance_span(model, span, [&](int particle, Real log_likelihood) {
    io.out_log_weights[first_slot + particle] =
        *given_log_weights<Real>(io, item, particle) + log_likelihood;
  });
}

}  // namespace scifuse::smc::cuda
