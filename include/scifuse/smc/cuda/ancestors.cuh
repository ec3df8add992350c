// Finds the ancestors of a window of slots, in shared memory. Systematic and stratified
// resampling need no search: each particle marks its first slot, and each start of a chunk that it
// covers. After a barrier, a running maximum along each chunk fills the gaps. Marks must be clear
// before they are set.
#pragma once

#include "scifuse/smc/cuda/weigh.cuh"

namespace scifuse::smc::cuda {

// How many slots of systematic resampling lie before a position.
struct Ceiling {
  // Adding this, rounding up, leaves the ceiling in the low word.
  __device__ int operator()(double position) const {
    return __double2loint(__dadd_ru(position, 0x1.8p52));
  }
};

// A thread's particles, from `particle` on, mark those of their slots that lie in [low, high).
// mark(slot, particle, wanted) sets a slot's mark if that is wanted. Gaps are filled `Run` slots at
// a time.
template <int Run = kChunk, class Mark, class SlotsBefore = Ceiling>
__device__ void mark_offspring(Mark mark, int low, int high, const TileSlots& slots,
                               const Cumulative& cumulative, int particle,
                               SlotsBefore slots_before = {}) {
  int edge[kItems + 1];
  SCIFUSE_UNROLL
  for (int k = 0; k <= kItems; ++k) edge[k] = slots_before(slots.position(cumulative.at[k]));
  // Edges never fall, so the outer two tell whether any is out of bounds.
  if (edge[0] < low || edge[kItems] > high ||
      (edge[kItems] < high && cumulative.at[kItems] == slots.total)) {
    if (edge[0] >= high || (edge[kItems] <= low && cumulative.at[kItems] != slots.total)) return;
    SCIFUSE_UNROLL
    for (int k = 0; k <= kItems; ++k)
      edge[k] = cumulative.at[k] == slots.total ? high : max(min(edge[k], high), low);
  }

  particle = afresh(particle);
  SCIFUSE_UNROLL
  for (int k = 0; k < kItems; ++k) mark(edge[k], particle + k, edge[k] < edge[k + 1]);
  SCIFUSE_NO_UNROLL
  for (int slot = (edge[0] | (Run - 1)) + 1; slot < edge[kItems]; slot += Run) {
    int owner = particle + kItems - 1;
    SCIFUSE_UNROLL
    for (int k = 1; k < kItems; ++k) owner += (slot - edge[k]) >> 31;
    mark(slot, owner, true);
  }
}

// Marks in the block's own memory, where marks[0] stands for slot `first`.
template <int Unit = 1, class Index>
__device__ auto marks_from(Index* marks, int first) {
  return [slot_zero = marks - first](int slot, int particle, bool wanted) {
    if (wanted) slot_zero[slot] = static_cast<Index>(Unit * particle);
  };
}

// The last mark of the lanes before, given each one's own.
__device__ inline int mark_before(int last) {
  const unsigned marked = __ballot_sync(kFullWarp, last != 0) & ((1U << lane_index()) - 1);
  const int nearest = __shfl_sync(kFullWarp, last, 31 - __clz(static_cast<int>(marked)));
  return marked ? nearest : 0;
}

// A warp turns one chunk of marks into ancestors.
template <class Mark>
__device__ void fill_gaps(Mark* chunk) {
  auto& own = reinterpret_cast<Vector<Mark, kItems>*>(chunk)[lane_index()];
  Vector<Mark, kItems> items = own;
  SCIFUSE_UNROLL
  for (int k = 1; k < kItems; ++k) items.element[k] = max(items.element[k], items.element[k - 1]);
  const auto before = static_cast<Mark>(mark_before(items.element[kItems - 1]));
  SCIFUSE_UNROLL
  for (Mark& ancestor : items.element) ancestor = max(ancestor, before);
  own = items;
  __syncwarp();
}

// The same for two chunks of short marks, two at a time.
__device__ inline void fill_gaps_of_two(unsigned short* chunks) {
  constexpr unsigned kLowTwice = 0x1010, kHighTwice = 0x3232;
  auto& own = reinterpret_cast<Vector<unsigned, kItems>*>(chunks)[lane_index()];
  Vector<unsigned, kItems> pairs = own;
  unsigned highest = 0;
  SCIFUSE_UNROLL
  for (const unsigned pair : pairs.element) highest = __vmaxu2(highest, pair);
  unsigned before = mark_before(static_cast<int>(max(highest >> 16, highest & 0xffff))) << 16;
  SCIFUSE_UNROLL
  for (unsigned& pair : pairs.element) {
    before = pair =
        __vimax3_u16x2(pair, __byte_perm(pair, 0, kLowTwice), __byte_perm(before, 0, kHighTwice));
  }
  own = pairs;
  __syncwarp();
}

template <class Mark>
__device__ void keep_particles(Mark* marks, int first, int count) {
  Vector<Mark, kItems> items;
  const int own = afresh(BlockTeam::rank() * kItems);
  SCIFUSE_UNROLL
  for (int k = 0; k < kItems; ++k) items.element[k] = first + min(own + k, count - 1);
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

// Marking reads every tile that a window draws on, so past this many a search is faster.
inline constexpr int kMostMarkedTiles = 8;

// The `count` slots from `first`, of which `owner` is the first tile to end after that one.
struct Window {
  int* marks;
  int first, count, owner;

  __device__ bool draws_on_few_tiles(const Weights& weights) const {
    const int last = owner + kMostMarkedTiles - 1;
    return last + 1 >= weights.tiles() || weights.slots[last].end > first + count;
  }

  // end_of(tile, its slots) gives the slot after a tile's last.
  template <class SlotsBefore, class EndOf>
  __device__ void mark(const Weights& weights, SlotsBefore slots_before, EndOf end_of) const {
    const int end = first + count;
    // A window seldom lies within one tile, so the next is on its way as the first is marked.
    if (owner + 1 < weights.tiles())
      prefetch_to_l2(weights.cumulative + (owner + 1) * kTile + threadIdx.x * kItems);
    SCIFUSE_NO_UNROLL
    for (int done = first, tile = owner; done < end; ++tile) {
      const TileSlots slots = weights.slots[tile];
      const int stop = min(end_of(tile, slots), end);
      if (stop <= done) continue;
      if (BlockTeam::rank() < threads_for(weights.num_particles - tile * kTile)) {
        mark_offspring(marks_from(marks, first), done, stop, slots,
                       Cumulative::load(weights.cumulative + tile * kTile),
                       tile * kTile + BlockTeam::rank() * kItems, slots_before);
      }
      done = stop;
    }
    __syncthreads();
    fill_gaps(marks + chunk_start());
  }
};

template <class Real>
__device__ __noinline__ void draw_ancestors(const Io<Real>& io, uint32_t item, Stream stream,
                                            Weights weights, Residuals residuals, Window window) {
  const Resampling& resampling = io.resampling;
  if (resampling.scheme == Scheme::stratified && window.draws_on_few_tiles(weights)) {
    const auto before = [&](double position) {
      return resampling.strata_before(io.batch, item, stream, position);
    };
    return window.mark(weights, before, [&](int tile, const TileSlots&) {
      return tile + 1 < weights.tiles() ? before(weights.slots[tile + 1].origin)
                                        : resampling.num_slots;
    });
  }
  SCIFUSE_NO_UNROLL
  for (int k = 0; k < kItems; ++k) {
    const int row = striped_row(k);
    window.marks[row] = row < window.count ? resampling.ancestor(io.batch, item, stream, weights,
                                                                 residuals, window.first + row)
                                           : 0;
  }
  __syncwarp();
}

// Leaves a window's ancestors among its marks, from weights that other blocks have published.
// draw() must call draw_ancestors().
template <class Draw>
__device__ void pull_ancestors(Scheme scheme, const Weights& weights, const Window& window,
                               Draw draw) {
  if (scheme != Scheme::systematic || !window.draws_on_few_tiles(weights)) return draw();
  window.mark(weights, Ceiling{}, [](int, const TileSlots& slots) { return slots.end; });
}

}  // namespace scifuse::smc::cuda
