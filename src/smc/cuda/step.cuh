// Launches the step. It is instantiated in one file for each type, which then build side by side.
#pragma once

#include "runtime/cuda.h"
#include "runtime/launch.h"
#include "scifuse/smc/cuda/step_combine.cuh"
#include "scifuse/smc/cuda/step_gather.cuh"
#include "scifuse/smc/cuda/step_resident.cuh"
#include "scifuse/smc/cuda/step_weigh.cuh"
#include "smc/step.h"

namespace scifuse::smc {

template <class Model, class Real>
void launch_round(const scifuse::cuda::Queue& queue, const StepCall<Real>& call, int64_t filters) {
  using scifuse::cuda::launch;
  const auto& [plan, io, params, work] = call;
  const int tiles = io.num_tiles(), threads = tile_threads(io.num_particles);
  const int shared_bytes = tile_bytes<Model>(params, threads);
  if constexpr (Model::kWidth == 0) {
    launch<cuda::step_prepare<Model>>(queue, {filters, kTileThreads}, io, params, work);
  } else if (plan.path == StepPath::resident) {
    return launch<cuda::step_resident<Model>>(
        queue, {filters * tiles, threads, shared_bytes + window_bytes(threads), tiles}, io, params);
  }
  launch<cuda::step_weigh<Model>>(queue, {filters * tiles, threads, shared_bytes}, io, params, work);
  launch<cuda::step_combine<Real>>(
      queue, {filters, smaller(round_up(tiles, 32), cuda::kCombineThreads)}, io, work);
  launch<cuda::step_gather<Real>>(
      queue, {filters * (tiles + cuda::gather_helpers(io.num_particles)), threads}, io, work);
}

template <class Real>
void run_on_cuda(StepCall<Real> call, Device device, void* stream) {
  const scifuse::cuda::DeviceGuard guard(device);
  const StepPlan& plan = call.plan;
  with_model<Real>(plan.model_width, [&]<class Model>() {
    for (int64_t first = 0; first < plan.batch.count(); first += plan.filters_at_once) {
      call.io.first_item = first;
      launch_round<Model>({device, plan.device, stream}, call,
                          smaller(plan.filters_at_once, plan.batch.count() - first));
    }
  });
}

}  // namespace scifuse::smc
