// The deep outer-product mean on Hopper, in one persistent kernel. This is what its forms share;
// fused_half.cu and fused_float.cu each add a consumer.
//
// A block owns a tile of 16 x 8 pairs, and a cluster of two blocks two tiles along i, which share
// every load of b and W by multicast. For each slice (tiles.cuh), each of two consumer warpgroups
// sums (8 i x 8 h) x (8 j x the slice of k) over the depth. A warp then holds that slice of the
// outer product for 2 x 8 pairs. A part (8 h x 8 k) at a time, it rounds it, turns it through its
// own 2 KiB of shared memory so that pairs are rows, and multiplies it by W into 128 channels.
//
// Operands arrive in a ring of stages, each some depth of a and b or a part of W. A stage's `full`
// barrier counts bytes; its `empty` barrier counts the consumer warps of both blocks. The third
// warpgroup has one thread that loads, and one warp that writes the next tile's ledger, in a ring
// of two. A tile of padding has depth 0, and gets only the bias.
#pragma once

#include "opm/cuda/hopper.cuh"
#include "opm/cuda/kernels.h"
#include "opm/cuda/result.cuh"
#include "opm/cuda/tiles.cuh"

namespace scifuse::opm::fused {

using hopper::Barrier;

inline constexpr int kConsumerWarps = 8;
inline constexpr int kThreads = 32 * kConsumerWarps + 128;
inline constexpr int kPairs = kTileRows * kTileColumns;

template <class Type, int Parts, bool Int8 = false, bool Wide = false>
struct Form {
  using T = Type;
  static constexpr int kParts = Parts, kPlanes = planes_of(sizeof(T));
  static constexpr bool kInt8 = Int8;
  static constexpr bool kWide = Wide;  // it parks the sums of further channels
  static constexpr bool kShrinks = std::is_same_v<T, Float16>;
  static constexpr int kDepth = Int8 ? 2 * kStageDepth : kStageDepth;  // of a stage
  // All that fit.
  static constexpr int kStages = Parts == 4     ? (!Wide  ? 8
                                                   : Int8 ? 5
                                                          : 6)
                                 : Wide         ? 9
                                 : kPlanes == 1 ? 12
                                                : 10;
};

template <int Size>
struct Ring {
  Barrier full[Size], empty[Size];

  __device__ void initialise(int producers, int consumers) {
    for (int slot = 0; slot < Size; ++slot) {
      full[slot].init(producers);
      empty[slot].init(consumers);
    }
  }
};

template <int Size>
struct Cursor {
  unsigned count = 0;

  __device__ unsigned slot() const { return count % Size; }
  __device__ unsigned phase() const { return count / Size % 2; }
};

struct alignas(16) Tile {
  int item, row, column;
  int depth;  // negative after the last
};

// What the consumers need to know of a tile besides its operands.
template <class F>
struct alignas(16) Ledger {
  Tile tile;
  PairFactors<float> factors[kPairs];
  // Keeps a pair's outer product within float16's range.
  __nv_bfloat16 shrink[kPairs];
  Quantisation columns[F::kInt8 ? kTileRows + kTileColumns : 1][F::kInt8 ? kHidden : 2];
};

template <class F>
struct Shared {
  uint16_t stage[F::kStages][kStageOfA + F::kParts * kSlab];
  uint16_t turn[F::kPlanes][kConsumerWarps][16 * kLine];
  float4 parked[F::kWide ? kPairs * kTileChannels / 4 : 1];
  Ledger<F> ledger[2];
  Ring<F::kStages> stages;
  Ring<2> ledgers;
  Barrier named[2];  // the ledger has its tile, which is known long before the rest
};

struct Job {
  FusedSpace space;
  int band;  // cluster tiles along i that sweep j together
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Deals out every item's live tiles, and then the rest, so that each cluster has its share of both.
template <class Visit>
__device__ void for_each_tile(const Problem& p, int band, Visit visit) {
  const int all_rows = p.side[0].padded / kClusterRows,
            all_columns = p.side[1].padded / kTileColumns;
  int index = static_cast<int>(blockIdx.x / kClusterTiles);
  SCIFUSE_NO_UNROLL
  for (int turn = 0; turn < (p.live ? 2 : 1) * p.items;) {
    const bool padding = turn >= p.items;
    const int item = padding ? turn - p.items : turn;
    const Live live = p.live_part(item);
    const int rows = ceil_div(live_count(p.side[0], live), kClusterRows);
    const int columns = ceil_div(live_count(p.side[1], live), kTileColumns);
    const int tiles = padding ? all_rows * all_columns - rows * columns : rows * columns;
    if (index >= tiles) {
      index -= tiles;
      ++turn;
      continue;
    }
    // The padding is two rectangles: beside the live one, and below it.
    const int beside = rows * (all_columns - columns);
    int first_row = 0, first_column = 0, height = rows, place = index;
    if (!padding) {
      first_row = index / (band * columns) * band;
      height = smaller(band, rows - first_row);
      place -= first_row * columns;
    } else if (index < beside) {
      first_column = columns;
    } else {
      first_row = rows;
      height = all_rows - rows;
      place -= beside;
    }
    const int row =
        (first_row + place % height) * kClusterTiles + static_cast<int>(blockIdx.x % kClusterTiles);
    visit(Tile{item, row, first_column + place / height, padding ? 0 : live.depth});
    index += static_cast<int>(gridDim.x / kClusterTiles);
  }
}

template <class F>
__device__ void load_operands(const Problem& p, const Job& job, Shared<F>& shared) {
  const Tiling tiling{p, F::kPlanes, F::kParts};
  Cursor<F::kStages> cursor;
  // Each block fetches its part of what the cluster shares, for both.
  const auto fill = [&](const uint16_t* own, int own_size, const uint16_t* common,
                        int common_size) {
    Barrier& full = shared.stages.full[cursor.slot()];
    uint16_t* stage = shared.stage[cursor.slot()];
    shared.stages.empty[cursor.slot()].wait(cursor.phase() ^ 1);
    full.arrive_and_expect_tx(2 * (own_size + common_size));
    const int part = common_size / kClusterTiles, first = blockIdx.x % kClusterTiles * part;
    hopper::bulk_multicast(stage + own_size + first, common + first, 2 * part, full, kClusterTiles);
    if (own_size > 0) hopper::bulk_copy(stage, own, 2 * own_size, full);
    ++cursor.count;
  };
  for_each_tile(p, job.band, [&](const Tile& tile) {
    constexpr int kWeightStages = F::kParts * F::kPlanes;
    const int slices = tiling.h_slices() * tiling.k_slices(), shift = tiling.k_slices() - 1;
    const int widths = ceil_div(p.pair_channels, kTileChannels),
              stages = ceil_div(tile.depth, F::kDepth) * F::kPlanes;
    // A wide form serves every 128 channels from one sum over the depth. float32 sums for each.
    const int together = F::kWide ? widths : 1;
    SCIFUSE_NO_UNROLL
    for (int first = 0; first < widths && tile.depth > 0; first += together) {
      SCIFUSE_NO_UNROLL
      for (int slice = 0; slice < slices; ++slice) {
        const uint16_t *a = tiling.a(tile.item, tile.row, slice >> shift),
                       *b = tiling.b(tile.item, tile.column, slice & shift);
        SCIFUSE_NO_UNROLL
        for (int k = 0; k < stages; ++k, a += kStageOfA, b += tiling.stage_of_b())
          fill(a, kStageOfA, b, tiling.stage_of_b());
        SCIFUSE_NO_UNROLL
        for (int k = 0; k < together * kWeightStages; ++k) {
          const int stage =
              ((first + k / kWeightStages) * slices + slice) * kWeightStages + k % kWeightStages;
          fill(nullptr, 0, static_cast<const uint16_t*>(job.space.weight) + stage * kStageOfW,
               kStageOfW);
        }
      }
    }
  });
}

// Lane l receives bit l of every lane's word.
__device__ inline uint32_t transpose_bits(uint32_t word) {
  uint32_t low = 0x0000ffff;
  SCIFUSE_UNROLL
  for (int step = 16; step > 0; step /= 2, low ^= low << step) {
    const uint32_t other = __shfl_xor_sync(kFullWarp, word, step);
    word = lane_index() & step ? (word & ~low) | (other >> step & low)
                               : (word & low) | (other << step & ~low);
  }
  return word;
}

// A stage's part of the counts, from terms of any value. The tensor cores are quicker, but the
// consumers then have to wait for them.
template <class F>
__device__ void count_any_terms(const float* a, const float* b, float (&sum)[4]) {
  const int g = quad_index(), t = lane_in_quad();
  if constexpr (F::kPlanes > 1) {
    float part[4] = {};
#pragma unroll 4
    for (int k = 0; k < 16 * kStageDepth; k += 16) {
      SCIFUSE_UNROLL
      for (int e = 0; e < 4; ++e) part[e] += a[k + 2 * g + e / 2] * b[k + 4 * t + e % 2 * 2];
    }
    SCIFUSE_UNROLL
    for (int e = 0; e < 4; ++e) sum[e] += part[e];
  } else {
    // TF32 holds the terms at least as well as the operands hold their mask.
    constexpr int kLoads = kStageDepth / 4;
    float top[kLoads], bottom[kLoads], column[kLoads];
    SCIFUSE_UNROLL
    for (int k = 0; k < kLoads; ++k) {
      const auto both = load_vector<float, 2>(a, 64 * k + 16 * t + 2 * g);
      top[k] = both.element[0];
      bottom[k] = both.element[1];
      column[k] = b[64 * k + 16 * t + 2 * g];
    }
    __syncwarp();
    SCIFUSE_UNROLL
    for (int k = 0; k < kLoads; k += 2) mma_tf32(sum, top + k, bottom + k, column + k);
  }
}

// The counts of rows g and g + 8 with columns 2 t and 2 t + 1.
template <class F>
__device__ void count_pairs(const Problem& p, const Tile& tile, float (&sum)[4]) {
  float *const a = terms_of(p, 0, tile.item, tile.row), *const b = terms_of(p, 1, tile.item,
                                                                            tile.column / 2);
  const int half = tile.column % 2;
  const auto load_bits = [&](float* terms, int s) {
    return F::kPlanes == 1 && s < tile.depth ? __ldcg(term_bits(p, terms) + s + lane_index())
                                             : kNotPlain;
  };
  uint32_t rows = load_bits(a, 0), columns = load_bits(b, 0);
  SCIFUSE_NO_UNROLL
  for (int s = 0; s < tile.depth; s += kStageDepth) {
    const bool plain = __all_sync(kFullWarp, (rows | columns) < kNotPlain);
    const uint32_t both = rows | (columns >> 8 * half) << 16;
    if (!plain) count_any_terms<F>(a + 16 * s, b + 16 * s + half, sum);
    rows = load_bits(a, s + kStageDepth);
    columns = load_bits(b, s + kStageDepth);
    if (!plain) continue;
    const uint32_t along_depth = transpose_bits(both);
    SCIFUSE_UNROLL
    for (int e = 0; e < 4; ++e) {
      sum[e] += __popc(__shfl_sync(kFullWarp, along_depth, quad_index() + e / 2 * 8) &
                       __shfl_sync(kFullWarp, along_depth, 16 + 2 * lane_in_quad() + e % 2));
    }
  }
}

// By a warp.
__device__ inline void prefetch_residuals(const Problem& p, const Tile& tile) {
  const int i = tile.row * kTileRows + lane_index() / 2, j = tile.column * kTileColumns;
  if (i >= p.side[0].count) return;
  const int size = smaller(kTileColumns, p.side[1].count - j) * p.pair_channels;
  SCIFUSE_NO_UNROLL
  for (int k = lane_index() % 2 * 16; k < size; k += 2 * 16)
    prefetch_residual(p, p.result_offset(tile.item, i, j) + k);
}

template <class F>
__device__ void write_ledgers(const Problem& p, const Job& job, Shared<F>& shared) {
  Cursor<2> cursor;
  for (int c = 16 * lane_index(); p.weights.out_bias && c < p.pair_channels; c += 16 * 32)
    prefetch_to_l1(static_cast<const typename F::T*>(p.weights.out_bias) + c);
  const auto name = [&](const Tile& tile) -> Ledger<F>& {
    shared.ledgers.empty[cursor.slot()].wait(cursor.phase() ^ 1);
    if (lane_index() == 0) {
      shared.ledger[cursor.slot()].tile = tile;
      shared.named[cursor.slot()].arrive();
    }
    return shared.ledger[cursor.slot()];
  };
  for_each_tile(p, job.band, [&](const Tile& tile) {
    Ledger<F>& ledger = name(tile);
    if (p.residual) prefetch_residuals(p, tile);
    float sum[4] = {};
    count_pairs<F>(p, tile, sum);
    if constexpr (F::kInt8) {
      const auto fetch = [&](int side, int first, int residues, Quantisation* to) {
        const Quantisation* from =
            job.space.columns[side] + (int64_t{tile.item} * p.side[side].padded + first) * kHidden;
        for (int k = 2 * lane_index(); k < residues * kHidden && tile.depth > 0; k += 64)
          copy_async<16>(to + k, from + k);
      };
      fetch(0, tile.row * kTileRows, kTileRows, ledger.columns[0]);
      fetch(1, tile.column * kTileColumns, kTileColumns, ledger.columns[kTileRows]);
      await_copies();
    }
    SCIFUSE_UNROLL
    for (int e = 0; e < 4; ++e) {
      const int pair = (quad_index() + e / 2 * 8) * kTileColumns + 2 * lane_in_quad() + e % 2;
      PairFactors<float> factors = factors_of<typename F::T>(p, sum[e]);
      if (F::kShrinks) {
        ledger.shrink[pair] = __fdividef(1, larger(sum[e], 1.0F));
        factors.scale /= static_cast<float>(ledger.shrink[pair]);
      }
      // Residues that share no row have no product, but quantising leaves them some noise.
      if (F::kInt8 && sum[e] == 0) factors.scale = 0;
      ledger.factors[pair] = factors;
    }
    shared.ledgers.full[cursor.slot()].arrive();
    ++cursor.count;
  });
  name({.depth = -1});
}

// The stages and the ledger as a consumer warp sees them, and its end of a tile.
template <class F>
class Consumer {
 public:
  __device__ Consumer(const Problem& p, const FusedSpace& space, Shared<F>& shared)
      : p_(p), space_(space), shared_(shared) {}

  // multiply(tile, first, channels) sums the 128 channels from `first`.
  template <class Multiply>
  __device__ void compute(Multiply multiply) {
    for (;; ++ledgers_.count) {
      shared_.named[ledgers_.slot()].wait(ledgers_.phase());
      if (ledger().tile.depth < 0) return;
      compute(ledger().tile, multiply);
      shared_.ledgers.empty[ledgers_.slot()].arrive();
    }
  }

  template <class Multiply>
  __device__ void compute(const Tile& tile, Multiply multiply) {
    SCIFUSE_NO_UNROLL
    for (int first = 0; first < p_.pair_channels; first += kTileChannels) {
      float channels[64];
      if (tile.depth > 0) {
        multiply(tile, first, channels);
      } else {
        SCIFUSE_UNROLL
        for (float& value : channels) value = 0;
      }
      await_ledger();
      with_result_type<T>(p_, [&]<class Out>() { write<Out>(tile, first, channels); });
    }
    if (tile.depth == 0 && space_.kept) clear_outer(tile);
  }

 protected:
  using T = typename F::T;

  __device__ hopper::Place acquire_stage() {
    const unsigned slot = stages_.slot();
    shared_.stages.full[slot].wait(stages_.phase());
    ++stages_.count;
    return first_stage_ + slot * sizeof(shared_.stage[0]);
  }

  // Frees the stage that was acquired `back` before the last.
  __device__ void release_stage(int back) {
    shared_.stages.empty[(stages_.count - 1 - back) % F::kStages].arrive(
        lane_index(), lane_index() < kClusterTiles);
  }

  __device__ void await_ledger() { shared_.ledgers.full[ledgers_.slot()].wait(ledgers_.phase()); }
  __device__ const Ledger<F>& ledger() const { return shared_.ledger[ledgers_.slot()]; }

  // Writes a part to the warp's buffers, whose lines are pairs. block(i, j) gives the lane's two
  // values of that pair, at h = g and k = 2 t.
  template <class Block>
  __device__ void turn(Block block) {
    const int lane = lane_index();
    SCIFUSE_UNROLL
    for (int j = 0; j < kTileColumns; j += 2) {
      Eight<float> values;
      SCIFUSE_UNROLL
      for (int e = 0; e < 4; ++e) {
        const Vector<float, 2> two = block(e % 2, j + e / 2);
        values.element[2 * e] = two.element[0];
        values.element[2 * e + 1] = two.element[1];
      }
      SCIFUSE_UNROLL
      for (int plane = 0; plane < F::kPlanes; ++plane) {
        const auto rounded = peel<T>(values);
        const auto* words = reinterpret_cast<const uint32_t*>(&rounded);
        cute::SM90_U32x4_STSM_N::copy(
            words[0], words[1], words[2], words[3],
            unit<cute::uint128_t>((lane & 8) + j + lane / 16, lane % 8, plane));
      }
    }
  }

  template <class Unit>
  __device__ Unit& unit(int line, int index, int plane = 0) const {
    return *reinterpret_cast<Unit*>(shared_.turn[plane][warp_] + swizzled(line, index));
  }

  __device__ int outer_size() const { return p_.padded_hidden * p_.padded_hidden; }

  // Where the outer products of the warp's residue `i` (0 or 1) are kept, for the tile's first j.
  __device__ T* outer_row(const Tile& tile, int i) const {
    const int64_t row =
        (p_.first_item + tile.item) * p_.side[0].padded + tile.row * kTileRows + 2 * warp_ + i;
    return static_cast<T*>(space_.kept) +
           (row * p_.side[1].padded + tile.column * kTileColumns) * outer_size();
  }

  const Problem& p_;
  const FusedSpace& space_;
  Shared<F>& shared_;
  const int warp_ = uniform_warp_index();

 private:
  __device__ void clear_outer(const Tile& tile) const {
    SCIFUSE_NO_UNROLL
    for (int i = 0; i < 2; ++i) {
      auto* const to = reinterpret_cast<uint4*>(outer_row(tile, i));
      for (unsigned k = lane_index(); k < kTileColumns * outer_size() * sizeof(T) / 16; k += 32)
        to[k] = {};
    }
  }

  template <class Out>
  __device__ void write(const Tile& tile, int first, const float (&channels)[64]) const {
    constexpr int kRuns = kTileChannels / 32;
    const int i = tile.row * kTileRows + 2 * warp_, j = tile.column * kTileColumns + quad_index();
    const int own = first + 8 * lane_in_quad();

    Eight<float> bias[kRuns], runs[2][kRuns];
    SCIFUSE_UNROLL
    for (int run = 0; run < kRuns; ++run) bias[run] = load_out_bias<T, 8>(p_, own + 32 * run);
    int64_t pair[2];
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const PairFactors<float> factors = ledger().factors[16 * warp_ + 8 * half + quad_index()];
      pair[half] = p_.result_offset(tile.item, i + half, j);
      SCIFUSE_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        const auto* products = reinterpret_cast<const float (*)[4]>(channels + 16 * run);
        runs[half][run] = finish_channels(row_of<4>(products, half), bias[run], factors);
      }
    }
    const auto exists = [&](int half) {
      return i + half < p_.side[0].count && j < p_.side[1].count;
    };
    // The loads all come first, since the stores may be to the same place.
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (!p_.residual || !exists(half)) continue;
      SCIFUSE_UNROLL
      for (int run = 0; run < kRuns; ++run)
        add_residual<Out, true>(p_, pair[half], own + 32 * run, runs[half][run]);
    }
    const bool whole = sizeof(Out) == 2 && i + 1 < p_.side[0].count &&
                       first + kTileChannels <= p_.pair_channels &&
                       (tile.column + 1) * kTileColumns <= p_.side[1].count;
    const auto to = [&](int half) { return static_cast<Out*>(p_.result) + pair[half]; };
    if (whole) {
      SCIFUSE_UNROLL
      for (int k = 0; k < 2 * kRuns; k += 2) {
        const Eight<float>* two = runs[k / kRuns] + k % kRuns;
        store_lines(to(k / kRuns) + own + 32 * (k % kRuns), p_.pair_channels, round_to<Out>(two[0]),
                    round_to<Out>(two[1]));
      }
      return;
    }
    SCIFUSE_UNROLL
    for (int k = 0; k < 2 * kRuns; ++k) {
      const int c = own + 32 * (k % kRuns);
      if (exists(k / kRuns) && c < p_.pair_channels)
        store_vector(to(k / kRuns), c, round_to<Out>(runs[k / kRuns][k % kRuns]));
    }
  }

  const hopper::Place first_stage_{shared_.stage};
  Cursor<F::kStages> stages_;
  Cursor<2> ledgers_;
};

#endif

// A consumer is a Consumer<F> with a method run().
template <class F, template <class> class ConsumerOf>
__global__ void __launch_bounds__(kThreads, 1)
    fused(const __grid_constant__ Problem p, const __grid_constant__ Job job) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared<F>*>(memory);
  if (threadIdx.x == 0) {
    shared.stages.initialise(1, kClusterTiles * kConsumerWarps);
    shared.ledgers.initialise(32, 32 * kConsumerWarps);
    for (Barrier& named : shared.named) named.init(1);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
  await_previous_kernel();

  if (warp_index() < kConsumerWarps) {
    cutlass::arch::warpgroup_reg_alloc<232>();
    ConsumerOf<F>(p, job.space, shared).run();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (threadIdx.x == 32 * kConsumerWarps) load_operands(p, job, shared);
    if (warp_index() == kConsumerWarps + 1) write_ledgers(p, job, shared);
    __syncwarp();
  }
  // The other block may still arrive on this one's barriers.
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
#else
  __trap();
#endif
}

template <class F, template <class> class ConsumerOf>
void launch(const Queue& queue, const Problem& p, const FusedSpace& space) {
  static_assert(sizeof(Shared<F>) <= 227 << 10);
  const int64_t tiles =
      int64_t{p.items} * (p.side[0].padded / kClusterRows) * (p.side[1].padded / kTileColumns);
  const int64_t clusters =
      smaller<int64_t>(tiles, queue.properties.multiprocessors / kClusterTiles);
  // While S is small a narrow band's a stays in L2. Past that, a squarer wave reads the least.
  const int band = p.depth < 2048 ? 4 : 6;
  cuda::launch<fused<F, ConsumerOf>>(
      queue, {clusters * kClusterTiles, kThreads, sizeof(Shared<F>), kClusterTiles}, p,
      Job{space, band});
}

}  // namespace scifuse::opm::fused
