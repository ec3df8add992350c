// Launches a range of a series. Each type has its own file, so that they build side by side.
#pragma once

#include "runtime/cuda.h"
#include "scifuse/smc/cuda/variants.cuh"
#include "smc/cuda/kernels.cuh"

namespace scifuse::smc {

template <class Real>
const void* series_kernel(const Call<SeriesIo, Real>& call, KernelKind kind, int spread = 1) {
  return find_kernel(call, kind, spread,
                     [&]<class M>() { return cuda::series_kernel_of<M>(kind, spread); });
}

// A compact block has fewer warps for its particles, so it pays only if there are enough filters.
template <class Real>
std::optional<CompactShape> choose_compact(const Call<SeriesIo, Real>& call, int summarised) {
  const SizedModel model =
      call.job.template model<Real>(width_for(call, KernelKind::series_compact));
  const int particles = call.io.num_particles;
  if (!CompactShape::takes(model) || call.io.all_particles ||
      particles > CompactShape::most_particles(model))
    return {};
  const auto shape = CompactShape::of(model, particles, summarised);
  const DeviceProperties& device = call.plan.device;
  const int64_t filters = call.plan.batch.count();
  // It spares a cluster's exchanges. Within one tile, only the lightest states gain.
  const bool pays = particles > (model.bytes() > 4 ? kTile : 3 * kChunk) &&
                    filters >= device.multiprocessors &&
                    filters * shape.warps >= int64_t{12} * device.multiprocessors;
  const bool fits = shape.bytes + CompactShape::kStaticBytes <= device.shared_bytes_per_block;
  return pays && fits ? std::optional(shape) : std::nullopt;
}

template <class Real>
Spreading choose_resident(const Call<SeriesIo, Real>& call, int summarised, int64_t blocks) {
  const DeviceProperties& device = call.plan.device;
  const SizedModel model = call.model();
  const int particles = call.io.num_particles, threads = tile_threads(particles);
  const Spreading usual =
      choose_spread(device, model, kResidentSeries, particles, summarised, blocks);
  if (!model.updates_in_place(blocks > device.multiprocessors ? 1 : usual.spread)) return usual;
  return {1, SharedLayout(model, kResidentInPlace, threads).bytes(threads, summarised)};
}

template <class Real>
void run_on_cuda(const Call<SeriesIo, Real>& call) {
  using scifuse::cuda::launch;
  const auto& [plan, job, device, resources, io, params] = call;
  const scifuse::cuda::Queue queue{device, plan.device, resources.stream};
  const SizedModel model = call.model();
  const int summarised = job.summaries ? job.state_size : 0,
            threads = tile_threads(io.num_particles);
  if (plan.path == Path::resident) {
    const auto packed = PackedShape::of(model, io.num_particles, 2);
    const auto compact = choose_compact(call, summarised);
    for (int64_t begin = 0; begin < plan.batch.count(); begin += plan.filters_at_once) {
      const auto first = static_cast<uint32_t>(begin),
                 filters = static_cast<uint32_t>(
                     smaller(plan.filters_at_once, plan.batch.count() - begin));
      if (model.narrow() && packed.serves()) {
        launch(series_kernel(call, KernelKind::series_packed), queue, packed_grid(packed, filters),
               {&io, params, &first, &filters});
        continue;
      }
      if (compact) {
        launch(series_kernel(call, KernelKind::series_compact), queue,
               {filters, 32 * compact->warps, compact->bytes}, {&io, params, &first});
        continue;
      }
      const int64_t blocks = int64_t{filters} * io.num_tiles;
      const auto [spread, bytes] = choose_resident(call, summarised, blocks);
      launch(series_kernel(call, KernelKind::series_resident, spread), queue,
             {blocks, block_threads(kResidentSeries, spread, threads), bytes, io.num_tiles},
             {&io, params, &first});
    }
    return;
  }
  const Workspace<Real> work = call.workspace();
  const int crews = static_cast<int>(plan.filters_at_once);
  const int bytes = tiled_series_bytes<Real>(plan, job);
  const bool together = plan.blocks_per_filter > 1;
  if (together)
    scifuse::cuda::clear(device, work.arrivals, sizeof(unsigned) * crews * work.kArrivalPitch,
                         resources.stream);
  launch(series_kernel(call, KernelKind::series_tiled), queue,
         {plan.blocks_per_filter, threads, bytes, 1, crews, together}, {&io, params, &work});
}

}  // namespace scifuse::smc
