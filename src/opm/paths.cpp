#include "opm/paths.h"

namespace scifuse::opm {
namespace {

constexpr int kMostShallowDepth = 64;

bool can_fold(const Plan& plan, const Problem& p) {
  return !plan.device.is_cuda() || (p.hidden <= kHidden && p.depth <= kMostShallowDepth);
}

bool can_fuse(const Plan& plan, const Problem& p) {
  return plan.device.compute_capability == 90 && plan.product_dtype != DType::float64 &&
         p.hidden <= kHidden && p.pair_channels % 8 == 0;
}

// How many times over each multiprocessor runs a round of the small shallow kernel.
double small_rounds(const Plan& plan, const Problem& p, int64_t items) {
  return static_cast<double>(items) * ceil_div(p.side[0].count, kSmallRows) *
         ceil_div(p.side[1].count, kSmallColumns) * ceil_div(p.pair_channels, kSmallChannels) *
         ceil_div(p.depth, 8) / plan.device.multiprocessors;
}

// Microseconds, without the projections, fitted to a grid of depths and widths on an H100.
class GpuTimes {
 public:
  GpuTimes(const Plan& plan, const Args& args, int64_t items)
      : plan_(plan),
        p_(sizes_of(plan, args, Path::fused)),
        items_(items),
        pairs_(static_cast<double>(items) * p_.side[0].count * p_.side[1].count),
        multiprocessors_(plan.device.multiprocessors),
        single_(plan.product_dtype == DType::float32),
        tf32_(args.allow_tf32 || plan.product_dtype == DType::float16) {}

  double fused() const {
    const double widths = ceil_div(p_.pair_channels, kTileChannels);
    const double inner = p_.padded_depth * (single_ ? widths : 1) + widths * kTileChannels;
    const double products =
        inner * kTileRows * kTileColumns * p_.padded_hidden * p_.padded_hidden * (single_ ? 6 : 1);
    const double waves = static_cast<double>(items_) * kClusterTiles *
                         ceil_div(p_.side[0].count, kClusterRows) *
                         ceil_div(p_.side[1].count, kTileColumns) / multiprocessors_;
    // The card is limited by its power, so idle multiprocessors let the others run faster.
    return 10 + (products / kHalfRate + widths) * larger(waves, 0.85 * std::ceil(waves));
  }

  double shallow() const {
    const double slowness = single_ ? 3.6 : 1;
    if (is_small(plan_, p_, items_))
      return 4.5 + larger(small_rounds(plan_, p_, items_), 0.2 * p_.depth) * (0.3 + slowness);
    const double cells = static_cast<double>(items_) * p_.side[1].count;
    // Folding a cell takes as long as 200 more rows would.
    const double products =
        cells * (round_up(p_.side[0].count, 64) + 200) * kHidden * round_up(p_.pair_channels, 64);
    return 6 + slowness * p_.depth * larger(products / (multiprocessors_ * 6e5), 1.0) +
           pairs_ * p_.pair_channels * size_of(plan_.product_dtype) / kByteRate;
  }

  double general() const {
    const double outer = pairs_ * round_up(p_.hidden, 8) * round_up(p_.hidden, 8);
    const bool plain = single_ && !tf32_;
    const double rate = multiprocessors_ * (plain ? 1.5e5 : single_ ? 1.1e6 : 2.3e6);
    return (plain ? 45 : 14) + outer * (single_ || tf32_ ? 12 : 6) / kByteRate +
           larger(outer * (p_.depth + p_.pair_channels) / rate, plain ? 0.11 * p_.depth : 0);
  }

 private:
  static constexpr double kHalfRate = 2.55e6;  // multiply-adds of one multiprocessor
  static constexpr double kByteRate = 3.5e6;

  const Plan& plan_;
  Problem p_;
  int64_t items_;
  double pairs_, multiprocessors_;
  bool single_, tf32_;
};

}  // namespace

bool is_small(const Plan& plan, const Problem& p, int64_t items) {
  // The larger kernel takes each row of the alignment in turn, however few its pairs.
  return plan.product_dtype != DType::float64 &&
         small_rounds(plan, p, items) <= 1.25 + 0.8 * p.depth;
}

Path choose_path(const Plan& plan, const Args& args, int64_t items, std::optional<Path> prefer) {
  const Problem p = sizes_of(plan, args, Path::general);
  if (prefer == Path::general || (prefer == Path::shallow && can_fold(plan, p)) ||
      (prefer == Path::fused && can_fuse(plan, p))) {
    return *prefer;
  }
  if (plan.device.is_cuda() && plan.product_dtype != DType::float64) {
    const GpuTimes times(plan, args, items);
    const double general = times.general();
    const double fused = can_fuse(plan, p) ? times.fused() : infinity<double>();
    if (can_fold(plan, p) && times.shallow() < smaller(fused, general)) return Path::shallow;
    return fused <= general ? Path::fused : Path::general;
  }
  // Multiply-adds a pair.
  double folded =
      static_cast<double>(p.depth) * (plan.device.is_cuda() ? kHidden : p.hidden) * p.pair_channels;
  if (!plan.device.is_cuda()) {
    // Each row folds W, and the call first transposes it, which is slow.
    const double columns = p.side[1].count,
                 pairs = static_cast<double>(items) * p.side[0].count * columns;
    folded += folded * p.hidden / columns + 32.0 * p.hidden * p.hidden * p.pair_channels / pairs;
  }
  const double plain = static_cast<double>(p.hidden) * p.hidden * (p.depth + p.pair_channels);
  return can_fold(plan, p) && p.depth <= kMostShallowDepth && folded < plain ? Path::shallow
                                                                             : Path::general;
}

}  // namespace scifuse::opm
