// What the step's kernels and CPU loops are given, and what they ask of a model.
#pragma once

#include "scifuse/smc/covariance.h"
#include "scifuse/smc/random.h"
#include "scifuse/smc/resampling.h"
#include "scifuse/strided.h"

namespace scifuse::smc {

// A model is a view of one filter's parameters, which prepare() first turns into `scratch`. The
// team synchronises between that and the model's first use.
//
//   kWidth      state components held in registers, those past the state's size being zero; or 0
//               for a state of run-time size, which stays in memory
//   kLanes      particles that a GPU thread advances together: 1, 2 or 4
//   transition(x, next, noise)   reads x[d], calls next.set(d, value) and noise.normals(group, z)
//   log_likelihood(x)            less log_constant(), the part that no particle affects
//
// The last two are generic over the number type. Resampling copies a state's words and never looks
// at them, so a model may keep integers, or a particle's own parameters, among its components.
template <class M>
concept StepModel = requires(const typename M::Params& params, const BatchShape& batch,
                             typename M::Real* scratch, const M& model) {
  M::kWidth;
  M::kLanes;
  M::scratch_size(params);
  M::prepare(params, batch, int64_t{}, scratch, SoloTeam{});
  M(params, scratch);
  model.log_constant();
};

template <class Real>
struct StepIo {
  BatchShape batch;
  int64_t first_item;  // of this launch, within the batch
  int num_particles;
  int state_size;
  bool predict;

  Strided particles;    // [P, D]
  Strided log_weights;  // [P]
  Strided normals;      // [P, D], or null to draw them
  Strided uniform;      // a scalar, or null to draw it
  bool uniform_is_double;

  const uint64_t* key_array;
  uint64_t key;
  uint32_t time;
  uint32_t first_filter;
  bool common_noise;

  Real* out_particles;     // [batch, P, D]
  Real* out_log_weights;   // [batch, P]
  double* log_likelihood;  // [batch], or null
  int32_t* ancestors;      // [batch, P], or null
  Real equal_log_weight;

  SCIFUSE_INLINE int num_tiles() const { return ceil_div(num_particles, kTile); }
  SCIFUSE_INLINE int tile_size(int tile) const {
    return smaller(kTile, num_particles - tile * kTile);
  }

  SCIFUSE_INLINE Stream stream(int64_t item) const {
    return {key_array ? *key_array : key, time,
            first_filter + (common_noise ? 0 : static_cast<uint32_t>(item))};
  }

  SCIFUSE_INLINE double resampling_draw(int64_t item) const {
    if (!uniform.data) return resampling_uniform(stream(item));
    return uniform_is_double ? *uniform.at<double>(batch, item) : *uniform.at<float>(batch, item);
  }

  // A failed filter's slots hold NaN, and are their own ancestors.
  template <class Team>
  SCIFUSE_INLINE void write_failure(int64_t item, int begin, int end, Team team) const {
    const int64_t first = item * num_particles + begin;
    SCIFUSE_NO_UNROLL
    for (int e = team.rank(); e < (end - begin) * state_size; e += team.size()) {
      out_particles[first * state_size + e] = quiet_nan<Real>();
    }
    SCIFUSE_NO_UNROLL
    for (int k = team.rank(); k < end - begin; k += team.size()) {
      out_log_weights[first + k] = quiet_nan<Real>();
      if (ancestors) ancestors[first + k] = begin + k;
    }
  }
};

// A tile's weights after the observation and, where the likelihood is wanted, before it.
struct TileSums {
  WeightSum posterior;
  WeightSum prior;
};

// What a filter keeps in memory between weighting and resampling, for each of `filters`.
template <class Real>
struct StepWorkspace {
  Real* scratch;     // [filters, scratch_pitch]: prepared parameters
  Real* predicted;   // [filters, particle_pitch, state_pitch]
  Real* posterior;   // [filters, particle_pitch]: log-weights; GPU only
  Real* peaks;       // [filters, tiles]; GPU only
  double* weights;   // [filters, particle_pitch]: cumulative within each tile; CPU only
  TileSums* sums;    // [filters, tiles]
  TileSlots* slots;  // [filters, tiles]; `begin` is negative if the filter failed
  int64_t scratch_pitch;
  int64_t particle_pitch;
  int64_t state_pitch;
};

template <class Model, class State, class Noise>
SCIFUSE_INLINE auto advance(const Model& model, bool predict, int state_size, const State& state,
                            State& next, const Noise& noise) {
  if (predict) {
    model.transition(state, next, noise);
  } else if constexpr (Model::kWidth > 0) {
    next = state;
  } else {
    for (int d = 0; d < state_size; ++d) next.set(d, state[d]);
  }
  return model.log_likelihood(next);
}

}  // namespace scifuse::smc
