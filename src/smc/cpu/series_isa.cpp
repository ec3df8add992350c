// A range of a series on the CPU. States and weights alternate between two sets of the workspace.
#include <atomic>
#include <numeric>

#include "scifuse/smc/cpu/ancestors.h"
#include "scifuse/smc/cpu/weigh.h"
#include "smc/cpu/schedule.h"

namespace scifuse::smc {
namespace {

using cpu::Round;
using cpu::Rows;

struct Interruption {
  const std::function<bool()>& asked;
  std::atomic<bool> happened{false};

  bool check(bool on_calling_thread) {
    if (on_calling_thread && asked && !happened && asked()) happened = true;
    return happened.load(std::memory_order_relaxed);
  }
};

template <class Real>
struct Series {
  const SeriesIo<Real>& io;
  const cpu::TileCode<Real>& model;
  const void* params;
  const Round<Real>& round;
  Interruption& interruption;
  const Workspace<Real>& work = round.work;
  int step = -1;

  void run() {
    for (; step < io.steps; ++step) {
      for_live_tiles([&](uint32_t place, uint32_t item, int tile) { weigh(place, item, tile); });
      if (interruption.check(false)) return;
      round.for_each_filter([&](uint32_t place, uint32_t item) {
        if (step < 0 || sum(place).usable()) conclude(place, item);
      });
      if (io.resampling.scheme == Scheme::residual && step + 1 < io.steps) {
        cpu::split_round<CompiledArch>(round, io, step & 1, [&](uint32_t place) {
          const uint32_t next = stream(round.first_item + place, step + 1).time;
          return sum(place).usable() && io.resamples(next, sum(place), squares(place));
        });
      }
    }
    step = io.steps - 1;
    round.for_each_tile(io.num_tiles, [&](uint32_t place, uint32_t item, int tile, bool) {
      if (sum(place).usable())
        write_tile(place, item, tile, io.out_particles, io.out_log_weights, item);
    });
  }

  template <class Body>
  void for_live_tiles(const Body& body) const {
    round.for_each_tile(
        io.num_tiles, [&](uint32_t place, uint32_t item, int tile, bool on_calling_thread) {
          if ((step < 0 || sum(place).usable()) && !interruption.check(on_calling_thread))
            body(place, item, tile);
        });
  }

  Real* scratch(uint32_t place) const { return work.scratch + place * work.scratch_pitch; }
  Real* log_weights(uint32_t place, int first) const {
    return work.log_weights + int64_t{place} * work.particle_pitch + first;
  }
  WeightSum& sum(uint32_t place) const { return work.totals[2 * int64_t{place}]; }
  WeightSum& squares(uint32_t place) const { return work.totals[2 * int64_t{place} + 1]; }
  TileMoments* moments(uint32_t place, int d) const {
    return work.moments + (int64_t{place} * io.state_size + d) * io.num_tiles;
  }

  Stream stream(uint32_t item, int at) const {
    Stream found = io.stream(item);
    found.time += at;
    return found;
  }

  Rows<Real> states_after(uint32_t place, uint32_t item, int at) const {
    if (at >= 0) return {work.states_at(place, at & 1), work.state_pitch, 1, work.state_pitch};
    return {io.particles.template at<Real>(io.batch, item), io.particles.stride[0],
            io.particles.stride[1], io.state_size};
  }

  void write_tile(uint32_t place, uint32_t item, int tile, Real* particles, Real* weights,
                  int64_t row) const {
    const int first = tile * kTile, count = io.tile_size(tile);
    const int64_t at = row * io.num_particles + first;
    const Rows<Real> states = states_after(place, item, step);
    if (step >= 0 || io.particles.data != particles)
      model.copy(states, first, count, particles + at * io.state_size, io.state_size);
    std::copy_n(log_weights(place, first), count, weights + at);
  }

  void advance(uint32_t place, uint32_t item, int tile, Real* to, Real* own) const {
    const int first = tile * kTile, count = io.tile_size(tile);
    Rows<Real> from = states_after(place, item, step - 1);
    alignas(64) cpu::TileAncestors ancestors;
    const uint32_t time = stream(item, step).time;
    if (io.resamples(time, sum(place), squares(place))) {
      cpu::find_ancestors<CompiledArch>(io, item, stream(item, step - 1),
                                        work.weights(io, place, (step - 1) & 1),
                                        work.residuals(io, place), first, count, ancestors);
      from.index = ancestors;
      const Real equal = io.equal_log_weight;
      std::fill_n(own, count, equal);
    } else {
      from.data += first * from.row_stride;
      const Real shift = io.shift(time, sum(place));
      const Real* const before = log_weights(place, first);
      std::transform(before, before + count, own,
                     [=](Real log_weight) { return log_weight - shift; });
      if (io.all_ancestors) std::iota(ancestors, ancestors + count, first);
    }
    model.advance(params, scratch(place),
                  {io.predicts(stream(item, step)),
                   stream(item, step),
                   first,
                   count,
                   io.state_size,
                   from,
                   {},
                   own,
                   to,
                   own});
    if (!io.all_particles) return;
    write_tile(place, item, tile, io.all_particles, io.all_log_weights, io.row(item, step));
    std::copy_n(ancestors, count, io.all_ancestors + io.row(item, step) * io.num_particles + first);
  }

  void weigh(uint32_t place, uint32_t item, int tile) const {
    const int first = tile * kTile, count = io.tile_size(tile);
    // Weights that are sure to be resampled need not go to memory.
    alignas(64) Real passing[kTile];
    const bool kept =
        step < 0 || step + 1 == io.steps || io.adaptive || io.least_ess == 0 || io.all_particles;
    Real* const own = kept ? log_weights(place, first) : passing;
    Real* const states = work.states_at(place, step & 1) + int64_t{first} * work.state_pitch;
    if (step < 0) {
      const Real* found = cpu::find_log_weights<CompiledArch>(io, item, tile, own);
      if (found != own) std::copy_n(found, count, own);
    } else {
      advance(place, item, tile, states, own);
    }
    const Weights weights = work.weights(io, place, step & 1);
    const auto weighed = cpu::weigh_tile<CompiledArch>(own, count, weights.cumulative + first);
    weights.sums[tile] = weighed.sum;
    weights.sums[io.num_tiles + tile] = weighed.squares;
    if (!io.summarises(step)) return;
    model.sum_moments(weighed, own, states, count, io.state_size, moments(place, 0) + tile,
                      io.num_tiles);
  }

  void conclude(uint32_t place, uint32_t item) const {
    const Weights weights = work.weights(io, place, step & 1);
    Ledger<Real>& ledger = work.ledgers[place];
    if (step < 0) ledger.open(io, item);
    const WeightSum constant = step < 0 ? WeightSum{} : model.constant(params, scratch(place));
    sum(place) = weights.place<SoloTeam>(io.num_particles,
                                         io.resampling.offset(io.batch, item, stream(item, step)));
    squares(place) = io.needs_squares
                         ? SumOverTiles<SoloTeam>(weights.sums + io.num_tiles, io.num_tiles).sum()
                         : WeightSum{};
    ledger.template record<SoloTeam>(io, item, step, 1, {sum(place), squares(place), constant});
    if (!sum(place).usable())
      return io.template write_failure<SoloTeam>(item, step, 0, io.num_particles);

    for (int d = 0; d < io.state_size && io.summarises(step); ++d) {
      io.write_moments(item, step, d,
                       merge_moments<SoloTeam>(sum(place), weights.sums, io.num_tiles,
                                               [&](int tile) { return moments(place, d)[tile]; }));
    }
    if (step + 1 < io.steps)
      model.prepare(params, io.batch, {item, io.first_step + step + 1, step < 0}, scratch(place));
  }
};

}  // namespace

template <Isa kIsa, class Real>
void run_on_cpu(const Call<SeriesIo, Real>& call) {
  Interruption interruption{call.resources.interrupted};
  const auto model = cpu::tile_code<kIsa, Real>(call.job, call.plan.model_width);
  cpu::for_each_round(call, [&](const Round<Real>& round) {
    Series<Real>{call.io, model, call.params, round, interruption}.run();
  });
}

template void run_on_cpu<Isa::SCIFUSE_ISA>(const Call<SeriesIo, float>&);
template void run_on_cpu<Isa::SCIFUSE_ISA>(const Call<SeriesIo, double>&);

}  // namespace scifuse::smc
