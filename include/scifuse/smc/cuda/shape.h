// The size of a GPU block and of its shared memory, which the plan needs as well as the kernels.
#pragma once

#include "scifuse/smc/model.h"
#include "scifuse/smc/series.h"

namespace scifuse::smc {

inline constexpr int kTileWarps = kTile / kChunk;
inline constexpr int kTileThreads = kTile / kItems;
// The most tiles of a filter that the resident path takes: Hopper's largest cluster.
inline constexpr int kMaxClusterTiles = 16;

// The static shared memory of every kernel but the compact one is less than this.
inline constexpr int kStaticSharedBytes = 5 * 1024;
inline constexpr int kStepStaticBytes = 2560;  // and a step's is at most this
inline constexpr int kPlacingThreads = 512;
inline constexpr int kMostPreparingThreads = 1024;

SCIFUSE_INLINE int threads_for(int particles) { return ceil_div(particles, kChunk) * 32; }
SCIFUSE_INLINE int tile_threads(int particles) { return threads_for(smaller(particles, kTile)); }

// Every block that places some of a filter's tiles reads all their sums, so there are only so many.
SCIFUSE_INLINE int placing_parts(int tiles, int threads) {
  return smaller(ceil_div(tiles, threads), 64);
}

// What a block's shape depends on in a model (model.h).
struct ModelShape {
  int width;
  int real_bytes;
  bool heavy;

  SCIFUSE_INLINE constexpr int bytes() const { return width * real_bytes; }
  SCIFUSE_INLINE constexpr bool narrow() const { return width > 0 && bytes() <= 32; }

  // A light and narrow model gets twice the warps only where latency is all that counts. Each
  // particle's first four normals are then drawn ahead of their use.
  SCIFUSE_INLINE constexpr bool draws_ahead(int spread) const {
    return spread > 1 && narrow() && !heavy;
  }

  // Two buffers of states like these would leave a multiprocessor too few warps, so a large batch
  // of a resident series has one.
  SCIFUSE_INLINE constexpr bool updates_in_place(int spread) const {
    return spread == 1 && bytes() > 16 && bytes() <= 64 && !heavy;
  }

  // A step's blocks of these fit three to a multiprocessor, if each has one tile and one scratch.
  SCIFUSE_INLINE constexpr bool steps_in_threes(int spread) const {
    return spread == 1 && width == 16 && real_bytes == 4 && !heavy;
  }
};

template <class M>
SCIFUSE_INLINE constexpr ModelShape shape_of() {
  return {M::kWidth, sizeof(typename M::Real), M::kHeavy};
}

struct SizedModel : ModelShape {
  int scratch_size;
};

// What a kernel's block holds.
struct Holding {
  int mark_bytes;  // for each particle
  int states;
  int scratches;
  int extra_threads;  // a clerk (clerk.cuh), or none
  int blocks;  // for the smallest states: more hide each other's waits, but have fewer registers
};

// The step's marks take the place of its log-weights.
inline constexpr Holding kStep{0, 1, 2, 32, 5};
inline constexpr Holding kStepOfOneTile{0, 1, 1, 32, 5};
inline constexpr Holding kResidentSeries{4, 2, 2, 32, 5};
inline constexpr Holding kResidentInPlace{2, 1, 2, 32, 5};
inline constexpr Holding kTiledSeries{4, 1, 1, 0, 4};

// How many states of run-time size a block advances together (span.cuh), in how much memory.
struct SpanShape {
  static constexpr int kBlocks = 3;  // to a multiprocessor, which leaves 168 registers
  static constexpr int kRunBytes = 64;

  int rows = 0;
  int bytes = 0;

  // Each warp has a slab, with a run of components and one more for each lane.
  static SpanShape streamed(int real_bytes, int particles) {
    return {tile_threads(particles), kTileThreads * (kRunBytes + real_bytes)};
  }

  // The built-in model holds whole rows, before and after, and their sources. Two rows' runs lie in
  // different banks.
  static SCIFUSE_INLINE int row_bytes(int state_size, int real_bytes) {
    return round_up(state_size, 16) * real_bytes | kRunBytes;
  }
  // More rows share each read of the matrices, but leave room for fewer blocks.
  static SpanShape held(int state_size, int real_bytes, int particles) {
    const int each = 2 * row_bytes(state_size, real_bytes), least = 128 / real_bytes;
    int rows = kTileThreads;
    while (rows > least && (rows * each > 68 << 10 || rows / 2 >= particles)) rows /= 2;
    return {rows, rows * (each + int{sizeof(int)})};
  }
};

// `spread` is how many warps run the model on each chunk of particles (clerk.cuh): 1, 2 or, for a
// heavy model, this. Twice as many would leave a block no room for its clerk.
inline constexpr int kMostSpread = 4;

SCIFUSE_INLINE constexpr int block_threads(Holding holding, int spread,
                                           int threads = kTileThreads) {
  return spread * threads + holding.extra_threads;
}

SCIFUSE_INLINE constexpr int blocks_per_multiprocessor(const ModelShape& model, Holding holding,
                                                       int spread) {
  const int bytes = model.bytes();
  if (spread > 1) return bytes > 64 || holding.states > 1 || spread > 2 ? 1 : 2;
  if (bytes > 32) return holding.extra_threads > 0 && model.steps_in_threes(spread) ? 3 : 2;
  if (bytes == 0) return SpanShape::kBlocks;
  return bytes <= 16 && model.real_bytes == 4 ? holding.blocks : holding.extra_threads > 0 ? 3 : 4;
}

SCIFUSE_INLINE constexpr int resident_blocks(const ModelShape& model, int spread) {
  if (model.updates_in_place(spread)) return model.narrow() ? 4 : 3;
  return blocks_per_multiprocessor(model, kResidentSeries, spread);
}

// Byte offsets. A model of run-time size keeps its states and scratch in global memory.
struct SharedLayout {
  int real, marks, log_weights, states, state_bytes, normals, moments;

  // `threads` are those that have particles.
  SCIFUSE_INLINE SharedLayout(const SizedModel& model, Holding holding, int threads,
                              bool ahead = false)
      : real(model.real_bytes),
        marks(model.width > 0 ? holding.scratches * model.scratch_size * real : 0),
        log_weights(marks + threads * kItems * holding.mark_bytes),
        states(log_weights + threads * kItems * real),
        state_bytes(threads * kItems * model.width * real),
        normals(states + holding.states * state_bytes),
        moments(normals + (ahead ? holding.states * threads * kItems * 4 * real : 0)) {}

  // `summarised` is the number of components whose moments are wanted.
  SCIFUSE_INLINE int bytes(int threads, int summarised) const {
    return moments + threads / 32 * 3 * round_up(summarised, 4) * real;
  }
};

// Filters of up to this many particles share warps (packed.cuh), if their states are narrow.
inline constexpr int kMostPackedParticles = kChunk / 2;
inline constexpr int kPackedBlocks = 16;  // to a multiprocessor, which leaves 128 registers

struct PackedShape {
  int lanes = 2;  // of each filter
  int filters;    // in a warp
  int bytes;

  static PackedShape of(const SizedModel& model, int particles, int state_sets) {
    PackedShape shape;
    while (shape.lanes * kItems < smaller(particles, kChunk)) shape.lanes *= 2;
    shape.filters = 32 / shape.lanes;
    const int reals = kChunk * (1 + state_sets * model.width) + shape.filters * model.scratch_size;
    shape.bytes = kChunk * int{sizeof(int)} + reals * model.real_bytes;
    return shape;
  }

  // With large scratches too few warps would fit.
  bool serves() const { return lanes * kItems <= kMostPackedParticles && bytes <= 40 << 10; }
};

// A block that holds a whole filter (series_compact.cuh).
struct CompactShape {
  // Of each warp. More spread the cost of a barrier, but their states must fit the registers.
  static constexpr int kChunks = 2;
  static constexpr int kStaticBytes = 6 * 1024;

  int warps;
  int bytes;

  static SCIFUSE_INLINE constexpr bool takes(const ModelShape& model) {
    return model.width > 0 && model.bytes() <= 16 && !model.heavy;
  }
  static SCIFUSE_INLINE constexpr int registers(const ModelShape& model) {
    return model.bytes() <= 4 ? 64 : model.bytes() <= 8 && model.real_bytes == 4 ? 80 : 128;
  }
  static SCIFUSE_INLINE constexpr int most_particles(const ModelShape& model) {
    return 65536 / registers(model) * kChunks * kItems / kTile * kTile;
  }
  static SCIFUSE_INLINE constexpr Holding holding(int warps) { return {2, 1, warps, 0, 0}; }

  static CompactShape of(const SizedModel& model, int particles, int summarised) {
    const int warps = ceil_div(particles, kChunks * kChunk), rows = warps * kChunks * 32;
    return {warps, SharedLayout(model, holding(warps), rows).bytes(rows, summarised)};
  }
};

// What a launch of the step's kernel does once a tile is weighted.
enum class StepPass : unsigned char {
  whole,      // resamples it, with the rest of its block or cluster
  sums,       // publishes its sums
  offspring,  // resamples it, now that the tiles have been placed; the prediction was repeated
  weighted,   // writes it out as it is
};

// The `offspring` pass cuts the output into spans, and has a helper block for all but the first
// two. Shorter spans balance a degenerate filter better, but launch more helpers that find nothing.
inline constexpr int kSpan = 16 * kTile;
SCIFUSE_INLINE int helpers_for(int particles) { return larger(ceil_div(particles, kSpan) - 2, 0); }

}  // namespace scifuse::smc
