// Sums one tile's weights and moments. Log-weights are padded with -inf to a multiple of kPadding.
#pragma once

#include <algorithm>

#include "scifuse/smc/cpu/lanes.h"
#include "scifuse/smc/io.h"
#include "scifuse/smc/limits.h"

namespace scifuse::smc::cpu {

template <class Arch, class Real>
void load_log_weights(const Io<Real>& io, uint32_t item, int tile, Real* to) {
  const int count = io.tile_size(tile);
  const int64_t stride = io.log_weights.stride[0];
  if (io.log_weights.data) {
    const Real* from =
        io.log_weights.template at<Real>(io.batch, item) + int64_t{tile} * kTile * stride;
    if (stride == 1) std::copy_n(from, count, to);
    for (int k = 0; k < count && stride != 1; ++k) to[k] = from[k * stride];
  } else {
    std::fill_n(to, count, io.equal_log_weight);
  }
  std::fill(to + count, to + round_up(count, kPadding), -infinity<Real>());
}

template <class Real>
struct WeighedTile {
  TileScale<Real> scale;
  WeightSum sum;
  WeightSum squares;
};

// Writes the cumulative weights, if asked.
template <class Arch, class Real>
WeighedTile<Real> weigh_tile(const Real* log_weights, int count, double* cumulative) {
  using V = xsimd::batch<Real, Arch>;
  using Wide = xsimd::batch<double, Arch>;
  V peak(-infinity<Real>());
  typename V::batch_bool_type invalid(false);
  for (int k = 0; k < count; k += V::size) {
    const V x = V::load_unaligned(log_weights + k);
    peak = xsimd::max(peak, x);
    invalid = invalid | xsimd::isnan(x);
  }
  const TileScale<Real> scale(xsimd::any(invalid) ? infinity<Real>() : xsimd::reduce_max(peak));

  Wide total(0);
  V squares(0);
  const auto add = [&](const Wide& weights, int k) __attribute__((always_inline)) {
    if (!cumulative) {
      total += weights;
      return;
    }
    const Wide scanned = scan_lanes(weights, std::plus<>());
    (total + scanned).store_unaligned(cumulative + k);
    total += splat_last(scanned);
  };
  // As one chain with the sums, a batch would be too long to overlap with the next.
  V wholes[kTile / V::size];
  for (int k = 0; k < count; k += V::size)
    wholes[k / V::size] = scale.quantise(scale.weight(V::load_unaligned(log_weights + k)));
  for (int k = 0; k < count; k += V::size) {
    const V whole = wholes[k / V::size];
    // Squaring the whole numbers rather than the weights meets no subnormal, which would be slow.
    squares = xsimd::fma(whole, whole, squares);
    if constexpr (sizeof(Real) == 8) {
      add(whole, k);
    } else {
      const auto halves = xsimd::widen(whole);
      add(halves[0], k);
      add(halves[1], k + Wide::size);
    }
  }
  return {scale,
          {scale.exponent, cumulative ? total.first() : xsimd::reduce_add(total)},
          sum_of_squares(scale.exponent, xsimd::reduce_add(squares) / (kWeightUnit * kWeightUnit))};
}

// `states` has a row of `Width` (or of `size`, if that is 0) for each lane of whole batches.
// Component d goes to moments[d * pitch].
template <class Arch, int Width, class Real>
void sum_moments(const TileScale<Real>& scale, const Real* log_weights, const Real* states,
                 int count, int size, TileMoments* moments, int64_t pitch) {
  using V = xsimd::batch<Real, Arch>;
  const Real* heaviest = std::find(log_weights, log_weights + count - 1, scale.peak);
  const Real* centre = states + (heaviest - log_weights) * (Width > 0 ? Width : size);
  const auto weights_at = [&](int k) __attribute__((always_inline)) {
    return scale.quantise(scale.weight(V::load_unaligned(log_weights + k))) * V(1 / kWeightUnit);
  };
  // A particle of no weight may hold anything.
  if constexpr (Width > 0) {
    V first[Width] = {}, second[Width] = {};
    for (int k = 0; k < count; k += V::size) {
      const V weight = weights_at(k);
      V x[Width];
      load_rows(states + k * Width, x);
      SCIFUSE_UNROLL
      for (int d = 0; d < Width; ++d) {
        const V gap = xsimd::select(weight > V(0), x[d] - V(centre[d]), V(0)),
                weighted = weight * gap;
        first[d] += weighted;
        second[d] = xsimd::fma(weighted, gap, second[d]);
      }
    }
    for (int d = 0; d < size; ++d)
      moments[d * pitch] = {centre[d], xsimd::reduce_add(first[d]), xsimd::reduce_add(second[d])};
  } else {
    double first[kMaxComponents] = {}, second[kMaxComponents] = {};
    Real weight[V::size];
    for (int k = 0; k < count; ++k) {
      if (k % V::size == 0) weights_at(k).store_unaligned(weight);
      if (weight[k % V::size] == 0) continue;
      for (int d = 0; d < size; ++d) {
        const double gap = states[k * size + d] - centre[d], weighted = weight[k % V::size] * gap;
        first[d] += weighted;
        second[d] += weighted * gap;
      }
    }
    for (int d = 0; d < size; ++d) moments[d * pitch] = {centre[d], first[d], second[d]};
  }
}

template <class Arch>
void split_residuals(const Weights& weights, const Residuals& residuals, int tile) {
  const TileSlots slots = weights.slots[tile];
  const int first = tile * kTile, end = smaller(first + kTile, weights.num_particles);
  double before = 0, all_copies = 0, all_remainders = 0;
  for (int k = first; k < end; ++k) {
    double copies = 0, remainder = 0;
    Residuals::split(weights.cumulative[k] - before, slots, copies, remainder);
    before = weights.cumulative[k];
    residuals.copies.cumulative[k] = all_copies += copies;
    residuals.remainders.cumulative[k] = all_remainders += remainder;
  }
  residuals.copies.sums[tile] = {0, all_copies};
  residuals.remainders.sums[tile] = {0, all_remainders};
}

}  // namespace scifuse::smc::cpu
