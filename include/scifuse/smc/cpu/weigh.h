// Predicts and weights one tile, a SIMD batch of particles at a time.
#pragma once

#include <algorithm>

#include "scifuse/smc.h"
#include "scifuse/smc/cpu/lanes.h"
#include "scifuse/smc/step.h"

namespace scifuse::smc::cpu {

template <class Model, class Arch>
using State = RegisterState<xsimd::batch<typename Model::Real, Arch>,
                            (Model::kWidth > 0 ? Model::kWidth : kMaxComponents)>;

// Reads `count` rows, at most one for each lane, and fills the other lanes with zeros.
template <int Width, class Real, class V, int Capacity>
SCIFUSE_INLINE void load_state(const Real* rows, const Strided& layout, int count, int size,
                               RegisterState<V, Capacity>& state) {
  const int64_t row_stride = layout.stride[0], stride = layout.stride[1];
  if constexpr (Width > 0) {
    Real padded[Width * V::size];
    if (count < int{V::size} || size < Width || row_stride != Width || stride != 1) {
      std::fill_n(padded, Width * V::size, Real(0));
      for (int d = 0; d < size; ++d) {
        for (int k = 0; k < count; ++k) padded[k * Width + d] = rows[k * row_stride + d * stride];
      }
      rows = padded;
    }
    load_rows(rows, state.component);
  } else {
    Real column[V::size] = {};
    for (int d = 0; d < round_up(size, 4); ++d) {
      for (int k = 0; k < count; ++k) column[k] = d < size ? rows[k * row_stride + d * stride] : 0;
      state.component[d] = V::load_unaligned(column);
    }
  }
}

// Writes a row for every lane.
template <int Width, class Real, class V, int Capacity>
SCIFUSE_INLINE void store_state(Real* rows, int size, RegisterState<V, Capacity>& state) {
  if constexpr (Width > 0) {
    store_rows(rows, state.component);
  } else {
    Real column[V::size];
    for (int d = 0; d < size; ++d) {
      state.component[d].store_unaligned(column);
      for (int k = 0; k < int{V::size}; ++k) rows[k * size + d] = column[k];
    }
  }
}

template <class V>
struct DrawnNoise {
  using W = WordBatch<typename V::value_type, typename V::arch_type>;
  const Stream& stream;
  int first_particle;

  SCIFUSE_INLINE void normals(int group, V (&z)[4]) const {
    draw_normals(stream, W::counting_from(first_particle), group, z);
  }
};

template <class V, int Capacity>
struct GivenNoise {
  RegisterState<V, Capacity> state;

  SCIFUSE_INLINE void normals(int group, V (&z)[4]) const {
    constexpr int kGroup = smaller(4, Capacity);
    SCIFUSE_UNROLL
    for (int k = 0; k < kGroup; ++k) z[k] = state[4 * group + k];
  }
};

// `log_weights` is padded to whole batches with -inf. Writes the cumulative weights, if asked.
template <class Arch, class Real>
WeightSum sum_weights(const Real* log_weights, int padded_count, double* cumulative) {
  using V = xsimd::batch<Real, Arch>;
  using Wide = xsimd::batch<double, Arch>;
  V peak(-infinity<Real>());
  typename V::batch_bool_type invalid(false);
  for (int k = 0; k < padded_count; k += V::size) {
    const V x = V::load_unaligned(log_weights + k);
    peak = xsimd::max(peak, x);
    invalid = invalid | xsimd::isnan(x);
  }
  const TileScale<Real> scale(xsimd::any(invalid) ? infinity<Real>() : xsimd::reduce_max(peak));

  Wide total(0);
  const auto add = [&](const Wide& weights, int k) __attribute__((always_inline)) {
    if (!cumulative) {
      total += weights;
      return;
    }
    const Wide scanned = scan_lanes(weights, std::plus<>());
    (total + scanned).store_unaligned(cumulative + k);
    total += splat_last(scanned);
  };
  for (int k = 0; k < padded_count; k += V::size) {
    const V weights = scale.quantise(V::load_unaligned(log_weights + k));
    if constexpr (sizeof(Real) == 8) {
      add(weights, k);
    } else {
      const auto halves = xsimd::widen(weights);
      add(halves[0], k);
      add(halves[1], k + Wide::size);
    }
  }
  return {scale.exponent, cumulative ? total.first() : xsimd::reduce_add(total)};
}

// Fills the tile's `predicted`, `weights` and `sums` in filter `filter` of the workspace.
template <StepModel Model, class Arch, class Real = typename Model::Real>
void weigh_tile(const StepIo<Real>& io, const typename Model::Params& params,
                const StepWorkspace<Real>& work, int64_t filter, int64_t item, int tile) {
  using V = xsimd::batch<Real, Arch>;
  constexpr int kLanes = V::size, kWidth = Model::kWidth;
  const Model model(params, work.scratch + filter * work.scratch_pitch);
  const int count = io.tile_size(tile), padded_count = round_up(count, kLanes);
  const int first = tile * kTile, size = io.state_size;
  const int64_t place = filter * work.particle_pitch + first;
  const bool predict = io.predict;
  const Stream stream = io.stream(item);

  alignas(64) Real copied[kTile], posterior[kTile];
  const int64_t prior_stride = io.log_weights.stride[0];
  const Real* prior = io.log_weights.template at<Real>(io.batch, item) + first * prior_stride;
  if (prior_stride != 1 || count < padded_count) {
    for (int k = 0; k < count; ++k) copied[k] = prior[k * prior_stride];
    std::fill(copied + count, copied + padded_count, -infinity<Real>());
    prior = copied;
  }

  const auto reader = [&](const Strided& array) {
    const Real* rows = array.at<Real>(io.batch, item) + first * array.stride[0];
    return [=](int k, State<Model, Arch>& state) __attribute__((always_inline)) {
      load_state<kWidth>(rows + k * array.stride[0], array, smaller(kLanes, count - k), size, state);
    };
  };
  const auto read_particles = reader(io.particles);
  Real* const predicted = work.predicted + place * work.state_pitch;
  const auto advance_batch = [&](int k, const auto& noise) __attribute__((always_inline)) {
    State<Model, Arch> state, next;
    read_particles(k, state);
    const V log_likelihood = advance(model, predict, size, state, next, noise);
    (V::load_unaligned(prior + k) + log_likelihood).store_aligned(posterior + k);
    store_state<kWidth>(predicted + k * (kWidth > 0 ? kWidth : size), size, next);
  };
  if (io.normals.data) {
    const auto read_normals = reader(io.normals);
    for (int k = 0; k < count; k += kLanes) {
      GivenNoise<V, (kWidth > 0 ? kWidth : kMaxComponents)> noise;
      read_normals(k, noise.state);
      advance_batch(k, noise);
    }
  } else {
    for (int k = 0; k < count; k += kLanes) advance_batch(k, DrawnNoise<V>{stream, first + k});
  }
  std::fill(posterior + count, posterior + padded_count, -infinity<Real>());

  TileSums& sums = work.sums[filter * io.num_tiles() + tile];
  sums.posterior = sum_weights<Arch>(posterior, padded_count, work.weights + place);
  if (io.log_likelihood) sums.prior = sum_weights<Arch>(prior, padded_count, nullptr);
}

}  // namespace scifuse::smc::cpu
