// Weights as whole numbers, held in doubles and small enough that every sum is exact, so the order
// of summation cannot change a bit. A tile of particles is scaled by its own power of two, which
// needs no pass for the filter's largest weight. Tile totals are added in two limbs (87 bits).
#pragma once

#include "scifuse/smc/number.h"
#include "scifuse/smc/team.h"

namespace scifuse::smc {

inline constexpr int kTile = 1024;
inline constexpr int kPadding = 32;  // the most particles that the CPU advances together
// The largest weight of a tile is at most this, so its total is at most 2^52.
inline constexpr double kWeightUnit = 0x1p42;

// The number total * 2^exponent / kWeightUnit.
struct alignas(16) WeightSum {
  double exponent;  // whole; -inf if every weight is zero, +inf if one is invalid
  double total;

  SCIFUSE_INLINE bool usable() const { return is_finite(exponent); }

  // -inf if the weights are zero, and NaN if one is invalid.
  SCIFUSE_INLINE double log() const {
    if (!usable()) return exponent < 0 ? exponent : quiet_nan<double>();
    return exponent * kLn2 + ::log(total / kWeightUnit);
  }

  // Multiplies by a positive number, and never overflows.
  SCIFUSE_INLINE void scale(double factor) {
    constexpr int64_t kFraction = (int64_t{1} << 52) - 1, kUnit = 1023 + 42;
    const auto bits = bit_cast<int64_t>(total * factor);
    exponent += static_cast<int>((bits >> 52) - kUnit);
    total = bit_cast<double>((bits & kFraction) | kUnit << 52);
  }
};

template <class Real>
struct TileScale {
  double exponent;
  Real peak;
  Real shift;

  // NaN and +inf both fail a filter, so either must be passed as +inf.
  SCIFUSE_INLINE explicit TileScale(Real largest_log_weight) {
    constexpr double kHuge = 1.7e308;
    const bool finite = is_finite(largest_log_weight);
    peak = finite ? largest_log_weight : Real(0);
    double log2_peak = peak * kLog2E;
    if constexpr (sizeof(Real) == 8) log2_peak = larger(-kHuge, smaller(log2_peak, kHuge));
    const double whole = ::ceil(log2_peak);
    exponent = finite ? whole : largest_log_weight;
    shift = static_cast<Real>(log2_peak - whole);
  }

  template <class V>
  SCIFUSE_INLINE V log2_weight(const V& log_weight) const {
    using M = Math<V>;
    return M::mul_add(log_weight - M::splat(peak), M::splat(static_cast<Real>(kLog2E)),
                      M::splat(shift));
  }

  // At most 1, and above 1/2 for the heaviest.
  template <class V>
  SCIFUSE_INLINE V weight(const V& log_weight) const {
    return Math<V>::exp2(log2_weight(log_weight));
  }

  // Adding the least number that has no fraction bits rounds without a conversion.
  template <class V>
  static SCIFUSE_INLINE V quantise(const V& weight) {
    using M = Math<V>;
    const V rounder = M::splat(static_cast<Real>(sizeof(Real) == 4 ? 0x1p23 : 0x1p52));
    return M::mul_add(weight, M::splat(static_cast<Real>(kWeightUnit)), rounder) - rounder;
  }
};

// `sum` is of the squares of weights that are at most 1, in a tile of that exponent.
SCIFUSE_INLINE WeightSum sum_of_squares(double exponent, double sum) {
  return {2 * exponent, ::rint(sum * kWeightUnit)};
}

// 2^(from - to), where from <= to. Tiles too light to count give a factor that rounds away.
SCIFUSE_INLINE double rescaling(double from, double to) {
  // Adding this leaves the biased exponent in the low bits.
  return bit_cast<double>(bit_cast<int64_t>(::fmax(from - to, -100.0) + (0x1p52 + 1023)) << 52);
}

// An exact sum of up to 2^18 tile totals, to 2^-59 of the filter's largest weight.
struct Limbs {
  double high = 0;
  double low = 0;

  static SCIFUSE_INLINE Limbs of(const WeightSum& tile, double filter_exponent) {
    const double total = tile.total * rescaling(tile.exponent, filter_exponent);
    const auto round = [](double x, double unit) { return x + 0x1.8p52 * unit - 0x1.8p52 * unit; };
    const double high = round(total, 0x1p18);
    return {high, round(total - high, 0x1p-17)};
  }

  SCIFUSE_INLINE Limbs operator+(const Limbs& b) const { return {high + b.high, low + b.low}; }
  SCIFUSE_INLINE Limbs operator-(const Limbs& b) const { return {high - b.high, low - b.low}; }
  SCIFUSE_INLINE double value() const { return high + low; }
};

// A filter's sum over its tiles, and the running sum along those in [begin, end). Several teams can
// each take such a range, with no word between them.
template <class Team>
class SumOverTiles {
 public:
  SCIFUSE_INLINE SumOverTiles(const WeightSum* sums, int tiles, int begin = 0)
      : sums_(sums), tiles_(tiles), begin_(begin) {
    double exponent = -infinity<double>();
    for_own_tiles<Team>(tiles, [&](int tile) { exponent = larger(exponent, sums[tile].exponent); });
    exponent = Team::max(exponent);
    for_own_tiles<Team>(tiles, [&](int tile) {
      const Limbs weight = Limbs::of(sums[tile], exponent);
      own_ = own_ + weight;
      if (tile < begin) before_ = before_ + weight;
    });
    const Scanned<Limbs> scanned = Team::scan(own_);
    through_ = scanned.through;
    sum_ = {exponent, scanned.total.value()};
  }

  SCIFUSE_INLINE const WeightSum& sum() const { return sum_; }

  // Calls visit(tile, before, through), in one member for each tile, with the running sum at its
  // ends.
  template <class Visit>
  SCIFUSE_INLINE void accumulate(int end, Visit visit) const {
    if (tiles_ <= Team::size()) {
      const int tile = Team::rank();
      if (tile >= begin_ && tile < end) visit(tile, (through_ - own_).value(), through_.value());
    } else if constexpr (!Team::kSmallSums) {
      Limbs carry = Team::scan(before_).total;
      SCIFUSE_NO_UNROLL
      for (int first = begin_; first < end; first += Team::size()) {
        const int tile = first + Team::rank();
        const Limbs own = tile < end ? Limbs::of(sums_[tile], sum_.exponent) : Limbs{};
        const Scanned<Limbs> scanned = Team::scan(own);
        const Limbs through = carry + scanned.through;
        if (tile < end) visit(tile, (through - own).value(), through.value());
        carry = carry + scanned.total;
      }
    }
  }

 private:
  const WeightSum* sums_;
  int tiles_, begin_;
  Limbs own_, before_, through_;
  WeightSum sum_;
};

}  // namespace scifuse::smc
