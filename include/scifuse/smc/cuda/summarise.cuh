// Sums the moments of a block's tile (moments.h), after their weights.
#pragma once

#include "scifuse/smc/cuda/weigh.cuh"

namespace scifuse::smc::cuda {

// Sums N values over the warp, halving at each step the number that a lane carries. Lane l receives
// the sum of value l / (32 / N).
template <int N, int Step = 16, class Real>
__device__ Real sum_each(const Real* values) {
  if constexpr (N == 1) {
    return warp_sum(values[0], 2 * Step);
  } else {
    const bool upper = (lane_index() & Step) != 0;
    Real kept[N / 2];
    SCIFUSE_UNROLL
    for (int k = 0; k < N / 2; ++k) {
      const Real low = values[k], high = values[N / 2 + k];
      kept[k] = (upper ? high : low) + __shfl_xor_sync(kFullWarp, upper ? low : high, Step);
    }
    return sum_each<N / 2, Step / 2>(kept);
  }
}

// In order, with the block synchronising between each: reset(), nominate(), sum(), of().
template <class Real>
struct Summary {
  int* heaviest;
  Real* parts;  // [warps, 3, pitch]: the first and second moments, and the centre
  int size;
  int warps;

  __device__ int pitch() const { return (size + 3) & -4; }

  __device__ void reset(int chunk = warp_index()) const {
    if (chunk == 0 && lane_index() == 0) *heaviest = kTile;
  }

  __device__ void nominate(const TileScale<Real>& scale, const Vector<Real, kItems>& log_weights,
                           int chunk = warp_index()) const {
    int own = kItems;
    SCIFUSE_UNROLL
    for (int k = kItems - 1; k >= 0; --k) own = log_weights.element[k] == scale.peak ? k : own;
    if (own < kItems) atomicMin(heaviest, chunk * kChunk + lane_index() * kItems + own);
  }

  // For states of `Width`, or of run-time size if that is 0.
  template <int Width, class States>
  __device__ void sum(const TileScale<Real>& scale, const Real* log_weights, const States& states,
                      int chunk = warp_index()) const {
    constexpr int N = Width > 0 ? smaller(Width, 4) : 4;  // components at a time
    const int nominated = *heaviest;
    const int centre_row = nominated < kTile ? nominated : 0;
    Real weight[kItems];
    int row[kItems];
    SCIFUSE_UNROLL
    for (int k = 0; k < kItems; ++k) {
      const int own = striped_row(k, chunk * kChunk);
      weight[k] = scale.weight(log_weights[own]);
      row[k] = weight[k] > 0 ? own : centre_row;  // a particle of no weight may hold anything
    }
    Real* const own = parts + chunk * 3 * pitch();
    SCIFUSE_NO_UNROLL
    for (int first = 0; first < (Width == N ? 1 : size); first += N) {
      const auto centre = states.template components<N>(centre_row, first);
      Real sums[2 * N] = {};
      SCIFUSE_UNROLL
      for (int k = 0; k < kItems; ++k) {
        const auto x = states.template components<N>(row[k], first);
        SCIFUSE_UNROLL
        for (int d = 0; d < N; ++d) {
          const Real gap = x.element[d] - centre.element[d], weighted = weight[k] * gap;
          sums[d] = k == 0 ? weighted : sums[d] + weighted;
          sums[N + d] = Math<Real>::mul_add(weighted, gap, sums[N + d]);
        }
      }
      const Real total = sum_each<2 * N>(sums);
      const unsigned which = lane_index() / (16U / N);
      if (lane_index() % (16 / N) == 0) own[which / N * pitch() + first + which % N] = total;
      if (lane_index() == 0)
        *reinterpret_cast<Vector<Real, N>*>(own + 2 * pitch() + first) = centre;
    }
  }

  __device__ TileMoments of(int d) const {
    const Real* part = parts + d;
    Real first = 0, second = 0;
    SCIFUSE_UNROLL
    for (int w = 0; w < kTileWarps; ++w) {
      if (w >= warps) continue;
      first += part[3 * w * pitch()];
      second += part[(3 * w + 1) * pitch()];
    }
    return {part[2 * pitch()], first, second};
  }
};

}  // namespace scifuse::smc::cuda
