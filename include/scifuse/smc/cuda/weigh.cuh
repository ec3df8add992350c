// Sums the weights of a block's tiles. Each thread has kItems consecutive ones.
#pragma once

#include "scifuse/smc/cuda/rows.cuh"

namespace scifuse::smc::cuda {

// A thread's cumulative weights, with the sum before them at index 0.
struct Cumulative {
  double at[kItems + 1];

  static __device__ Cumulative load(const double* tile) {
    Cumulative loaded;
    const double before_warp = warp_index() > 0 ? tile[chunk_start() - 1] : 0;
    SCIFUSE_UNROLL
    for (int k = 0; k < kItems; k += 2) {
      const Vector<double, 2> two = pair(const_cast<double*>(tile), k);
      loaded.at[k + 1] = two.element[0];
      loaded.at[k + 2] = two.element[1];
    }
    const double before = __shfl_up_sync(kFullWarp, loaded.at[kItems], 1);
    loaded.at[0] = lane_index() > 0 ? before : before_warp;
    return loaded;
  }

  __device__ void store(double* tile) const {
    SCIFUSE_UNROLL
    for (int k = 0; k < kItems; k += 2) pair(tile, k) = {{at[k + 1], at[k + 2]}};
  }

  __device__ double own_total() const { return at[kItems] - at[0]; }

  __device__ void start_from(double before) {
    const double shift = before - at[0];
    at[0] = before;
    SCIFUSE_UNROLL
    for (int k = 1; k <= kItems; ++k) at[k] += shift;
  }

 private:
  static __device__ Vector<double, 2>& pair(double* tile, int k) {
    return *reinterpret_cast<Vector<double, 2>*>(tile + Weights::stored_at(threadIdx.x * kItems) +
                                                 Weights::stored_at(k));
  }
};

template <class Real>
__device__ void lower(Vector<Real, kItems>& log_weights, Real shift) {
  auto lowered = log_weights;
  SCIFUSE_UNROLL
  for (Real& log_weight : lowered.element) log_weight -= shift;
  log_weights = lowered;
}

// +inf if any is NaN.
template <class Real>
__device__ Real peak_of(const Vector<Real, kItems>& log_weights) {
  Real peak = log_weights.element[0];
  SCIFUSE_UNROLL
  for (int k = 1; k < kItems; ++k) {
    const Real next = log_weights.element[k];
    if constexpr (sizeof(Real) == 4) {
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(peak) : "f"(next));
    } else {
      peak = is_nan(next) ? next : larger(peak, next);
    }
  }
  return is_nan(peak) ? infinity<Real>() : peak;
}

template <class Real>
__device__ Vector<Real, kItems> weights_of(const TileScale<Real>& scale,
                                           Vector<Real, kItems> log_weights) {
  SCIFUSE_UNROLL
  for (Real& each : log_weights.element) each = scale.weight(each);
  return log_weights;
}

// A thread's own running sum, from any start.
template <class Real>
__device__ Cumulative running_sum(const Vector<Real, kItems>& weights) {
  Cumulative own;
  own.at[0] = 0x1p52;
  SCIFUSE_UNROLL
  for (int k = 0; k < kItems; ++k) {
    const Real weight = weights.element[k];
    // From that start the sum itself rounds to whole numbers. It would break the ties of equal
    // weights unequally, but in float32 the heaviest have no fraction.
    if constexpr (sizeof(Real) == 8) {
      own.at[k + 1] = own.at[k] + TileScale<Real>::quantise(weight);
    } else {
      // Moving the bits leaves a double 2^896 too small, and is quicker than a conversion.
      uint32_t high, low;
      Words<uint32_t>::multiply(__float_as_uint(weight), 1U << 29, high, low);
      own.at[k + 1] = fma(__hiloint2double(high, low), kWeightUnit * 0x1p896, own.at[k]);
    }
  }
  return own;
}

// That sum, and if wanted the sum of the squared weights over each run of `lanes` lanes.
template <class Real>
__device__ Cumulative accumulate(const TileScale<Real>& scale,
                                 const Vector<Real, kItems>& log_weights, bool wanted,
                                 Real& squares, int lanes = 32) {
  const auto weights = weights_of(scale, log_weights);
  const Cumulative own = running_sum(weights);
  squares = 0;
  if (wanted) {
    Real sum = 0;
    SCIFUSE_UNROLL
    for (const Real weight : weights.element) sum = Math<Real>::mul_add(weight, weight, sum);
    squares = warp_sum(sum, lanes);
  }
  return own;
}

// Each warp's part of the tile's sums, in shared memory. The warps that have particles call
// offer_peak(), synchronise, and call offer_sum(). After another barrier any thread may read the
// sums.
template <class Real>
struct alignas(16) TileReduction {
  Vector<double, kTileWarps> total;
  Vector<Real, kTileWarps> peak, square;
  double exponent;

  // Once, for the chunks that a short tile lacks.
  __device__ void open(int chunks, int rank = BlockTeam::rank()) {
    if (rank < chunks || rank >= kTileWarps) return;
    total.element[rank] = square.element[rank] = 0;
    peak.element[rank] = -infinity<Real>();
  }

  // All the stages. after_peaks() and after_sums(scale) must each end in a barrier.
  template <class AfterPeaks, class AfterSums>
  __device__ Cumulative weigh(const Vector<Real, kItems>& log_weights, bool squares,
                              AfterPeaks after_peaks, AfterSums after_sums) {
    offer_peak(log_weights);
    after_peaks();
    const TileScale<Real> found = scale();
    const Offer offer = offer_sum(found, log_weights, squares);
    after_sums(found);
    return within_tile(offer);
  }

  __device__ void offer_peak(const Vector<Real, kItems>& log_weights, int chunk = warp_index()) {
    const Real largest = warp_max(peak_of(log_weights));
    if (lane_index() == 0) peak.element[chunk] = largest;
  }

  __device__ TileScale<Real> scale() const {
    return TileScale<Real>(reduce(peak, [](Real a, Real b) { return fmax(a, b); }));
  }

  struct Offer {
    Cumulative own;
    double before;  // within the warp
  };

  __device__ Offer offer_sum(const TileScale<Real>& scale, const Vector<Real, kItems>& log_weights,
                             bool squares, int chunk = warp_index()) {
    Real warp_squares;
    const Cumulative own = accumulate(scale, log_weights, squares, warp_squares);
    const auto sums = warp_sums(own.own_total());
    if (lane_index() == 31) total.element[chunk] = sums.element[1];
    if (chunk == 0 && lane_index() == 0) exponent = scale.exponent;
    if (squares && lane_index() == 0) square.element[chunk] = warp_squares;
    return {own, sums.element[0]};
  }

  __device__ Cumulative within_tile(Offer offer, int chunk = warp_index()) const {
    const auto totals = total;
    SCIFUSE_UNROLL
    for (int w = 0; w + 1 < kTileWarps; ++w)
      offer.before = fma(totals.element[w], one_if(chunk > w), offer.before);
    offer.own.start_from(offer.before);
    return offer.own;
  }

  __device__ WeightSum sum() const {
    return {exponent, reduce(total, [](double a, double b) { return a + b; })};
  }
  __device__ WeightSum squares() const {
    return sum_of_squares(exponent, reduce(square, [](Real a, Real b) { return a + b; }));
  }

 private:
  template <class T, class Combine>
  static __device__ T reduce(Vector<T, kTileWarps> parts, Combine combine) {
    SCIFUSE_UNROLL
    for (int half = kTileWarps / 2; half > 0; half /= 2) {
      SCIFUSE_UNROLL
      for (int w = 0; w < half; ++w)
        parts.element[w] = combine(parts.element[w], parts.element[w + half]);
    }
    return parts.element[0];
  }
};

// In a block whose every warp has particles. between(scale) runs before the second barrier.
template <class Real, class Between>
__device__ Cumulative weigh(TileReduction<Real>& reduction, const Vector<Real, kItems>& log_weights,
                            bool squares, Between between) {
  return reduction.weigh(log_weights, squares, BlockTeam::sync, [&](const TileScale<Real>& scale) {
    between(scale);
    __syncthreads();
  });
}

__device__ inline void publish(const Weights& weights, int tile, const Cumulative& cumulative,
                               const WeightSum& sum) {
  cumulative.store(weights.cumulative + tile * kTile);
  if (BlockTeam::rank() == 0) weights.sums[tile] = sum;
}

__device__ __noinline__ inline void split_residuals(Weights weights, Residuals residuals,
                                                    int tile) {
  const Cumulative given = Cumulative::load(weights.cumulative + tile * kTile);
  const TileSlots slots = weights.slots[tile];
  Cumulative parts[2] = {};
  SCIFUSE_UNROLL
  for (int k = 0; k < kItems; ++k) {
    Residuals::split(given.at[k + 1] - given.at[k], slots, parts[0].at[k + 1], parts[1].at[k + 1]);
    parts[0].at[k + 1] += parts[0].at[k];
    parts[1].at[k + 1] += parts[1].at[k];
  }
  SCIFUSE_UNROLL
  for (int which = 0; which < 2; ++which) {
    const Scanned<double> scanned = BlockTeam::scan(parts[which].at[kItems]);
    parts[which].start_from(scanned.through - parts[which].at[kItems]);
    publish(which ? residuals.remainders : residuals.copies, tile, parts[which],
            {0, scanned.total});
  }
}

}  // namespace scifuse::smc::cuda
