// What the plan, the CPU loops and the CUDA launchers have in common.
#pragma once

#include "runtime/arena.h"
#include "scifuse/smc.h"
#include "scifuse/smc/cuda/shape.h"
#include "scifuse/smc/custom_params.h"
#include "scifuse/smc/linear_gaussian.h"

namespace scifuse::smc {

// Calls body.template operator()<M>() with the built-in model of that width.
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

template <class Body>
auto with_real(DType type, Body body) {
  return type == DType::float32 ? body.template operator()<float>()
                                : body.template operator()<double>();
}

inline constexpr int64_t kMostBlocks = int64_t{1} << 30;  // in one launch

// How many blocks of this much shared memory a multiprocessor has room for.
inline int blocks_by_memory(const DeviceProperties& device, int bytes) {
  constexpr int kReserved = 1024;  // by CUDA, for each block
  return (device.shared_bytes_per_block + kReserved) / (bytes + kReserved);
}

// What sets the size of the workspace. Resampling alone has a state of size 0.
struct Job {
  int state_size = 0;
  int observation_size = 0;
  Scheme scheme = Scheme::systematic;
  bool series = false;
  bool summaries = false;
  const CustomModelArgs* custom = nullptr;

  LinearGaussianParams sizes() const {
    return {.state_size = state_size, .observation_size = observation_size};
  }

  template <class Real>
  SizedModel model(int width) const {
    if (custom) return {{width, sizeof(Real), custom->heavy}, custom->scratch_size};
    return with_model<Real>(
        width, [&]<class M>() { return SizedModel{shape_of<M>(), M::scratch_size(sizes())}; });
  }
};

Job job_of(const StepArgs& args);
Job job_of(const ResampleArgs& args);
Job job_of(const FilterArgs& args);

// For a model of run-time size, on a GPU.
template <class Real>
SpanShape span_of(const Plan& plan, const Job& job) {
  if (plan.model_width > 0 || job.state_size == 0) return {};
  return job.custom ? SpanShape::streamed(sizeof(Real), plan.num_particles)
                    : SpanShape::held(job.state_size, sizeof(Real), plan.num_particles);
}

template <class Real>
int tiled_series_bytes(const Plan& plan, const Job& job) {
  const int threads = tile_threads(plan.num_particles);
  const SharedLayout layout(job.model<Real>(plan.model_width), kTiledSeries, threads);
  return larger(layout.bytes(threads, job.summaries ? job.state_size : 0),
                span_of<Real>(plan, job).bytes);
}

// On the CPU's resident path each thread has a workspace of its own, so they share no cache line.
inline int64_t workspaces(const Plan& plan) {
  return !plan.device.is_cuda() && plan.path == Path::resident ? plan.filters_at_once : 1;
}

// Such a thread takes filters of few particles many at a time (cpu/packed.h).
inline constexpr int kPackedFilters = 32, kPackedParticles = 12;

template <class Real>
bool is_packed(const Plan& plan, const Job& job) {
  if (plan.device.is_cuda() || plan.path != Path::resident || plan.num_particles > kPackedParticles)
    return false;
  // Each place prepares the model for itself. A round saves the time of about this many numbers.
  constexpr int kSavedByRound = 48;
  const int64_t rounds = larger(job.model<Real>(plan.model_width).scratch_size / kSavedByRound, 1);
  return plan.batch.count() >= rounds * kPackedFilters * plan.filters_at_once;
}

template <class Real>
Workspace<Real> lay_out(Arena& arena, const Plan& plan, const Job& job) {
  const bool cuda = plan.device.is_cuda(), wide = plan.model_width == 0;
  Workspace<Real> work{};
  if (cuda && plan.path == Path::resident) return work;
  const int64_t places = is_packed<Real>(plan, job) ? kPackedFilters
                                                    : plan.filters_at_once / workspaces(plan),
                tiles = ceil_div(plan.num_particles, kTile);
  if (wide || !cuda)
    work.scratch_pitch = round_up(job.model<Real>(plan.model_width).scratch_size, 32);
  work.particle_pitch =
      round_up(plan.num_particles, cuda ? kItems * tile_threads(plan.num_particles) : kPadding);
  work.state_pitch = cuda || wide ? job.state_size : plan.model_width;
  work.sets = (job.series ? 2 : 1) + (job.scheme == Scheme::residual ? 2 : 0);
  work.state_sets = job.series && !cuda ? 2 : 1;

  // A GPU's step predicts a state that fits its registers again rather than store it.
  const bool repeats = cuda && !wide && !job.series;
  const int64_t particles = repeats ? 0 : places * work.particle_pitch;
  work.scratch = arena.take<Real>(places * work.scratch_pitch);
  work.states = arena.take<Real>(particles * work.state_sets * work.state_pitch);
  work.log_weights = arena.take<Real>(job.series && !cuda ? particles : 0);
  work.ledgers = arena.take<Ledger<Real>>(job.series && !cuda ? places : 0);
  work.cumulative = arena.take<double>(particles * work.sets);
  work.sums = arena.take<WeightSum>(places * work.sets * 2 * tiles);
  work.slots = arena.take<TileSlots>(places * work.sets * tiles);
  work.moments = arena.take<TileMoments>(job.summaries ? places * 2 * job.state_size * tiles : 0);
  work.totals = arena.take<WeightSum>(places * 2);
  work.arrivals = arena.take<unsigned>(job.series && cuda ? places * work.kArrivalPitch : 0);
  work.ancestors = arena.take<int32_t>(job.series && cuda && wide ? particles : 0);
  work.span = span_of<Real>(plan, job).rows;
  return work;
}

// `IoType` is a StepIo or a SeriesIo.
template <template <class> class IoType, class Real>
struct Call {
  const Plan& plan;
  Job job;
  Device device;
  const Resources& resources;
  IoType<Real> io{};
  const void* params = nullptr;  // the model's: LinearGaussianParams or CustomParams

  SizedModel model() const { return job.model<Real>(plan.model_width); }

  Workspace<Real> workspace(int index = 0) const {
    const std::size_t bytes = plan.workspace_bytes / workspaces(plan);
    Arena arena(static_cast<std::byte*>(resources.workspace) + index * bytes);
    return lay_out<Real>(arena, plan, job);
  }
};

template <Isa, class Real>
void run_on_cpu(const Call<StepIo, Real>& call);
template <Isa, class Real>
void run_on_cpu(const Call<SeriesIo, Real>& call);

template <class Real>
void run_on_cuda(const Call<StepIo, Real>& call);
template <class Real>
void run_on_cuda(const Call<SeriesIo, Real>& call);

}  // namespace scifuse::smc
