// Launches a range of a series. Each type has its own file, so that they build side by side.
#pragma once

#include "runtime/launch.h"
#include "scifuse/smc/cuda/packed.cuh"
#include "scifuse/smc/cuda/series_resident.cuh"
#include "scifuse/smc/cuda/series_tiled.cuh"
#include "smc/call.h"
#include "smc/cuda/packed_grid.h"

namespace scifuse::smc {

template <class M, class Real>
void launch_series(const Call<SeriesIo, Real>& call) {
  using scifuse::cuda::launch;
  const auto& [plan, job, device, resources, io, params] = call;
  const scifuse::cuda::Queue queue{device, plan.device, resources.stream};
  const int summarised = job.summaries ? job.state_size : 0,
            threads = tile_threads(io.num_particles);
  if constexpr (M::kWidth > 0) {
    if (plan.path == Path::resident) {
      for (int64_t first = 0; first < plan.batch.count(); first += plan.filters_at_once) {
        const int64_t filters = smaller(plan.filters_at_once, plan.batch.count() - first),
                      blocks = filters * io.num_tiles;
        if constexpr (kNarrow<M>) {
          if (const auto packed = PackedShape::of<M>(params, io.num_particles, 2);
              packed.serves()) {
            launch<cuda::series_packed<M>>(queue, packed_grid(packed, filters), io, params,
                                           static_cast<uint32_t>(first),
                                           static_cast<uint32_t>(filters));
            continue;
          }
        }
        with_spread<M>(plan.device, params, kResidentSeries, io.num_particles, summarised, blocks,
                       [&]<int Spread>(int bytes) {
                         launch<cuda::series_resident<M, Spread>>(
                             queue,
                             {blocks, block_threads(kResidentSeries, Spread, threads), bytes,
                              call.io.num_tiles},
                             call.io, call.params, static_cast<uint32_t>(first));
                       });
      }
      return;
    }
  }
  const Workspace<Real> work = call.workspace();
  const int crews = static_cast<int>(plan.filters_at_once);
  const int bytes = SharedLayout<M>(params, kTiledSeries, threads).bytes(threads, summarised);
  const bool together = plan.blocks_per_filter > 1;
  if (together) {
    scifuse::cuda::check(
        cudaMemsetAsync(work.arrivals, 0, sizeof(unsigned) * crews * work.kArrivalPitch,
                        static_cast<cudaStream_t>(resources.stream)),
        "clear memory");
  }
  launch<cuda::series_tiled<M>>(queue, {plan.blocks_per_filter, threads, bytes, 1, crews, together},
                                io, params, work);
}

template <class Real>
void run_on_cuda(const Call<SeriesIo, Real>& call) {
  with_model<Real>(call.plan.model_width, [&]<class M>() { launch_series<M>(call); });
}

}  // namespace scifuse::smc
