// A filter's weighted mean and variance. Each tile sums about its heaviest particle, so that a
// state far from zero cancels nothing, and the tiles are merged in double.
#pragma once

#include "scifuse/smc/weights.h"

namespace scifuse::smc {

// Of one component: the sums of weight * (x - centre) and of weight * (x - centre)^2.
struct TileMoments {
  double centre;
  double first;
  double second;
};

struct Moments {
  double mean;
  double variance;
};

SCIFUSE_INLINE Moments moments_of_only_tile(const WeightSum& sum, const TileMoments& tile) {
  const double share = kWeightUnit / sum.total, drift = tile.first * share;
  return {tile.centre + drift, larger(tile.second * share - drift * drift, 0.0)};
}

// moments_of(tile) gives a tile's TileMoments.
template <class Team, class MomentsOf>
SCIFUSE_INLINE Moments merge_moments(const WeightSum& filter, const WeightSum* sums, int tiles,
                                     MomentsOf moments_of) {
  if (tiles == 1) return moments_of_only_tile(filter, moments_of(0));
  const double share = kWeightUnit / filter.total;
  const auto average = [&](auto term) {
    double sum = 0;
    for_own_tiles<Team>(tiles, [&](int tile) {
      const WeightSum own = sums[tile];
      const double value = term(own.total / kWeightUnit, moments_of(tile));
      // A tile that has no weight may hold anything.
      sum += own.exponent - filter.exponent > -100
                 ? rescaling(own.exponent, filter.exponent) * value
                 : 0;
    });
    return Team::scan(sum).total * share;
  };
  const double mean =
      average([](double weight, const TileMoments& m) { return weight * m.centre + m.first; });
  const double variance = average([&](double weight, const TileMoments& m) {
    const double gap = m.centre - mean;
    return m.second + gap * (2 * m.first + gap * weight);
  });
  return {mean, larger(variance, 0.0)};
}

}  // namespace scifuse::smc
