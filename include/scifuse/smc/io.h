// What the kernels and CPU loops are given.
#pragma once

#include "scifuse/smc/moments.h"
#include "scifuse/smc/resampling.h"

namespace scifuse::smc {

template <class Real>
struct Io {
  int num_particles;
  int num_tiles;
  int state_size;

  bool predict;  // at the first observation
  bool common_noise;
  uint32_t time;
  uint32_t first_filter;
  uint64_t key;
  const uint64_t* key_array;
  StreamTable streams;
  Real equal_log_weight;

  Real* out_particles;     // [batch, P, D]
  Real* out_log_weights;   // [batch, P]
  double* log_likelihood;  // [batch]

  BatchShape batch;
  Strided particles;    // [P, D]
  Strided log_weights;  // [P], or null for equal ones
  Resampling resampling;

  SCIFUSE_INLINE int tile_size(int tile) const {
    return smaller(kTile, num_particles - tile * kTile);
  }

  SCIFUSE_INLINE uint32_t stream_of(uint32_t item) const {
    return first_filter + (common_noise ? 0 : item);
  }
  SCIFUSE_INLINE Stream stream(uint32_t item) const {
    if (!streams.rows) return {key_array ? *key_array : key, time, stream_of(item)};
    const Stream& row = streams.of(item);
    return {row.key, time + row.time,
            row.filter + (common_noise ? 0 : item % streams.filters_each)};
  }

  SCIFUSE_INLINE bool predicts(const Stream& now) const { return predict || now.time > time; }
};

template <class Team, class T>
SCIFUSE_INLINE void fill_with_nan(T* array, int64_t begin, int64_t end) {
  if (!array) return;
  SCIFUSE_NO_UNROLL
  for (int64_t k = begin + Team::rank(); k < end; k += Team::size()) array[k] = quiet_nan<T>();
}

// A failed filter's slots [begin, end) hold NaN, and are their own ancestors. `first` is the index
// of its slot 0, and any array may be null.
template <class Team, class Real>
SCIFUSE_COLD void write_failed_slots(Real* particles, Real* log_weights, int32_t* ancestors,
                                     int state_size, int64_t first, int begin, int end) {
  fill_with_nan<Team>(particles, (first + begin) * state_size, (first + end) * state_size);
  fill_with_nan<Team>(log_weights, first + begin, first + end);
  if (!ancestors) return;
  SCIFUSE_NO_UNROLL
  for (int k = begin + Team::rank(); k < end; k += Team::size()) ancestors[first + k] = k;
}

// One step, or resampling alone, which has no particles. Any output may be null.
template <class Real>
struct StepIo : Io<Real> {
  uint32_t first_item;  // of this launch, within the batch
  bool resample;        // if not, the outputs are the weighted particles

  uint32_t launch_filters;
  uint32_t launch_tasks;  // a GPU's blocks take several each
  bool shares_model;      // the filters differ only in what a series prepares at every step
  int32_t* ancestors;     // [batch, slots]
  Strided normals;        // [P, D], or null to draw them

  template <class Team>
  SCIFUSE_INLINE void write_failure(uint32_t item, int begin, int end) const {
    write_failed_slots<Team>(this->out_particles, this->out_log_weights, ancestors,
                             this->state_size, int64_t{item} * this->resampling.num_slots, begin,
                             end);
  }
};

template <class Real>
struct Ledger;

// What filters keep in memory between weighting and resampling. Each filter that is being worked
// on has a place, and a place has several sets of weights. Residuals take the last two.
template <class Real>
struct Workspace {
  Real* scratch;          // [places, scratch_pitch]: prepared parameters
  Real* states;           // [places, state_sets, particle_pitch, state_pitch]
  Real* log_weights;      // [places, particle_pitch]; a series on the CPU only
  Ledger<Real>* ledgers;  // [places]; likewise
  double* cumulative;     // [places, sets, particle_pitch]
  WeightSum* sums;        // [places, sets, 2, tiles]
  TileSlots* slots;       // [places, sets, tiles]
  TileMoments* moments;   // [places, 2, D, tiles]; a series only
  WeightSum* totals;      // [places, 2]: a step's constant, or a series' sum and squares
  unsigned* arrivals;     // [places, kArrivalPitch]; a series on a GPU only
  int32_t* ancestors;     // [places, particle_pitch]; likewise, for a model of run-time size
  int64_t scratch_pitch;
  int span;  // SpanShape::rows
  int particle_pitch;
  int state_pitch;
  int sets;
  int state_sets;

  static constexpr int kArrivalPitch = 32;  // a cache line each

  SCIFUSE_INLINE Real* states_at(uint32_t place, int set = 0) const {
    return states + (int64_t{place} * state_sets + set) * particle_pitch * state_pitch;
  }

  // After a set's tile sums come those of the prior weights (a step) or of the squares (a series).
  SCIFUSE_INLINE Weights weights(const Io<Real>& io, uint32_t place, int set = 0) const {
    const int64_t index = int64_t{place} * sets + set;
    return {cumulative + index * particle_pitch, sums + 2 * index * io.num_tiles,
            slots + index * io.num_tiles, io.num_particles};
  }

  SCIFUSE_INLINE Residuals residuals(const Io<Real>& io, uint32_t place) const {
    return {weights(io, place, larger(sets - 2, 0)), weights(io, place, sets - 1)};
  }
};

// A step's log-likelihood.
SCIFUSE_INLINE double log_ratio(const WeightSum& posterior, const WeightSum& prior,
                                const WeightSum& constant) {
  if (!posterior.usable()) return posterior.log();
  return WeightSum{posterior.exponent - prior.exponent + constant.exponent,
                   posterior.total / prior.total * constant.total}
      .log();
}

}  // namespace scifuse::smc
