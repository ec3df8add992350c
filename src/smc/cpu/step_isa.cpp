// One step on the CPU, or resampling alone.
#include "scifuse/smc/cpu/ancestors.h"
#include "scifuse/smc/cpu/weigh.h"
#include "smc/cpu/schedule.h"

namespace scifuse::smc {
namespace {

using cpu::Round;
using cpu::Rows;

template <class Real>
struct Step {
  const StepIo<Real>& io;
  const cpu::TileCode<Real>& model;
  const void* params;
  const Round<Real>& round;
  const Workspace<Real>& work = round.work;

  void run() const {
    if (io.out_particles) {
      round.for_each_filter([&](uint32_t place, uint32_t item) {
        model.prepare(params, io.batch, {item, 0, !(io.shares_model && round.reused)},
                      scratch(place));
      });
    }
    round.for_each_tile(io.num_tiles, [&](uint32_t place, uint32_t item, int tile, bool) {
      weigh(place, item, tile);
    });
    if (!io.resample) return;
    round.for_each_filter([&](uint32_t place, uint32_t item) { conclude(place, item); });
    if (io.resampling.scheme == Scheme::residual)
      cpu::split_round<CompiledArch>(round, io, 0, [&](uint32_t place) { return !failed(place); });
    round.for_each_tile(
        ceil_div(io.resampling.num_slots, kTile),
        [&](uint32_t place, uint32_t item, int tile, bool) { fill(place, item, tile * kTile); });
  }

  Real* scratch(uint32_t place) const { return work.scratch + place * work.scratch_pitch; }
  bool failed(uint32_t place) const { return work.weights(io, place).slots[0].begin < 0; }

  Rows<Real> given(const Strided& array, uint32_t item, int first) const {
    const Real* rows =
        array.data ? array.at<Real>(io.batch, item) + first * array.stride[0] : nullptr;
    return {rows, array.stride[0], array.stride[1], io.state_size};
  }

  void write_states(uint32_t place, uint32_t item, int first, int count,
                    const int32_t* ancestors) const {
    const Rows<Real> predicted{work.states_at(place), work.state_pitch, 1, work.state_pitch,
                               ancestors};
    Real* to = io.out_particles + (int64_t{item} * io.num_particles + first) * io.state_size;
    model.copy(predicted, ancestors ? 0 : first, count, to, io.state_size);
  }

  void weigh(uint32_t place, uint32_t item, int tile) const {
    const int first = tile * kTile, count = io.tile_size(tile);
    const Weights weights = work.weights(io, place);
    alignas(64) Real log_weights[kTile];
    const Real* latest = cpu::find_log_weights<CompiledArch>(io, item, tile, log_weights);
    if (io.out_particles) {
      if (io.log_likelihood)
        weights.sums[io.num_tiles + tile] =
            cpu::weigh_tile<CompiledArch>(latest, count, nullptr).sum;
      model.advance(params, scratch(place),
                    {io.predicts(io.stream(item)), io.stream(item), first, count, io.state_size,
                     given(io.particles, item, first), given(io.normals, item, first), latest,
                     work.states_at(place) + int64_t{first} * work.state_pitch, log_weights});
      latest = log_weights;
    }
    if (io.resample) {
      weights.sums[tile] =
          cpu::weigh_tile<CompiledArch>(latest, count, weights.cumulative + first).sum;
      return;
    }
    write_states(place, item, first, count, nullptr);
    std::copy_n(latest, count, io.out_log_weights + int64_t{item} * io.num_particles + first);
  }

  void conclude(uint32_t place, uint32_t item) const {
    const Weights weights = work.weights(io, place);
    const WeightSum sum = weights.place<SoloTeam>(
        io.resampling.num_slots, io.resampling.offset(io.batch, item, io.stream(item)));
    if (!io.log_likelihood) return;
    io.log_likelihood[item] =
        !io.out_particles
            ? sum.log()
            : log_ratio(sum,
                        SumOverTiles<SoloTeam>(weights.sums + io.num_tiles, io.num_tiles).sum(),
                        model.constant(params, scratch(place)));
  }

  void fill(uint32_t place, uint32_t item, int first) const {
    const int count = smaller(kTile, io.resampling.num_slots - first);
    if (failed(place)) return io.template write_failure<SoloTeam>(item, first, first + count);
    const int64_t out = int64_t{item} * io.resampling.num_slots + first;
    alignas(64) cpu::TileAncestors ancestors;
    cpu::find_ancestors<CompiledArch>(io, item, io.stream(item), work.weights(io, place),
                                      work.residuals(io, place), first, count, ancestors);
    if (io.ancestors) std::copy_n(ancestors, count, io.ancestors + out);
    if (!io.out_particles) return;
    write_states(place, item, first, count, ancestors);
    const Real equal = io.equal_log_weight;
    std::fill_n(io.out_log_weights + out, count, equal);
  }
};

}  // namespace

template <Isa kIsa, class Real>
void run_on_cpu(const Call<StepIo, Real>& call) {
  const auto model = cpu::tile_code<kIsa, Real>(call.job, call.plan.model_width);
  cpu::for_each_round(call, [&](const Round<Real>& round) {
    Step<Real>{call.io, model, call.params, round}.run();
  });
}

template void run_on_cpu<Isa::SCIFUSE_ISA>(const Call<StepIo, float>&);
template void run_on_cpu<Isa::SCIFUSE_ISA>(const Call<StepIo, double>&);

}  // namespace scifuse::smc
