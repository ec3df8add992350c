// Launches a step, or resampling alone. Each type has its own file, so that they build side by
// side.
#pragma once

#include "scifuse/smc/cuda/resample.cuh"
#include "scifuse/smc/cuda/variants.cuh"
#include "smc/cuda/kernels.cuh"

namespace scifuse::smc {

using scifuse::cuda::launch;
using scifuse::cuda::Queue;

template <class Real>
void launch_placing(const Queue& queue, const StepIo<Real>& io, const Workspace<Real>& work,
                    int64_t filters) {
  const int threads = smaller(round_up(io.num_tiles, 32), kPlacingThreads),
            parts = placing_parts(io.num_tiles, threads);
  launch<cuda::resample_place<Real>>(
      queue, {.blocks = filters, .threads = threads, .rows = parts + (io.log_likelihood ? 1 : 0)},
      io, work);
  if (io.resampling.scheme != Scheme::residual) return;
  launch<cuda::resample_split<Real>>(
      queue, {filters * io.num_tiles, tile_threads(io.num_particles)}, io, work);
  launch<cuda::resample_place_residuals<Real>>(
      queue, {.blocks = filters, .threads = threads, .rows = parts}, io, work);
}

template <class Real>
void launch_filling(const Queue& queue, const StepIo<Real>& io, const Workspace<Real>& work,
                    int64_t filters) {
  const int slots = io.resampling.num_slots;
  launch<cuda::resample_fill<Real>>(
      queue, {filters * ceil_div(slots, kTile), tile_threads(larger(slots, io.num_particles))}, io,
      work);
}

template <class Real>
const void* step_kernel(const Call<StepIo, Real>& call, KernelKind kind, int spread = 1) {
  return find_kernel(call, kind, spread,
                     [&]<class M>() { return cuda::step_kernel_of<M>(kind, spread); });
}

inline Spreading choose_step(const DeviceProperties& device, const SizedModel& model, int particles,
                             int64_t blocks, int cluster) {
  const int bytes = SharedLayout(model, kStepOfOneTile, kTileThreads).bytes(kTileThreads, 0);
  const bool in_threes = model.steps_in_threes(1) && cluster > 1 &&
                         blocks > device.multiprocessors &&
                         blocks_by_memory(device, bytes + kStepStaticBytes) >= 3;
  return in_threes ? Spreading{1, bytes}
                   : choose_spread(device, model, kStep, particles, 0, blocks);
}

template <class Real>
void launch_step(const Queue& queue, const Call<StepIo, Real>& call, StepIo<Real> io,
                 const Workspace<Real>& work, int64_t filters) {
  const int tiles = io.num_tiles, threads = tile_threads(io.num_particles);
  io.launch_filters = static_cast<uint32_t>(filters);
  const SizedModel model = call.model();

  if (const auto packed = PackedShape::of(model, io.num_particles, 1);
      model.narrow() && call.plan.path == Path::resident && packed.serves()) {
    return launch(step_kernel(call, KernelKind::step_packed), queue, packed_grid(packed, filters),
                  {&io, call.params});
  }

  // Blocks take one tile after another, unless they are few or have nothing to prepare. Clusters of
  // wide states do better when the device starts each wherever there is room.
  const bool one_key = !io.streams.rows || io.streams.filters_each == call.plan.batch.count();
  const auto launch_pass = [&](StepPass pass, int blocks_each, int cluster = 1) {
    io.launch_tasks = static_cast<uint32_t>(filters * blocks_each / cluster);
    const auto [spread, bytes] =
        choose_step(queue.properties, model, io.num_particles, filters * tiles, cluster);
    launch(step_kernel(call, KernelKind::step, spread), queue,
           {.blocks = filters * blocks_each,
            .threads = block_threads(kStep, spread, threads),
            .shared_bytes = bytes,
            .cluster = cluster,
            .persistent = one_key && (model.narrow() ? spread == 1 : cluster == 1)},
           {&io, call.params, &work, &pass});
  };

  if (!io.resample) return launch_pass(StepPass::weighted, tiles);
  if (call.plan.path == Path::resident) return launch_pass(StepPass::whole, tiles, tiles);
  launch_pass(StepPass::sums, tiles);
  launch_placing(queue, io, work, filters);

  launch_pass(StepPass::offspring, tiles + helpers_for(io.num_particles));
}

template <class Real>
void launch_spans(const Queue& queue, const Call<StepIo, Real>& call, const StepIo<Real>& io,
                  const Workspace<Real>& work, int64_t filters) {
  const int team =
      std::clamp(round_up(call.model().scratch_size / 16, 32), 64, kMostPreparingThreads);
  launch(step_kernel(call, KernelKind::step_prepare), queue,
         {.blocks = filters, .threads = team, .rows = LinearGaussianParams::kParts},
         {&io, call.params, &work});
  const SpanShape span = span_of<Real>(call.plan, call.job);
  launch(step_kernel(call, KernelKind::step_spans), queue,
         {filters * ceil_div(io.num_particles, span.rows), kTileThreads, span.bytes},
         {&io, call.params, &work});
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
    if (plan.model_width > 0) {
      launch_step(queue, call, io, work, filters);
      continue;
    }
    if (io.out_particles) launch_spans(queue, call, io, work, filters);
    if (!io.resample) continue;
    launch<cuda::resample_sum<Real>>(queue,
                                     {.blocks = filters * io.num_tiles,
                                      .threads = tile_threads(io.num_particles),
                                      .rows = io.out_particles && io.log_likelihood ? 2 : 1},
                                     io, work);
    launch_placing(queue, io, work, filters);
    launch_filling(queue, io, work, filters);
  }
}

}  // namespace scifuse::smc
