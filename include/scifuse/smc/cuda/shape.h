// The size of a GPU block and of its shared memory, which the plan needs as well as the kernels.
#pragma once

#include "scifuse/smc/model.h"
#include "scifuse/smc/series.h"

namespace scifuse::smc {

// More particles a thread make the scans cheaper, but leave fewer warps to hide latency.
inline constexpr int kItems = 4;
inline constexpr int kChunk = 32 * kItems;  // a warp's particles
inline constexpr int kTileWarps = kTile / kChunk;
inline constexpr int kTileThreads = kTile / kItems;
// The most tiles of a filter that the resident step takes: Hopper's largest cluster.
inline constexpr int kMaxClusterTiles = 16;
// Every kernel's static shared memory is less than this.
inline constexpr int kStaticSharedBytes = 5 * 1024;

SCIFUSE_INLINE int threads_for(int particles) { return ceil_div(particles, kChunk) * 32; }
SCIFUSE_INLINE int tile_threads(int particles) { return threads_for(smaller(particles, kTile)); }

// The padding keeps a warp's 16-byte accesses to different rows in different banks.
template <class Real>
SCIFUSE_INLINE constexpr int shared_pitch(int width) {
  constexpr int kVector = 16 / sizeof(Real);
  return width > kVector ? width + kVector : width;
}

// More tiles hide each other's loads and barriers, but leave each thread fewer registers.
template <class M>
SCIFUSE_INLINE constexpr int tiles_per_multiprocessor() {
  constexpr int kRealBytes = sizeof(typename M::Real), kBytes = M::kWidth * kRealBytes;
  if (kBytes == 0 || kBytes > 32) return 2;
  return kBytes > 16 || kRealBytes > 4 ? 3 : 4;
}

// How much of each kind a kernel keeps in dynamic shared memory, for each of its particles.
struct Holding {
  int marks;
  int states;
};
// The resident step resamples twice a tile of slots at a time, so an average tile needs one round.
inline constexpr Holding kResidentStep{2, 1}, kResidentSeries{1, 2}, kTiledStep{0, 1}, kTiledSeries{1, 1};

// Byte offsets. A model of run-time size keeps its states and scratch in global memory.
template <class M>
struct SharedLayout {
  using Real = typename M::Real;
  int marks, log_weights, states, state_bytes, moments;

  SCIFUSE_INLINE SharedLayout(const typename M::Params& params, Holding holding, int threads)
      : marks(M::kWidth > 0 ? M::scratch_size(params) * int{sizeof(Real)} : 0),
        log_weights(marks + threads * kItems * holding.marks * int{sizeof(int)}),
        states(log_weights + threads * kItems * int{sizeof(Real)}),
        state_bytes(threads * kItems * shared_pitch<Real>(M::kWidth) * int{sizeof(Real)}),
        moments(states + holding.states * state_bytes) {}

  // `summarised` is the number of components whose moments are wanted.
  SCIFUSE_INLINE int bytes(int threads, int summarised) const {
    return moments + threads / 32 * 3 * round_up(summarised, 4) * int{sizeof(Real)};
  }
};

}  // namespace scifuse::smc
