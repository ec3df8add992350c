// Shares filters and their tiles among the CPU's threads.
#pragma once

#include "runtime/isa.h"
#include "runtime/threads.h"
#include "scifuse/smc/cpu/weigh.h"
#include "smc/cpu/tile_code.h"

namespace scifuse::smc::cpu {

// Filters that are worked on together, each in its place of a workspace.
template <class Real>
struct Round {
  const Workspace<Real>& work;
  uint32_t first_item;
  int64_t places;
  int threads;
  bool on_calling_thread;
  bool reused;  // an earlier round of this call has been in these places
  bool packed = false;

  // Calls body(place, item).
  template <class Body>
  void for_each_filter(const Body& body) const {
    for_each_tile(1, [&](uint32_t place, uint32_t item, int, bool) { body(place, item); });
  }

  // Calls body(place, item, tile, whether this is the calling thread).
  template <class Body>
  void for_each_tile(int tiles, const Body& body) const {
    if (threads == 1) {
      for (uint32_t place = 0; place < places; ++place) {
        for (int tile = 0; tile < tiles; ++tile)
          body(place, first_item + place, tile, on_calling_thread);
      }
      return;
    }
    parallel_for(places * tiles, threads, [&](int64_t task, int thread) {
      const auto place = static_cast<uint32_t>(task / tiles);
      body(place, first_item + place, static_cast<int>(task % tiles), thread == 0);
    });
  }
};

// Prepares residual resampling from set `set` of the weights, for the places that are `wanted`.
template <class Arch, class Real, class Wanted>
void split_round(const Round<Real>& round, const Io<Real>& io, int set, const Wanted& wanted) {
  const Workspace<Real>& work = round.work;
  round.for_each_tile(io.num_tiles, [&](uint32_t place, uint32_t, int tile, bool) {
    if (wanted(place))
      split_residuals<Arch>(work.weights(io, place, set), work.residuals(io, place), tile);
  });
  round.for_each_filter([&](uint32_t place, uint32_t) {
    if (wanted(place)) work.residuals(io, place).template place<SoloTeam>(io.resampling.num_slots);
  });
}

// On the resident path a round is one filter or one pack, and the threads run rounds side by side.
template <template <class> class IoType, class Real, class Body>
void for_each_round(const Call<IoType, Real>& call, const Body& body) {
  const Plan& plan = call.plan;
  const int64_t filters = plan.batch.count();
  if (plan.path == Path::tiled) {
    const Workspace<Real> work = call.workspace();
    for (int64_t first = 0; first < filters; first += plan.filters_at_once) {
      body(Round<Real>{work, static_cast<uint32_t>(first),
                       smaller(plan.filters_at_once, filters - first), plan.device.threads, true,
                       first > 0});
    }
    return;
  }
  // Small filters are claimed about a tile's worth at a time.
  const bool packed = is_packed<Real>(plan, call.job);
  const int64_t places = packed ? kPackedFilters : 1,
                share = packed ? places
                               : std::clamp<int64_t>(filters / (8 * plan.filters_at_once), 1,
                                                     larger(kTile / (plan.num_particles + 64), 1));
  std::array<bool, kMaxThreads> reused{};
  parallel_for(ceil_div(filters, share), static_cast<int>(plan.filters_at_once),
               [&](int64_t task, int thread) {
                 const Workspace<Real> work = call.workspace(thread);
                 const int64_t end = smaller((task + 1) * share, filters);
                 for (int64_t item = task * share; item < end; item += places) {
                   body(Round<Real>{work, static_cast<uint32_t>(item), smaller(places, end - item),
                                    1, thread == 0, reused[thread], packed});
                   // Seldom written, as all read it.
                   if (!reused[thread] && item + places <= end) reused[thread] = true;
                 }
               });
}

}  // namespace scifuse::smc::cpu
