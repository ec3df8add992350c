// Which particle each slot takes. Cumulative weight is measured in slots, from 0 to n.
#pragma once

#include "scifuse/smc/random.h"
#include "scifuse/smc/scheme.h"
#include "scifuse/smc/weights.h"
#include "scifuse/strided.h"

namespace scifuse::smc {

// A GPU thread's particles. More make the scans cheaper, but leave fewer warps to hide latency.
inline constexpr int kItems = 8;
inline constexpr int kChunk = 32 * kItems;  // a warp's

// Where one tile lies among the slots. Systematic resampling gives it [begin, end).
struct alignas(16) TileSlots {
  double origin;
  double slope;
  double total;
  int begin;  // negative if the filter has failed
  int end;

  // Its ceiling, capped at `end`, is the slot after a particle's last. Reaching the tile's total
  // gives `end` whatever the rounding, so no slot is left for a particle of weight zero.
  template <class V>
  SCIFUSE_INLINE V position(const V& cumulative) const {
    return Math<V>::mul_add(cumulative, Math<V>::splat(slope), Math<V>::splat(origin));
  }

  // Whether the particle of this cumulative weight lies wholly before `place`.
  SCIFUSE_INLINE bool ends_by(double cumulative, double place) const {
    return (cumulative != total) & (position(cumulative) <= place);
  }
};

class Positions {
 public:
  // Positions are shrunk by a little more than their rounding error, so that exact ties (equal
  // weights with u = 0) fall on the right side.
  SCIFUSE_INLINE Positions(const WeightSum& filter, int num_slots, double offset)
      : filter_(filter),
        slots_per_weight_(num_slots * (1 - 0x1p-49) / filter.total),
        offset_(offset),
        num_slots_(num_slots) {}

  // `before` and `through` are the filter's cumulative weight at the tile's two ends.
  SCIFUSE_INLINE TileSlots of(const WeightSum& tile, double before, double through) const {
    const double origin = before * slots_per_weight_ - offset_;
    if (!filter_.usable() || filter_.total == 0) return {0, 0, 0, -1, -1};
    return {origin, slots_per_weight_ * rescaling(tile.exponent, filter_.exponent), tile.total,
            static_cast<int>(::ceil(origin)),
            static_cast<int>(::ceil(through * slots_per_weight_ - offset_))};
  }

  // The same, for a filter of one tile.
  SCIFUSE_INLINE TileSlots of_only_tile() const {
    return {-offset_, slots_per_weight_, filter_.total, filter_.usable() ? 0 : -1, num_slots_};
  }

 private:
  WeightSum filter_;
  double slots_per_weight_;
  double offset_;
  int num_slots_;
};

// One filter's weights, ready to be sampled.
struct Weights {
  double* cumulative;  // [P, padded], within each tile
  WeightSum* sums;     // [tiles]
  TileSlots* slots;    // [tiles]
  int num_particles;

  SCIFUSE_INLINE int tiles() const {
    return static_cast<int>(ceil_div<unsigned>(num_particles, kTile));
  }

  // Fills `slots` from `sums`, or part `part` of `parts` of it, and returns the filter's sum. With
  // no `num_slots`, the weights are themselves numbers of slots.
  template <class Team>
  SCIFUSE_INLINE WeightSum place(int num_slots, double offset, int part = 0, int parts = 1) const {
    const int share = ceil_div(tiles(), parts), begin = part * share;
    const SumOverTiles<Team> all(sums, tiles(), begin);
    const Positions positions(
        all.sum(), num_slots > 0 ? num_slots : static_cast<int>(all.sum().total), offset);
    all.accumulate(smaller(begin + share, tiles()), [&](int tile, double before, double through) {
      slots[tile] = positions.of(sums[tile], before, through);
    });
    return all.sum();
  }

  // Where a tile keeps particle k. A GPU thread has kItems consecutive ones, and stores them in
  // pairs that are striped over its warp, so that each access covers whole sectors.
  static SCIFUSE_INLINE unsigned stored_at(unsigned k) {
#ifdef __CUDA_ARCH__
    return k / kChunk * kChunk + k % kItems / 2 * 64 + k / kItems % 32 * 2 + k % 2;
#else
    return k;
#endif
  }

  // The first particle that reaches past `position`.
  SCIFUSE_INLINE int search(double position) const {
    const int tile = count_while(tiles(), [&](int k) { return ends_by(k, position); });
    const TileSlots own = slots[tile];
    const double* sum = cumulative + tile * kTile;
    return tile * kTile + count_while(smaller(kTile, num_particles - tile * kTile), [&](int k) {
             return own.ends_by(sum[stored_at(k)], position);
           });
  }

  // For any tile but the last.
  SCIFUSE_INLINE bool ends_by(int tile, double position) const {
    return slots[tile + 1].origin <= position;
  }

 private:
  // The first k where `holds` does not, at most size - 1. It takes no branch that depends on data.
  template <class Holds>
  static SCIFUSE_INLINE int count_while(int size, Holds holds) {
    int first = 0;
    for (; size > 1; size -= size >> 1) first += holds(first + (size >> 1) - 1) ? size >> 1 : 0;
    return first;
  }
};

// Residual resampling samples two further sets of weights.
struct Residuals {
  Weights copies;
  Weights remainders;

  static SCIFUSE_INLINE void split(double weight, const TileSlots& tile, double& copies,
                                   double& remainder) {
    const double slots = weight * tile.slope * (1 + 0x1p-47);  // undoes the positions' shrinking
    copies = ::floor(slots);
    remainder = ::rint((slots - copies) * kWeightUnit);
  }

  // The slots after these are drawn.
  SCIFUSE_INLINE int copied_slots() const { return copies.slots[copies.tiles() - 1].end; }

  template <class Team>
  SCIFUSE_INLINE void place(int num_slots, int part = 0, int parts = 1) const {
    copies.place<Team>(0, 0, part, parts);
    remainders.place<Team>(num_slots, 0, part, parts);
  }
};

struct Resampling {
  Scheme scheme;
  int num_slots;
  Strided uniform;  // [] for systematic and [num_slots] otherwise, or null to draw
  bool uniform_is_double;

  // What every slot's position shares.
  SCIFUSE_INLINE double offset(const BatchShape& batch, uint32_t item, const Stream& stream) const {
    return scheme == Scheme::systematic ? draw(batch, item, stream, 0) : 0;
  }

  // By search. For systematic resampling the loops and kernels have a faster way to the same
  // result.
  SCIFUSE_INLINE int ancestor(const BatchShape& batch, uint32_t item, const Stream& stream,
                              const Weights& weights, const Residuals& residuals, int slot) const {
    Weights sampled = weights;
    bool draws = scheme != Scheme::systematic;
    if (scheme == Scheme::residual) {
      draws = slot >= residuals.copied_slots();
      sampled = draws ? residuals.remainders : residuals.copies;
    }
    return sampled.search(draws ? drawn_position(batch, item, stream, slot) : slot);
  }

  SCIFUSE_INLINE double drawn_position(const BatchShape& batch, uint32_t item, const Stream& stream,
                                       int slot) const {
    return position_of(slot, given_or_drawn(batch, item, stream, slot));
  }

  SCIFUSE_INLINE double position_of(int slot, double u) const {
    return scheme == Scheme::stratified ? slot + bounded(u) : num_slots * bounded(u);
  }

  // How many slots of stratified resampling lie before `position`.
  SCIFUSE_INLINE int strata_before(const BatchShape& batch, uint32_t item, const Stream& stream,
                                   double position) const {
    const int slot = smaller(static_cast<int>(position), num_slots - 1);
    return slot + (slot + draw(batch, item, stream, slot) < position ? 1 : 0);
  }

  // Kept as far below 1 as the positions are shrunk.
  SCIFUSE_INLINE double bounded(double u) const {
    const double limit = 1 - (scheme <= Scheme::stratified ? num_slots : 1) * 0x1p-47;
    return u > 0 ? smaller(u, limit) : 0;
  }

 private:
  SCIFUSE_INLINE double given_or_drawn(const BatchShape& batch, uint32_t item, const Stream& stream,
                                       int slot) const {
    if (!uniform.data) return resampling_uniform<uint32_t>(Philox<uint32_t>(stream), slot);
    const int64_t at = uniform.offset(batch, item) + slot * uniform.stride[0];
    return uniform_is_double ? static_cast<const double*>(uniform.data)[at]
                             : static_cast<const float*>(uniform.data)[at];
  }

  SCIFUSE_INLINE double draw(const BatchShape& batch, uint32_t item, const Stream& stream,
                             int slot) const {
    return bounded(given_or_drawn(batch, item, stream, slot));
  }
};

}  // namespace scifuse::smc
