// Launches a step, or resampling alone. Each type has its own file, so that they build side by side.
#pragma once

#include "runtime/launch.h"
#include "scifuse/smc/cuda/resample.cuh"
#include "scifuse/smc/cuda/step_resident.cuh"
#include "scifuse/smc/cuda/step_tiled.cuh"
#include "smc/call.h"

namespace scifuse::smc {

using scifuse::cuda::launch;
using scifuse::cuda::Queue;

template <class Real>
void launch_resampling(const Queue& queue, const StepIo<Real>& io, const Workspace<Real>& work, int64_t filters) {
  const int threads = tile_threads(io.num_particles), num_slots = io.resampling.num_slots;
  const scifuse::cuda::Grid tiles{filters * io.num_tiles, threads}, each{filters, smaller(round_up(io.num_tiles, 32), cuda::kPlacingThreads)};
  if (!io.out_particles) launch<cuda::resample_sum<Real>>(queue, tiles, io, work);
  launch<cuda::resample_place<Real>>(queue, each, io, work);
  if (io.resampling.scheme == Scheme::residual) {
    launch<cuda::resample_split<Real>>(queue, tiles, io, work);
    launch<cuda::resample_place_residuals<Real>>(queue, each, io, work);
  }
  launch<cuda::resample_fill<Real>>(queue, {filters * ceil_div(num_slots, kTile), larger(threads, tile_threads(num_slots))}, io, work);
}

// Returns whether the particles have been resampled too.
template <class M, class Real>
bool launch_prediction(const Queue& queue, const Call<StepIo, Real>& call, const StepIo<Real>& io, const Workspace<Real>& work, int64_t filters) {
  const int tiles = io.num_tiles, threads = tile_threads(io.num_particles);
  const auto bytes = [&](Holding holding) { return SharedLayout<M>(call.params, holding, threads).bytes(threads, 0); };
  if constexpr (M::kWidth == 0) {
    launch<cuda::step_prepare<M>>(queue, {filters, kTileThreads}, io, call.params, work);
  } else if (call.plan.path == Path::resident && io.resample) {
    launch<cuda::step_resident<M>>(queue, {filters * tiles, threads, bytes(kResidentStep), tiles}, io, call.params);
    return true;
  }
  launch<cuda::step_tiled<M>>(queue, {filters * tiles, threads, bytes(kTiledStep)}, io, call.params, work);
  return false;
}

template <class Real>
void run_on_cuda(const Call<StepIo, Real>& call) {
  const Plan& plan = call.plan;
  const Queue queue{call.device, plan.device, call.resources.stream};
  const Workspace<Real> work = call.workspace();
  StepIo<Real> io = call.io;
  const bool needs_places = io.resample || plan.model_width == 0;
  const int64_t at_once = needs_places ? plan.filters_at_once : kMostBlocks / io.num_tiles;
  for (int64_t first = 0; first < plan.batch.count(); first += at_once) {
    const int64_t filters = smaller(at_once, plan.batch.count() - first);
    io.first_item = static_cast<uint32_t>(first);
    const bool done = io.out_particles && with_model<Real>(plan.model_width, [&]<class M>() { return launch_prediction<M>(queue, call, io, work, filters); });
    if (io.resample && !done) launch_resampling(queue, io, work, filters);
  }
}

}  // namespace scifuse::smc
