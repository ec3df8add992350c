// Where systematic resampling puts each particle. Slot i takes the first particle whose cumulative
// weight exceeds (i + u) / P of the total.
//
// Weights are whole numbers, held in doubles and small enough that every sum is exact, so the order
// of summation cannot change a bit. A tile of particles is scaled by its own power of two, which
// needs no pass for the filter's largest weight. Tile totals are added in two limbs (87 bits).
#pragma once

#include "scifuse/smc/number.h"

namespace scifuse::smc {

inline constexpr int kTile = 1024;
// The largest weight of a tile is at most this, so its total is at most 2^52.
inline constexpr double kWeightUnit = 0x1p42;
inline constexpr double kLog2E = 1.4426950408889634;
inline constexpr double kLn2 = 0.6931471805599453;

// NaN and +inf both fail a filter, so one maximum finds either.
template <class Real>
SCIFUSE_INLINE Real peak_of(Real peak, Real log_weight) {
  return is_nan(log_weight) ? infinity<Real>() : larger(peak, log_weight);
}

template <class Real>
struct TileScale {
  double exponent;  // whole; -inf if every weight is zero, +inf if one is invalid
  Real peak;
  Real shift;

  SCIFUSE_INLINE explicit TileScale(Real largest_log_weight) {
    constexpr double kHuge = 1.7e308;
    const bool finite = largest_log_weight - largest_log_weight == 0;
    peak = finite ? largest_log_weight : Real(0);
    const double log2_peak = larger(-kHuge, smaller(peak * kLog2E, kHuge));
    const double whole = ::ceil(log2_peak);
    exponent = finite ? whole : largest_log_weight;
    shift = static_cast<Real>(log2_peak - whole);
  }

  template <class V>
  SCIFUSE_INLINE V quantise(const V& log_weight) const {
    using M = Math<V>;
    const V log2_weight = M::mul_add(log_weight - M::splat(peak),
                                     M::splat(static_cast<Real>(kLog2E)), M::splat(shift));
    return M::nearest(M::exp2(log2_weight) * M::splat(static_cast<Real>(kWeightUnit)));
  }
};

// A sum of weights: total * 2^exponent / kWeightUnit.
struct WeightSum {
  double exponent;
  double total;

  SCIFUSE_INLINE bool usable() const { return exponent - exponent == 0; }
};

// An exact sum of up to 2^18 tile totals, to 2^-59 of the filter's largest weight.
struct Limbs {
  double high = 0;
  double low = 0;

  static SCIFUSE_INLINE Limbs of(const WeightSum& tile, double filter_exponent) {
    const double total = tile.total * rescaling(tile.exponent, filter_exponent);
    const double high = ::rint(total * 0x1p-18) * 0x1p18;
    return {high, ::rint((total - high) * 0x1p17) * 0x1p-17};
  }

  // 2^(from - to), where from <= to. Tiles too light to count give a factor that rounds away.
  static SCIFUSE_INLINE double rescaling(double from, double to) {
    const auto power = static_cast<int>(::fmax(from - to, -100.0));
    const int64_t bits = static_cast<int64_t>(1023 + power) << 52;
#ifdef __CUDA_ARCH__
    return __longlong_as_double(bits);
#else
    return __builtin_bit_cast(double, bits);
#endif
  }

  SCIFUSE_INLINE Limbs operator+(const Limbs& b) const { return {high + b.high, low + b.low}; }
  SCIFUSE_INLINE Limbs operator-(const Limbs& b) const { return {high - b.high, low - b.low}; }
  SCIFUSE_INLINE double value() const { return high + low; }
};

// The output slots [begin, end) that one tile fills.
struct TileSlots {
  double origin;
  double slope;
  double total;
  int begin;
  int end;

  // Its ceiling, capped at `end`, is the slot after a particle's last. Reaching the tile's total
  // gives `end` whatever the rounding, so no slot is left for a particle of weight zero.
  template <class V>
  SCIFUSE_INLINE V position(const V& cumulative) const {
    return Math<V>::mul_add(cumulative, Math<V>::splat(slope), Math<V>::splat(origin));
  }
};

class Systematic {
 public:
  // Positions are shrunk by a little more than their rounding error, so that exact ties (equal
  // weights with u = 0) fall on the right side; u is kept as far below 1.
  SCIFUSE_INLINE Systematic(const WeightSum& filter, int num_slots, double uniform)
      : exponent_(filter.exponent),
        slots_per_weight_(num_slots * (1 - 0x1p-49) / filter.total),
        uniform_(::fmin(::fmax(uniform, 0.0), 1 - num_slots * 0x1p-47)) {}

  // `before` and `through` are the filter's cumulative weight at the tile's two ends.
  SCIFUSE_INLINE TileSlots slots(const WeightSum& tile, double before, double through) const {
    const double origin = before * slots_per_weight_ - uniform_;
    return {origin, slots_per_weight_ * Limbs::rescaling(tile.exponent, exponent_), tile.total,
            static_cast<int>(::ceil(origin)),
            static_cast<int>(::ceil(through * slots_per_weight_ - uniform_))};
  }

 private:
  double exponent_;
  double slots_per_weight_;
  double uniform_;
};

// The logarithm of posterior / prior: -inf if every weight is zero, NaN if one is invalid.
SCIFUSE_INLINE double log_ratio(const WeightSum& posterior, const WeightSum& prior) {
  if (!posterior.usable()) return posterior.exponent < 0 ? posterior.exponent : quiet_nan<double>();
  return (posterior.exponent - prior.exponent) * kLn2 + ::log(posterior.total / prior.total);
}

}  // namespace scifuse::smc
