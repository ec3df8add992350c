// Finds the ancestors of a window of slots, in shared memory. Systematic resampling needs no
// search: each particle marks its first slot, and each start of a chunk that it covers. After a
// barrier, a running maximum along each chunk fills the gaps. Marks must be clear before they are
// set.
#pragma once

#include "scifuse/smc/cuda/weigh.cuh"

namespace scifuse::smc::cuda {

// A thread's particles, from `particle` on, mark those of their slots that lie in [low, high).
// mark(slot) gives a reference to the slot's mark.
template <class Mark>
__device__ void mark_offspring(Mark mark, int low, int high, const TileSlots& slots,
                               const Cumulative& cumulative, int particle) {
  int edge[kItems + 1];
  SCIFUSE_UNROLL
  for (int k = 0; k <= kItems; ++k) {
    // Adding this, rounding up, leaves the ceiling in the low word.
    const int ceiling = __double2loint(__dadd_ru(slots.position(cumulative.at[k]), 0x1.8p52));
    edge[k] = cumulative.at[k] == slots.total ? high : max(min(ceiling, high), low);
  }

  SCIFUSE_UNROLL
  for (int k = 0; k < kItems; ++k) {
    if (edge[k] < edge[k + 1]) mark(edge[k]) = particle + k;
  }
  SCIFUSE_NO_UNROLL
  for (int slot = (edge[0] | (kChunk - 1)) + 1; slot < edge[kItems]; slot += kChunk) {
    int owner = particle;
    SCIFUSE_UNROLL
    for (int k = 1; k < kItems; ++k) owner += slot >= edge[k];
    mark(slot) = owner;
  }
}

// A warp turns one chunk of marks into ancestors.
__device__ inline void fill_gaps(int* chunk) {
  auto& own = reinterpret_cast<Vector<int, kItems>*>(chunk)[lane_index()];
  Vector<int, kItems> items = own;
  SCIFUSE_UNROLL
  for (int k = 1; k < kItems; ++k) items.element[k] = max(items.element[k], items.element[k - 1]);
  const int last = items.element[kItems - 1];
  const unsigned marked = __ballot_sync(kFullWarp, last != 0) & ((1U << lane_index()) - 1);
  const int nearest = __shfl_sync(kFullWarp, last, 31 - __clz(static_cast<int>(marked)));
  SCIFUSE_UNROLL
  for (int& ancestor : items.element) ancestor = max(ancestor, marked ? nearest : 0);
  own = items;
  __syncwarp();
}

__device__ inline void keep_particles(int* marks, int first, int count) {
  Vector<int, kItems> items;
  SCIFUSE_UNROLL
  for (int k = 0; k < kItems; ++k)
    items.element[k] = first + min(BlockTeam::rank() * kItems + k, count - 1);
  own_items(marks) = items;
  __syncwarp();
}

// The first tile that ends after `slot`.
__device__ inline int owner_of(const TileSlots* slots, unsigned tiles, int slot) {
  unsigned first = 0, count = tiles;
  do {
    count = (count + 31) / 32;
    const unsigned last = first + (lane_index() + 1) * count - 1;
    first += count * __popc(__ballot_sync(kFullWarp, last < tiles && slots[last].end <= slot));
  } while (count > 1);
  return static_cast<int>(first);
}

template <class Real>
__device__ __noinline__ void search_ancestors(const Io<Real>& io, uint32_t item, Stream stream,
                                              Weights weights, Residuals residuals, int* marks,
                                              int first, int count) {
  SCIFUSE_NO_UNROLL
  for (int k = 0; k < kItems; ++k) {
    const int row = striped_row(k);
    marks[row] = row < count ? io.resampling.ancestor(io.batch, item, stream, weights, residuals,
                                                      first + row)
                             : 0;
  }
  __syncwarp();
}

// Marking reads every tile that a window draws on, so past this many a search is faster.
inline constexpr int kMostMarkedTiles = 8;

// The ancestors of the `count` slots from `first`, from weights that other blocks have published.
// search() must call search_ancestors().
template <class Search>
__device__ void pull_ancestors(Scheme scheme, const Weights& weights, int* marks, int first,
                               int count, Search search) {
  const int tiles = weights.tiles(), end = first + count;
  if (scheme != Scheme::systematic) return search();
  int tile = owner_of(weights.slots, tiles, first);
  if (weights.slots[min(tile + kMostMarkedTiles, tiles) - 1].end < end) return search();

  // A window seldom lies within one tile, so the next is on its way as the first is marked.
  if (tile + 1 < tiles)
    prefetch_to_l2(weights.cumulative + (tile + 1) * kTile + threadIdx.x * kItems);
  SCIFUSE_NO_UNROLL
  for (int done = first; done < end; ++tile) {
    const TileSlots slots = weights.slots[tile];
    if (slots.end <= done) continue;
    const int stop = min(slots.end, end);
    if (BlockTeam::rank() < threads_for(weights.num_particles - tile * kTile)) {
      mark_offspring([&](int slot) -> int& { return marks[slot - first]; }, done, stop, slots,
                     Cumulative::load(weights.cumulative + tile * kTile),
                     tile* kTile + BlockTeam::rank() * kItems);
    }
    done = stop;
  }
  __syncthreads();
  fill_gaps(marks + chunk_start());
}

}  // namespace scifuse::smc::cuda
