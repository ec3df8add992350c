// The size of a GPU block and of its shared memory, which the plan needs as well as the kernels.
#pragma once

#include "scifuse/smc/model.h"
#include "scifuse/smc/series.h"

namespace scifuse::smc {

inline constexpr int kTileWarps = kTile / kChunk;
inline constexpr int kTileThreads = kTile / kItems;
// The most tiles of a filter that the resident path takes: Hopper's largest cluster.
inline constexpr int kMaxClusterTiles = 16;
// Every kernel's static shared memory is less than this.
inline constexpr int kStaticSharedBytes = 5 * 1024;
inline constexpr int kPlacingThreads = 512;

SCIFUSE_INLINE int threads_for(int particles) { return ceil_div(particles, kChunk) * 32; }
SCIFUSE_INLINE int tile_threads(int particles) { return threads_for(smaller(particles, kTile)); }

// Every block that places some of a filter's tiles reads all their sums, so there are only so many.
SCIFUSE_INLINE int placing_parts(int tiles, int threads) {
  return smaller(ceil_div(tiles, threads), 64);
}

// The padding keeps a warp's 16-byte accesses to different rows in different banks.
template <class Real>
SCIFUSE_INLINE constexpr int shared_pitch(int width) {
  constexpr int kVector = 16 / sizeof(Real);
  return width > kVector ? width + kVector : width;
}

// What a kernel's block holds.
struct Holding {
  int marks;  // for each particle
  int states;
  int scratches;
  int extra_threads;  // a clerk (clerk.cuh), or none
  int blocks;  // for the smallest states: more hide each other's waits, but have fewer registers
};

// The step resamples twice a tile of slots at a time, so that an average tile needs one round.
inline constexpr Holding kStep{2, 1, 2, 32, 5};
inline constexpr Holding kResidentSeries{1, 2, 2, 32, 5};
inline constexpr Holding kTiledSeries{1, 1, 1, 0, 4};

// `spread` is how many warps run the model on each chunk of particles (clerk.cuh): 1 or 2.
SCIFUSE_INLINE constexpr int block_threads(Holding holding, int spread,
                                           int threads = kTileThreads) {
  return spread * threads + holding.extra_threads;
}

template <class M>
SCIFUSE_INLINE constexpr int blocks_per_multiprocessor(Holding holding, int spread) {
  constexpr int kRealBytes = sizeof(typename M::Real), kBytes = M::kWidth * kRealBytes;
  if (spread > 1) return kBytes > 64 || holding.states > 1 ? 1 : 2;
  if (kBytes > 32) return 2;
  return kBytes > 0 && kBytes <= 16 && kRealBytes == 4 ? holding.blocks
         : holding.extra_threads > 0                   ? 3
                                                       : 4;
}

template <class M>
inline constexpr bool kNarrow = M::kWidth > 0 && M::kWidth * sizeof(typename M::Real) <= 32;

// A narrow model gets twice the warps only where latency is all that counts. Each particle's first
// four normals are then drawn ahead of their use.
template <class M>
SCIFUSE_INLINE constexpr bool draws_ahead(int spread) {
  return spread > 1 && kNarrow<M>;
}

// Byte offsets. A model of run-time size keeps its states and scratch in global memory.
template <class M>
struct SharedLayout {
  using Real = typename M::Real;
  int marks, log_weights, states, state_bytes, normals, moments;

  // `threads` are those that have particles.
  SCIFUSE_INLINE SharedLayout(const typename M::Params& params, Holding holding, int threads,
                              bool ahead = false)
      : marks(M::kWidth > 0 ? holding.scratches * M::scratch_size(params) * int{sizeof(Real)} : 0),
        log_weights(marks + threads * kItems * holding.marks * int{sizeof(int)}),
        states(log_weights + threads * kItems * int{sizeof(Real)}),
        state_bytes(threads * kItems * shared_pitch<Real>(M::kWidth) * int{sizeof(Real)}),
        normals(states + holding.states * state_bytes),
        moments(normals + (ahead ? holding.states * threads * kItems * 4 * int{sizeof(Real)} : 0)) {
  }

  // `summarised` is the number of components whose moments are wanted.
  SCIFUSE_INLINE int bytes(int threads, int summarised) const {
    return moments + threads / 32 * 3 * round_up(summarised, 4) * int{sizeof(Real)};
  }
};

// Filters of up to this many particles share warps (packed.cuh), if their states are narrow.
inline constexpr int kMostPackedParticles = kChunk / 2;
inline constexpr int kPackedBlocks = 16;  // to a multiprocessor, which leaves 128 registers

struct PackedShape {
  int lanes = 2;  // of each filter
  int filters;    // in a warp
  int bytes;

  template <class M>
  static PackedShape of(const typename M::Params& params, int particles, int state_sets) {
    using Real = typename M::Real;
    PackedShape shape;
    while (shape.lanes * kItems < smaller(particles, kChunk)) shape.lanes *= 2;
    shape.filters = 32 / shape.lanes;
    const int reals = kChunk * (1 + state_sets * shared_pitch<Real>(M::kWidth)) +
                      shape.filters * M::scratch_size(params);
    shape.bytes = kChunk * int{sizeof(int)} + reals * int{sizeof(Real)};
    return shape;
  }

  // With large scratches too few warps would fit.
  bool serves() const { return lanes * kItems <= kMostPackedParticles && bytes <= 40 << 10; }
};

// What a launch of the step's kernel does once a tile is weighted.
enum class StepPass : unsigned char {
  whole,      // resamples it, with the rest of its block or cluster
  sums,       // publishes its sums and, for a model of run-time size, its states and weights
  offspring,  // resamples it, now that the tiles have been placed; the prediction was repeated
  weighted,   // writes it out as it is
};

// The `offspring` pass cuts the output into spans, and has a helper block for all but the first
// two. Shorter spans balance a degenerate filter better, but launch more helpers that find nothing.
inline constexpr int kSpan = 16 * kTile;
SCIFUSE_INLINE int helpers_for(int particles) { return larger(ceil_div(particles, kSpan) - 2, 0); }

}  // namespace scifuse::smc
