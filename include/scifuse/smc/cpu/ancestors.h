// Finds the ancestors of one tile of slots. Systematic resampling needs no search for each: a
// particle marks its first slot, and a running maximum fills the gaps.
#pragma once

#include <algorithm>
#include <numeric>

#include "scifuse/smc/cpu/lanes.h"
#include "scifuse/smc/io.h"

namespace scifuse::smc::cpu {

using TileAncestors = int32_t[kTile + kPadding];

// The particles [begin, end) of one tile mark their slots, as far as they lie in [low, high].
// marks[0] stands for slot `base`. Returns the slot after the last one's.
template <class Arch>
int mark_offspring(int32_t* marks, int base, int low, int high, const TileSlots& slots,
                   const double* cumulative, int begin, int end) {
  using Wide = xsimd::batch<double, Arch>;
  // Adding this to a slot leaves its place among the marks in the low bits.
  const Wide to_marks(0x1.8p52 - base), lowest(low), highest(high), total(slots.total);
  alignas(64) uint64_t edge[kTile];
  const int aligned = begin & -int{Wide::size};
  for (int k = aligned; k < end; k += Wide::size) {
    const Wide weight = Wide::load_unaligned(cumulative + k);
    const Wide slot = xsimd::min(xsimd::max(xsimd::ceil(slots.position(weight)), lowest), highest);
    const Wide placed = xsimd::select(weight == total, highest, slot) + to_marks;
    xsimd::bitwise_cast<uint64_t>(placed).store_aligned(edge + (k - aligned));
  }
  // A particle with no offspring is overwritten by the next, which starts at the same slot.
  marks[low - base] = begin;
#pragma GCC unroll 8
  for (int k = begin + 1; k < end; ++k) marks[static_cast<uint32_t>(edge[k - 1 - aligned])] = k;
  return base + static_cast<int>(static_cast<uint32_t>(edge[end - 1 - aligned]));
}

template <class Arch>
void find_systematic(const Weights& weights, int num_slots, int first, int count,
                     TileAncestors& ancestors) {
  using Index = xsimd::batch<int32_t, Arch>;
  // Searching for the last ancestor would miss the cache, so the particles are taken in runs until
  // the slots are full. Shorter runs overshoot less, but cost more calls.
  const bool all = count == num_slots;
  const int run = all ? kTile : 128, last = first + count;
  int end = all ? 0 : weights.search(first);
  std::fill_n(ancestors, round_up(count + 1, kPadding), 0);
  for (int slot = first; slot < last && end < weights.num_particles;) {
    const int begin = end;
    const TileSlots slots = weights.slots[begin / kTile];
    const bool exhausted = slots.end <= slot;
    end = smaller((begin | ((exhausted ? kTile : run) - 1)) + 1, weights.num_particles);
    if (exhausted) continue;
    slot = mark_offspring<Arch>(ancestors, first, slot, smaller(slots.end, last), slots,
                                weights.cumulative, begin, end);
  }

  // The next tile of slots is usually this thread's too, and its search would miss at every step.
  prefetch(weights.cumulative + end, smaller(kTile, weights.num_particles - end) * sizeof(double));

  const auto maximum = [](const Index& a, const Index& b) { return xsimd::max(a, b); };
  Index carry(0);
  for (int k = 0; k < count; k += Index::size) {
    const Index scanned = scan_lanes(Index::load_unaligned(ancestors + k), maximum);
    maximum(scanned, carry).store_unaligned(ancestors + k);
    carry = maximum(carry, splat_last(scanned));
  }
}

// Weights::search() for each position. They all take each step before the next, since one search
// alone is a chain of loads.
template <class Arch>
void search_together(const Weights& weights, const double* position, int count, int32_t* found) {
  const auto halve = [&](int size, auto holds) __attribute__((always_inline)) {
    for (; size > 1; size -= size >> 1) {
      const int half = size >> 1;
      for (int k = 0; k < count; ++k)
        found[k] += half & -int{holds(found[k] + half - 1, position[k])};
    }
  };
  std::fill_n(found, count, 0);
  halve(weights.tiles(), [&](int tile, double place) { return weights.ends_by(tile, place); });
  for (int k = 0; k < count; ++k) found[k] *= kTile;
  const unsigned last = weights.num_particles - 1;
  halve(smaller(kTile, weights.num_particles), [&](unsigned particle, double place) {
    return weights.slots[particle / kTile].ends_by(weights.cumulative[smaller(particle, last)],
                                                   place);
  });
}

template <class Arch, class Real>
void find_ancestors(const Io<Real>& io, uint32_t item, const Stream& stream, const Weights& weights,
                    const Residuals& residuals, int first, int count, TileAncestors& ancestors) {
  const Resampling resampling = io.resampling;
  if (resampling.scheme == Scheme::systematic)
    return find_systematic<Arch>(weights, resampling.num_slots, first, count, ancestors);
  const bool residual = resampling.scheme == Scheme::residual;
  const int copies = residual ? std::clamp(residuals.copied_slots() - first, 0, count) : 0;
  double position[kTile];
  std::iota(position, position + copies, first);
  for (int k = copies; k < count; ++k)
    position[k] = resampling.drawn_position(io.batch, item, stream, first + k);
  if (copies > 0) search_together<Arch>(residuals.copies, position, copies, ancestors);
  if (copies >= count) return;
  search_together<Arch>(residual ? residuals.remainders : weights, position + copies,
                        count - copies, ancestors + copies);
}

}  // namespace scifuse::smc::cpu
