// Sums one tile's weights and moments. Log-weights are padded with -inf to a multiple of kPadding.
#pragma once

#include <algorithm>

#include "scifuse/smc/cpu/lanes.h"
#include "scifuse/smc/io.h"
#include "scifuse/smc/limits.h"

namespace scifuse::smc::cpu {

// The given log-weights of a tile, or null if they do not lie side by side.
template <class Arch, class Real>
const Real* dense_log_weights(const Io<Real>& io, uint32_t item, int tile) {
  if (!io.log_weights.data || io.log_weights.stride[0] != 1) return nullptr;
  return io.log_weights.template at<Real>(io.batch, item) + int64_t{tile} * kTile;
}

template <class Arch, class Real>
SCIFUSE_INLINE void load_log_weights(const Io<Real>& io, uint32_t item, int tile, Real* to) {
  const int count = io.tile_size(tile);
  if (!io.log_weights.data) {
    std::fill_n(to, count, io.equal_log_weight);
    return;
  }
  const int64_t stride = io.log_weights.stride[0];
  const Real* from =
      io.log_weights.template at<Real>(io.batch, item) + int64_t{tile} * kTile * stride;
  for (int k = 0; k < count; ++k) to[k] = from[k * stride];
}

template <class Arch, class Real>
void pad_log_weights(Real* log_weights, int count) {
  std::fill(log_weights + count, log_weights + round_up(count, kPadding), -infinity<Real>());
}

template <class Real>
struct WeighedTile {
  Real peak;  // the largest log-weight
  WeightSum sum;
  WeightSum squares;
  alignas(64) Real padded[kPadding + kTile];

  // The quantised weights, which follow a zero.
  SCIFUSE_INLINE Real* wholes() { return padded + kPadding; }
  SCIFUSE_INLINE const Real* wholes() const { return padded + kPadding; }
};

// Each lane holds a sum of squares of quantised weights.
template <class V>
SCIFUSE_INLINE WeightSum total_squares(double exponent, const V& squares) {
  return sum_of_squares(exponent, xsimd::reduce_add(squares) / (kWeightUnit * kWeightUnit));
}

// Writes the cumulative weights, if asked.
template <class Arch, class Real>
WeighedTile<Real> weigh_tile(const Real* log_weights, int count, double* cumulative) {
  using V = xsimd::batch<Real, Arch>;
  using Wide = xsimd::batch<double, Arch>;
  constexpr int kBatches = smaller<int>(4, kPadding / V::size), kLanes = kBatches * V::size;
  using Batches = Pack<V, kBatches>;
  const auto batches_at = [&](int64_t k) __attribute__((always_inline)) {
    return Batches::from([&](int n) { return V::load_unaligned(log_weights + k + n * V::size); });
  };
  Batches peaks = Math<Batches>::splat(-infinity<Real>());
  typename V::batch_bool_type invalid(false);
  for (int64_t k = 0; k < count; k += kLanes) {
    const Batches x = batches_at(k);
    SCIFUSE_UNROLL
    for (int n = 0; n < kBatches; ++n) {
      peaks.lane[n] = xsimd::max(peaks.lane[n], x.lane[n]);
      invalid = invalid | xsimd::isnan(x.lane[n]);
    }
  }
  V peak = peaks.lane[0];
  for (int n = 1; n < kBatches; ++n) peak = xsimd::max(peak, peaks.lane[n]);
  const TileScale<Real> scale(xsimd::any(invalid) ? infinity<Real>() : xsimd::reduce_max(peak));

  WeighedTile<Real> tile;
  Real* const wholes = tile.wholes();
  wholes[-1] = 0;
  V squares(0);
  for (int64_t k = 0; k < count; k += kLanes) {
    const Batches whole = scale.quantise(scale.weight(batches_at(k)));
    SCIFUSE_UNROLL
    for (int n = 0; n < kBatches; ++n) {
      whole.lane[n].store_aligned(wholes + k + n * V::size);
      // Squaring the whole numbers rather than the weights meets no subnormal, which would be slow.
      squares = xsimd::fma(whole.lane[n], whole.lane[n], squares);
    }
  }

  Wide total(0);
  RunningScan<Wide, 2> scan;
  for (int64_t k = 0; k < count; k += 2 * Wide::size) {
    const auto at = [&](int j) { return load_widened<Wide>(wholes + k + j); };
    constexpr int kNext = Wide::size;
    if (!cumulative) {
      total += at(0) + at(kNext);
      continue;
    }
    scan.next(at(-1) + at(0), std::plus<>()).store_unaligned(cumulative + k);
    scan.next(at(kNext - 1) + at(kNext), std::plus<>()).store_unaligned(cumulative + k + kNext);
  }
  tile.peak = scale.peak;
  tile.sum = {scale.exponent, cumulative ? cumulative[count - 1] : xsimd::reduce_add(total)};
  tile.squares = total_squares(scale.exponent, squares);
  return tile;
}

// A filter's sum, from those of its tiles.
SCIFUSE_INLINE WeightSum sum_tiles(const WeightSum* sums, int tiles) {
  return tiles == 1 ? sums[0] : SumOverTiles<SoloTeam>(sums, tiles).sum();
}

// Weights::place().
SCIFUSE_INLINE WeightSum place_tiles(const Weights& weights, int num_slots, double offset) {
  if (weights.tiles() > 1) return weights.place<SoloTeam>(num_slots, offset);
  weights.slots[0] = Positions(weights.sums[0], num_slots, offset).of_only_tile();
  return weights.sums[0];
}

// `states` has a row of `Width` (or of `size`, if that is 0) for each lane of whole batches.
// Component d goes to moments[d * pitch].
template <class Arch, int Width, class Real>
void sum_moments(const WeighedTile<Real>& tile, const Real* log_weights, const Real* states,
                 int count, int size, TileMoments* moments, int64_t pitch) {
  using V = xsimd::batch<Real, Arch>;
  const Real* heaviest = std::find(log_weights, log_weights + count - 1, tile.peak);
  const Real* centre = states + (heaviest - log_weights) * (Width > 0 ? Width : size);
  const auto weights_at = [&](int k) __attribute__((always_inline)) {
    return V::load_aligned(tile.wholes() + k) * V(1 / kWeightUnit);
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
