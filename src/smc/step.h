// What the plan, the CPU loops and the CUDA launcher of the step have in common.
#pragma once

#include "runtime/arena.h"
#include "scifuse/smc.h"
#include "scifuse/smc/cuda/shape.h"
#include "scifuse/smc/linear_gaussian.h"

namespace scifuse::smc {

// Calls body.template operator()<Model>() with the built-in model of that width.
template <class Real, class Body>
auto with_model(int width, Body body) {
  switch (width) {
    case 2:
      return body.template operator()<LinearGaussian<Real, 2>>();
    case 4:
      return body.template operator()<LinearGaussian<Real, 4>>();
    case 8:
      return body.template operator()<LinearGaussian<Real, 8>>();
    case 16:
      return body.template operator()<LinearGaussian<Real, 16>>();
    default:
      return body.template operator()<LinearGaussian<Real, 0>>();
  }
}

template <class Real>
int scratch_size(int width, const LinearGaussianParams& params) {
  return with_model<Real>(width, [&]<class Model>() { return Model::scratch_size(params); });
}

template <class Real>
StepWorkspace<Real> lay_out(Arena& arena, const StepPlan& plan, const LinearGaussianParams& params,
                            int num_particles) {
  const bool cuda = plan.device.compute_capability > 0, wide = plan.model_width == 0;
  StepWorkspace<Real> work{};
  if (cuda && plan.path == StepPath::resident) return work;
  const int64_t filters = plan.filters_at_once, tiles = filters * ceil_div(num_particles, kTile);
  // Whole cache lines, so that threads do not share them.
  work.scratch_pitch = cuda && !wide ? 0 : round_up(scratch_size<Real>(plan.model_width, params), 32);
  work.particle_pitch = cuda ? tiles / filters * kItems * tile_threads(num_particles)
                             : round_up(num_particles, 16);
  work.state_pitch = cuda || wide ? params.state_size : plan.model_width;
  const int64_t particles = filters * work.particle_pitch;
  work.scratch = arena.take<Real>(filters * work.scratch_pitch);
  work.predicted = arena.take<Real>(particles * work.state_pitch);
  work.posterior = arena.take<Real>(cuda ? particles : 0);
  work.peaks = arena.take<Real>(cuda ? tiles : 0);
  work.weights = arena.take<double>(cuda ? 0 : particles);
  work.sums = arena.take<TileSums>(tiles);
  work.slots = arena.take<TileSlots>(tiles);
  return work;
}

template <class Real>
struct StepCall {
  const StepPlan& plan;
  StepIo<Real> io;
  LinearGaussianParams params;
  StepWorkspace<Real> work;
};

template <Isa, class Real>
void run_on_cpu(const StepCall<Real>& call);

template <class Real>
void run_on_cuda(StepCall<Real> call, Device device, void* stream);

}  // namespace scifuse::smc
