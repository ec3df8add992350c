// One step on the CPU, or resampling alone.
#include "scifuse/smc/cpu/ancestors.h"
#include "smc/cpu/packed.h"
#include "smc/cpu/schedule.h"

namespace scifuse::smc {
namespace {

using cpu::Round;
using cpu::Rows;

template <class Real>
struct Step {
  using Draws = cpu::PackedDraws<CompiledArch, Real>;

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
    Draws draws;
    if (round.packed) {
      weigh_packed(draws);
    } else {
      round.for_each_tile(io.num_tiles, [&](uint32_t place, uint32_t item, int tile, bool) {
        weigh(place, item, tile);
      });
    }
    if (!io.resample) return;
    round.for_each_filter([&](uint32_t place, uint32_t item) {
      conclude(place, item, draws.offset(io, place, item, io.stream(item)));
    });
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

  SCIFUSE_INLINE void advance(uint32_t place, uint32_t item, int tile, const Rows<Real>& drawn,
                              const Real* prior, Real* log_weights) const {
    const int first = tile * kTile;
    const Stream stream = io.stream(item);
    const cpu::TileTask<Real> task{io.predicts(stream),
                                   stream,
                                   first,
                                   io.tile_size(tile),
                                   io.state_size,
                                   given(io.particles, item, first),
                                   drawn.data ? drawn : given(io.normals, item, first),
                                   prior,
                                   work.states_at(place) + int64_t{first} * work.state_pitch,
                                   log_weights};
    model.advance_for(task, round.packed)(params, scratch(place), task);
  }

  void write_weighted(uint32_t place, uint32_t item, int tile, const Real* log_weights) const {
    const int first = tile * kTile, count = io.tile_size(tile);
    write_states(place, item, first, count, nullptr);
    std::copy_n(log_weights, count, io.out_log_weights + int64_t{item} * io.num_particles + first);
  }

  void weigh(uint32_t place, uint32_t item, int tile) const {
    const int count = io.tile_size(tile);
    const Weights weights = work.weights(io, place);
    alignas(64) Real own[kTile];
    const Real* log_weights = cpu::dense_log_weights<CompiledArch>(io, item, tile);
    if (!log_weights || count % kPadding > 0) {
      cpu::load_log_weights<CompiledArch>(io, item, tile, own);
      cpu::pad_log_weights<CompiledArch>(own, count);
      log_weights = own;
    }
    if (io.out_particles) {
      if (io.log_likelihood)
        weights.sums[io.num_tiles + tile] =
            cpu::weigh_tile<CompiledArch>(log_weights, count, nullptr).sum;
      advance(place, item, tile, {}, log_weights, own);
      log_weights = own;
    }
    if (!io.resample) return write_weighted(place, item, tile, log_weights);
    weights.sums[tile] =
        cpu::weigh_tile<CompiledArch>(log_weights, count, weights.cumulative + tile * kTile).sum;
  }

  // The same, a stage at a time for all of the round's filters.
  void weigh_packed(Draws& draws) const {
    const int places = static_cast<int>(round.places);
    alignas(64) Real own[kPackedFilters][kPadding] = {};
    const auto sum_into = [&](int index) {
      const cpu::PackedWeights<CompiledArch, Real> packed(own[0], places, io.num_particles);
      for (int place = 0; place < places; ++place) {
        const Weights weights = work.weights(io, place);
        weights.sums[index] = packed.sum(place, weights.cumulative);
      }
    };
    round.for_each_filter([&](uint32_t place, uint32_t item) {
      cpu::load_log_weights<CompiledArch>(io, item, 0, own[place]);
    });
    draws.draw(io, round.first_item, places, 0,
               io.out_particles && model.takes_normals && !io.normals.data, io.resample);
    if (io.out_particles) {
      if (io.log_likelihood) sum_into(1);
      round.for_each_filter([&](uint32_t place, uint32_t item) {
        advance(place, item, 0, draws.normals(place, io.state_size), own[place], own[place]);
      });
    }
    if (io.resample) return sum_into(0);
    round.for_each_filter(
        [&](uint32_t place, uint32_t item) { write_weighted(place, item, 0, own[place]); });
  }

  void conclude(uint32_t place, uint32_t item, double offset) const {
    const Weights weights = work.weights(io, place);
    const WeightSum sum = cpu::place_tiles(weights, io.resampling.num_slots, offset);
    if (!io.log_likelihood) return;
    io.log_likelihood[item] =
        !io.out_particles
            ? sum.log()
            : log_ratio(sum, cpu::sum_tiles(weights.sums + io.num_tiles, io.num_tiles),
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
