// Shares the step's tiles among the CPU's threads.
#include "runtime/isa.h"
#include "runtime/threads.h"
#include "scifuse/smc/cpu/offspring.h"
#include "scifuse/smc/cpu/weigh.h"
#include "smc/step.h"

namespace scifuse::smc {
namespace {

// Particles in a task: more make claiming it cheaper, fewer balance the threads better.
constexpr int kTaskParticles = 2 * kTile;

// `filter` is a place in the workspace, and `item` a filter of the batch.
template <class Model, class Real = typename Model::Real>
struct Stages {
  const StepIo<Real>& io;
  const LinearGaussianParams& params;
  const StepWorkspace<Real>& work;

  Real* scratch(int64_t filter) const { return work.scratch + filter * work.scratch_pitch; }

  void prepare(int64_t filter, int64_t item) const {
    Model::prepare(params, io.batch, item, scratch(filter), SoloTeam{});
  }
  void weigh(int64_t filter, int64_t item, int tile) const {
    cpu::weigh_tile<Model, CompiledArch>(io, params, work, filter, item, tile);
  }
  void combine(int64_t filter, int64_t item) const {
    const double log_ratio = cpu::combine_tiles(io, work, filter, item);
    if (!io.log_likelihood) return;
    io.log_likelihood[item] = log_ratio + Model(params, scratch(filter)).log_constant();
  }
  void resample(int64_t filter, int64_t item, int begin, int end) const {
    cpu::write_offspring<Model::kWidth, CompiledArch>(io, work, filter, item, begin, end);
  }
};

template <class Model>
void run_resident(const Stages<Model>& stages, const StepPlan& plan) {
  const int num_particles = stages.io.num_particles;
  const int64_t filters = plan.batch.count(), share = larger(kTile / (num_particles + 64), 1);
  const auto threads = static_cast<int>(plan.filters_at_once);
  parallel_for(ceil_div(filters, share), threads, [&](int64_t task, int thread) {
    for (int64_t item = task * share; item < smaller((task + 1) * share, filters); ++item) {
      stages.prepare(thread, item);
      for (int tile = 0; tile < stages.io.num_tiles(); ++tile) stages.weigh(thread, item, tile);
      stages.combine(thread, item);
      stages.resample(thread, item, 0, num_particles);
    }
  });
}

template <class Model>
void run_tiled(const Stages<Model>& stages, const StepPlan& plan) {
  const int num_particles = stages.io.num_particles, tiles = stages.io.num_tiles();
  const int spans = ceil_div(num_particles, kTaskParticles), threads = plan.device.threads;
  for (int64_t first = 0; first < plan.batch.count(); first += plan.filters_at_once) {
    const int64_t filters = smaller(plan.filters_at_once, plan.batch.count() - first);
    parallel_for(filters, threads, [&](int64_t f, int) { stages.prepare(f, first + f); });
    parallel_for(filters * tiles, threads, [&](int64_t task, int) {
      stages.weigh(task / tiles, first + task / tiles, static_cast<int>(task % tiles));
    });
    parallel_for(filters, threads, [&](int64_t f, int) { stages.combine(f, first + f); });
    parallel_for(filters * spans, threads, [&](int64_t task, int) {
      const int begin = static_cast<int>(task % spans) * kTaskParticles;
      const int end = smaller(begin + kTaskParticles, num_particles);
      stages.resample(task / spans, first + task / spans, begin, end);
    });
  }
}

}  // namespace

template <Isa, class Real>
void run_on_cpu(const StepCall<Real>& call) {
  with_model<Real>(call.plan.model_width, [&]<class Model>() {
    const Stages<Model> stages{call.io, call.params, call.work};
    if (call.plan.path == StepPath::resident) return run_resident(stages, call.plan);
    run_tiled(stages, call.plan);
  });
}

template void run_on_cpu<Isa::SCIFUSE_ISA>(const StepCall<float>&);
template void run_on_cpu<Isa::SCIFUSE_ISA>(const StepCall<double>&);

}  // namespace scifuse::smc
