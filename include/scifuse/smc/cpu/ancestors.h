// Finds the ancestors of one tile of slots. Positions that rise need no search for each: a
// particle marks its first slot, and a running maximum fills the gaps.
#pragma once

#include <algorithm>
#include <numeric>

#include "scifuse/smc/cpu/lanes.h"
#include "scifuse/smc/io.h"

namespace scifuse::smc::cpu {

using TileAncestors = int32_t[kTile + kPadding];

// The sum must be too large to have a fraction.
template <class Wide>
SCIFUSE_INLINE Wide add_ceiling(const Wide& x, const Wide& whole) {
#ifdef __AVX512F__
  if constexpr (sizeof(Wide) == 64)
    return _mm512_add_round_pd(x, whole, _MM_FROUND_TO_POS_INF | _MM_FROUND_NO_EXC);
#endif
  return xsimd::ceil(x) + whole;
}

// The particles [begin, end) of one tile mark their slots, as far as they lie in [low, high].
// marks[0] stands for slot `base`. Returns the slot after the last one's.
template <class Arch>
int mark_offspring(int32_t* marks, int base, int low, int high, const TileSlots& slots,
                   const double* cumulative, int begin, int end) {
  using Wide = xsimd::batch<double, Arch>;
  // The first to reach the tile's total takes every slot that is left.
  const bool exhausts = cumulative[end - 1] == slots.total;
  while (end - 1 > begin && cumulative[end - 2] == slots.total) --end;
  // Adding this to a slot leaves its place among the marks in the low bits.
  const Wide to_marks(0x1.8p52 - base), lowest(low), highest(high);
  alignas(64) uint64_t edge[kTile];
  const int aligned = begin & -int{Wide::size};
#pragma GCC unroll 4
  for (int64_t k = aligned; k < end; k += Wide::size) {
    const Wide position = slots.position(Wide::load_unaligned(cumulative + k));
    const Wide placed = add_ceiling(xsimd::min(xsimd::max(position, lowest), highest), to_marks);
    xsimd::bitwise_cast<uint64_t>(placed).store_aligned(edge + (k - aligned));
  }
  // A particle with no offspring is overwritten by the next, which starts at the same slot.
  marks[low - base] = begin;
#pragma GCC unroll 8
  for (int k = begin + 1; k < end; ++k) marks[static_cast<uint32_t>(edge[k - 1 - aligned])] = k;
  return exhausts ? high : base + static_cast<int>(static_cast<uint32_t>(edge[end - 1 - aligned]));
}

template <class Arch>
void fill_gaps(int32_t* marks, int count) {
  using Index = xsimd::batch<int32_t, Arch>;
  const auto maximum = [](const Index& a, const Index& b) { return xsimd::max(a, b); };
  RunningScan<Index> scan;
#pragma GCC unroll 2
  for (int64_t k = 0; k < count; k += Index::size)
    scan.next(Index::load_unaligned(marks + k), maximum).store_unaligned(marks + k);
}

template <class Arch>
void find_systematic(const Weights& weights, int num_slots, int first, int count,
                     TileAncestors& ancestors) {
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
  fill_gaps<Arch>(ancestors, count);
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

// The same for positions that lie one in each slot from `first`. It may write past `count`.
template <class Arch>
void search_strata(const Weights& weights, const double* position, int first, int count,
                   int32_t* found) {
  const int low = weights.search(position[0]), high = weights.search(position[count - 1]);
  if (high - low > 8 * count) return search_together<Arch>(weights, position, count, found);
  std::fill_n(found, round_up(count, kPadding), low);
  for (int tile = low / kTile; tile * kTile < high; ++tile) {
    const TileSlots slots = weights.slots[tile];
    const double next =
        tile + 1 < weights.tiles() ? weights.slots[tile + 1].origin : infinity<double>();
    for (int k = larger(low, tile * kTile); k < smaller(high, (tile + 1) * kTile); ++k) {
      const double weight = weights.cumulative[k];
      const double end = weight == slots.total ? next : smaller(slots.position(weight), next);
      const int slot = static_cast<int>(end) - first;
      found[slot + int{position[slot] < end}] = k + 1;
    }
  }
  fill_gaps<Arch>(found, count);
}

// For the slots [begin, end). It may write past them.
template <class Arch>
void draw_positions(const Resampling& resampling, const BatchShape& batch, uint32_t item,
                    const Stream& stream, int begin, int end, double* position) {
  if (resampling.uniform.data) {
    for (int slot = begin; slot < end; ++slot)
      position[slot - begin] = resampling.drawn_position(batch, item, stream, slot);
    return;
  }
  using W = WordBatch<double, Arch>;
  const Philox<W> philox(stream);
  for (int slot = begin; slot < end; slot += W::size)
    resampling_uniform(philox, counting_from<W>(slot)).store_unaligned(position + (slot - begin));
  for (int k = 0; k < end - begin; ++k)
    position[k] = resampling.position_of(begin + k, position[k]);
}

template <class Arch, class Real>
void find_drawn(const Io<Real>& io, uint32_t item, const Stream& stream, const Weights& weights,
                const Residuals& residuals, int first, int count, TileAncestors& ancestors) {
  const Resampling resampling = io.resampling;
  const bool residual = resampling.scheme == Scheme::residual;
  const int copies = residual ? std::clamp(residuals.copied_slots() - first, 0, count) : 0;
  double position[kTile + kPadding];
  std::iota(position, position + copies, first);
  if (copies > 0) search_strata<Arch>(residuals.copies, position, first, copies, ancestors);
  if (copies >= count) return;
  draw_positions<Arch>(resampling, io.batch, item, stream, first + copies, first + count, position);
  if (resampling.scheme == Scheme::stratified)
    return search_strata<Arch>(weights, position, first, count, ancestors);
  search_together<Arch>(residual ? residuals.remainders : weights, position, count - copies,
                        ancestors + copies);
}

template <class Arch, class Real>
SCIFUSE_INLINE void find_ancestors(const Io<Real>& io, uint32_t item, const Stream& stream,
                                   const Weights& weights, const Residuals& residuals, int first,
                                   int count, TileAncestors& ancestors) {
  if (io.resampling.scheme != Scheme::systematic)
    return find_drawn<Arch>(io, item, stream, weights, residuals, first, count, ancestors);
  constexpr int kFewSlots = 4;  // searches that cost less than marking
  if (count > kFewSlots)
    return find_systematic<Arch>(weights, io.resampling.num_slots, first, count, ancestors);
  for (int k = 0; k < count; ++k) ancestors[k] = weights.search(first + k);
}

}  // namespace scifuse::smc::cpu
