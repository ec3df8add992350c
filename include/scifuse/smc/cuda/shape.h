// The size of a GPU block and of its shared memory, which the plan needs as well as the kernels.
#pragma once

#include "scifuse/smc/step.h"

namespace scifuse::smc {

// More particles a thread make the scans cheaper, but leave fewer warps to hide latency.
inline constexpr int kItems = 4;
inline constexpr int kTileThreads = kTile / kItems;
// Slots that a block resamples at a time: twice a tile, so that an average tile needs one round.
inline constexpr int kWindowItems = 2 * kItems;
// The most tiles of a filter that the resident kernel takes: Hopper's largest cluster.
inline constexpr int kMaxClusterTiles = 16;

SCIFUSE_INLINE int tile_threads(int num_particles) {
  return round_up(ceil_div(smaller(num_particles, kTile), kItems), 32);
}

// The padding keeps a warp's 16-byte accesses to different rows in different banks.
template <class Real>
SCIFUSE_INLINE constexpr int shared_pitch(int width) {
  constexpr int kVector = 16 / sizeof(Real);
  return width > kVector ? width + kVector : width;
}

// States, two arrays of log-weights, and scratch; a model of run-time size has only the log-weights.
template <class Model>
SCIFUSE_INLINE int tile_bytes(const typename Model::Params& params, int threads) {
  using Real = typename Model::Real;
  const int reals = threads * kItems * (shared_pitch<Real>(Model::kWidth) + 2);
  return (reals + (Model::kWidth > 0 ? Model::scratch_size(params) : 0)) * int{sizeof(Real)};
}

SCIFUSE_INLINE int window_bytes(int threads) { return threads * kWindowItems * int{sizeof(uint16_t)}; }

// More blocks hide each other's loads and barriers, but leave each thread fewer registers.
template <class Model>
SCIFUSE_INLINE constexpr int blocks_per_multiprocessor() {
  constexpr int kRealBytes = sizeof(typename Model::Real), kBytes = Model::kWidth * kRealBytes;
  if (kBytes == 0 || kBytes > 32) return 2;
  return kBytes > 16 || kRealBytes > 4 ? 3 : 4;
}

}  // namespace scifuse::smc
