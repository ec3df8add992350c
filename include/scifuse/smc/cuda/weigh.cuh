// Sums the weights of a block's tiles. Each thread has kItems consecutive ones.
#pragma once

#include "scifuse/smc/cuda/rows.cuh"

namespace scifuse::smc::cuda {

// A thread's cumulative weights, with the sum before them at index 0.
struct Cumulative {
  double at[kItems + 1];

  static __device__ Cumulative load(const double* tile) {
    const auto items = own_items(const_cast<double*>(tile));
    Cumulative loaded{{threadIdx.x > 0 ? tile[threadIdx.x * kItems - 1] : 0}};
    SCIFUSE_UNROLL
    for (int k = 0; k < kItems; ++k) loaded.at[k + 1] = items.element[k];
    return loaded;
  }

  __device__ void store(double* tile) const {
    Vector<double, kItems> items;
    SCIFUSE_UNROLL
    for (int k = 0; k < kItems; ++k) items.element[k] = at[k + 1];
    own_items(tile) = items;
  }

  __device__ void add(double before) {
    at[0] = before;
    SCIFUSE_UNROLL
    for (int k = 1; k <= kItems; ++k) at[k] += before;
  }
};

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

// Each warp's part of its tile's sums, in shared memory. Every thread calls offer_peak(), then
// offer_sum(), and then any whole warp may read the sums; the block synchronises between each.
template <class Real, int Tiles = 1>
struct TileReduction {
  double total[Tiles * kTileWarps];
  Real peak[Tiles * kTileWarps];
  Real square[Tiles * kTileWarps];

  static __device__ int own_tile() { return Tiles > 1 ? warp_index() / kTileWarps : 0; }

  // Once, for the warps that a short tile lacks.
  __device__ void open() {
    if (BlockTeam::rank() < warp_count() || BlockTeam::rank() >= Tiles * kTileWarps) return;
    total[threadIdx.x] = square[threadIdx.x] = 0;
    peak[threadIdx.x] = -infinity<Real>();
  }

  __device__ void offer_peak(const Vector<Real, kItems>& log_weights) {
    const Real largest = warp_max(peak_of(log_weights));
    if (lane_index() == 0) peak[warp_index()] = largest;
  }

  __device__ TileScale<Real> scale(int tile = own_tile()) const {
    const auto peaks = reinterpret_cast<const Vector<Real, kTileWarps>*>(peak)[tile];
    Real largest = peaks.element[0];
    SCIFUSE_UNROLL
    for (int w = 1; w < kTileWarps; ++w) largest = fmax(largest, peaks.element[w]);
    return TileScale<Real>(largest);
  }

  // Returns the thread's own running sum, and at index 0 the sum before it within the warp.
  __device__ Cumulative offer_sum(const TileScale<Real>& scale, const Vector<Real, kItems>& log_weights, bool squares) {
    Cumulative own;
    Real sum_of_squares = 0;
    SCIFUSE_UNROLL
    for (int k = 0; k < kItems; ++k) {
      const Real weight = scale.weight(log_weights.element[k]);
      const double whole = scale.quantise(weight);
      own.at[k + 1] = k == 0 ? whole : own.at[k] + whole;
      sum_of_squares = Math<Real>::mul_add(weight, weight, sum_of_squares);
    }
    const double through = warp_scan(own.at[kItems]);
    own.at[0] = through - own.at[kItems];
    if (lane_index() == 31) total[warp_index()] = through;
    if (squares) {
      sum_of_squares = warp_sum(sum_of_squares);
      if (lane_index() == 0) square[warp_index()] = sum_of_squares;
    }
    return own;
  }

  // Turns what offer_sum() returned into cumulative weights, and returns the tile's total.
  __device__ double finish(Cumulative& own) const {
    const double part = total[own_tile() * kTileWarps + lane_index() % kTileWarps];
    const double through = warp_scan<kTileWarps>(part);
    own.add(own.at[0] + from_lane(through - part, warp_index() % kTileWarps));
    return from_lane(through, kTileWarps - 1);
  }

  // These two are for any one thread.
  __device__ WeightSum sum(int tile) const { return {scale(tile).exponent, add_up<double>(total, tile)}; }
  __device__ WeightSum squares(const TileScale<Real>& scale, int tile) const {
    return scale.squares(add_up<Real>(square, tile));
  }

 private:
  template <class T>
  static __device__ T add_up(const T* parts, int tile) {
    const auto all = reinterpret_cast<const Vector<T, kTileWarps>*>(parts)[tile];
    const T* x = all.element;
    return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]));
  }
} __align__(16);

template <class Real>
struct WeighedTile {
  TileScale<Real> scale;
  Cumulative cumulative;
  WeightSum sum;
};

// All the stages. between(scale) runs in every thread between the two barriers.
template <class Real, int Tiles, class Between>
__device__ WeighedTile<Real> weigh(TileReduction<Real, Tiles>& reduction, const Vector<Real, kItems>& log_weights,
                                   bool squares, Between between) {
  reduction.offer_peak(log_weights);
  __syncthreads();
  const TileScale<Real> scale = reduction.scale();
  Cumulative cumulative = reduction.offer_sum(scale, log_weights, squares);
  between(scale);
  __syncthreads();
  const double total = reduction.finish(cumulative);
  return {scale, cumulative, {scale.exponent, total}};
}

template <class Real, int Tiles>
__device__ WeighedTile<Real> weigh(TileReduction<Real, Tiles>& reduction, const Vector<Real, kItems>& log_weights, bool squares = false) {
  return weigh(reduction, log_weights, squares, [](const TileScale<Real>&) {});
}

__device__ inline void publish(const Weights& weights, int tile, const Cumulative& cumulative, const WeightSum& sum) {
  cumulative.store(weights.cumulative + tile * kTile);
  if (BlockTeam::rank() == 0) weights.sums[tile] = sum;
}

__device__ __noinline__ inline void split_residuals(Weights weights, Residuals residuals, int tile) {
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
    parts[which].add(scanned.through - parts[which].at[kItems]);
    publish(which ? residuals.remainders : residuals.copies, tile, parts[which], {0, scanned.total});
  }
}

}  // namespace scifuse::smc::cuda
