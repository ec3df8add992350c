// A range of a series on the CPU. States and weights alternate between two sets of the workspace.
#include <atomic>
#include <numeric>

#include "scifuse/smc/cpu/ancestors.h"
#include "smc/cpu/packed.h"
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
  using Draws = cpu::PackedDraws<CompiledArch, Real>;

  const SeriesIo<Real>& io;
  const cpu::TileCode<Real>& model;
  const void* params;
  const Round<Real>& round;
  Interruption& interruption;
  const Workspace<Real>& work = round.work;
  int step = -1;

  void run() {
    for (; step < io.steps; ++step) {
      Draws draws;
      if (round.packed) {
        weigh_packed(draws);
      } else {
        for_live_tiles([&](uint32_t place, uint32_t item, int tile) { weigh(place, item, tile); });
      }
      if (interruption.check(round.packed && round.on_calling_thread)) return;
      round.for_each_filter([&](uint32_t place, uint32_t item) {
        if (is_live(place))
          conclude(place, item, draws.offset(io, place, item, stream(item, step)));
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
    round.for_each_tile(io.num_tiles,
                        [&](uint32_t place, uint32_t item, int tile, bool on_calling_thread) {
                          if (is_live(place) && !interruption.check(on_calling_thread))
                            body(place, item, tile);
                        });
  }

  Real* scratch(uint32_t place) const { return work.scratch + place * work.scratch_pitch; }
  Real* log_weights(uint32_t place, int first) const {
    return work.log_weights + int64_t{place} * work.particle_pitch + first;
  }
  WeightSum& sum(uint32_t place) const { return work.totals[2 * int64_t{place}]; }
  WeightSum& squares(uint32_t place) const { return work.totals[2 * int64_t{place} + 1]; }
  bool is_live(uint32_t place) const { return step < 0 || sum(place).usable(); }
  Real* states(uint32_t place, int first) const {
    return work.states_at(place, step & 1) + int64_t{first} * work.state_pitch;
  }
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
    const Rows<Real> rows = states_after(place, item, step);
    if (step >= 0 || io.particles.data != particles)
      model.copy(rows, first, count, particles + at * io.state_size, io.state_size);
    std::copy_n(log_weights(place, first), count, weights + at);
  }

  void advance(uint32_t place, uint32_t item, int tile, const Rows<Real>& normals,
               Real* own) const {
    const int first = tile * kTile, count = io.tile_size(tile);
    Rows<Real> from = states_after(place, item, step - 1);
    alignas(64) cpu::TileAncestors ancestors;
    const Stream now = stream(item, step);
    if (io.resamples(now.time, sum(place), squares(place))) {
      cpu::find_ancestors<CompiledArch>(io, item, stream(item, step - 1),
                                        work.weights(io, place, (step - 1) & 1),
                                        work.residuals(io, place), first, count, ancestors);
      from.index = ancestors;
      const Real equal = io.equal_log_weight;
      std::fill_n(own, count, equal);
    } else {
      from.data += first * from.row_stride;
      const Real shift = io.shift(now.time, sum(place));
      const Real* const before = log_weights(place, first);
      std::transform(before, before + count, own,
                     [=](Real log_weight) { return log_weight - shift; });
      if (io.all_ancestors) std::iota(ancestors, ancestors + count, first);
    }
    const cpu::TileTask<Real> task{io.predicts(now),     now,  first,   count,
                                   io.state_size,        from, normals, own,
                                   states(place, first), own};
    model.advance_for(task, round.packed)(params, scratch(place), task);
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
    if (step < 0) {
      cpu::load_log_weights<CompiledArch>(io, item, tile, own);
      cpu::pad_log_weights<CompiledArch>(own, count);
    } else {
      advance(place, item, tile, {}, own);
    }
    const Weights weights = work.weights(io, place, step & 1);
    const auto weighed = cpu::weigh_tile<CompiledArch>(own, count, weights.cumulative + first);
    weights.sums[tile] = weighed.sum;
    summarise(place, tile, weighed, own);
  }

  // The same, a stage at a time for all of the round's filters.
  void weigh_packed(Draws& draws) const {
    const int places = static_cast<int>(round.places);
    draws.draw(io, round.first_item, places, step, step >= 0 && model.takes_normals, true);
    round.for_each_filter([&](uint32_t place, uint32_t item) {
      Real* const own = log_weights(place, 0);
      if (step < 0) {
        std::fill_n(own, kPadding, 0);
        cpu::load_log_weights<CompiledArch>(io, item, 0, own);
      } else if (is_live(place)) {
        advance(place, item, 0, draws.normals(place, io.state_size), own);
      }
    });
    const cpu::PackedWeights<CompiledArch, Real> packed(log_weights(0, 0), places,
                                                        io.num_particles);
    cpu::WeighedTile<Real> weighed;
    for (int place = 0; place < places; ++place) {
      const Weights weights = work.weights(io, place, step & 1);
      weights.sums[0] = packed.sum(place, weights.cumulative);
      if (!io.needs_squares || !is_live(place)) continue;
      packed.describe(place, weighed);
      summarise(place, 0, weighed, log_weights(place, 0));
    }
  }

  void summarise(uint32_t place, int tile, const cpu::WeighedTile<Real>& weighed,
                 const Real* own) const {
    work.weights(io, place, step & 1).sums[io.num_tiles + tile] = weighed.squares;
    if (!io.summarises(step)) return;
    model.sum_moments(weighed, own, states(place, tile * kTile), io.tile_size(tile), io.state_size,
                      moments(place, 0) + tile, io.num_tiles);
  }

  void conclude(uint32_t place, uint32_t item, double offset) const {
    const Weights weights = work.weights(io, place, step & 1);
    Ledger<Real>& ledger = work.ledgers[place];
    if (step < 0) ledger.open(io, item);
    const WeightSum constant = step < 0 ? WeightSum{} : model.constant(params, scratch(place));
    sum(place) = cpu::place_tiles(weights, io.num_particles, offset);
    squares(place) =
        io.needs_squares ? cpu::sum_tiles(weights.sums + io.num_tiles, io.num_tiles) : WeightSum{};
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
