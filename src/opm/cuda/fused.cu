// The deep outer-product mean on Hopper, in one persistent kernel that never stores the outer
// product.
//
// A block owns a tile of 16 x 8 pairs, and a cluster of two blocks two tiles along i, which share
// every load of b and W by multicast. For each quarter of h, each of two consumer warpgroups sums
// (8 i x 8 h) x (8 j x 32 k) over the depth. A warp then holds that quarter of the outer product
// for 2 x 8 pairs; it rounds it, turns it through its own 2 KiB of shared memory so that pairs are
// rows, and multiplies it by W into the pairs' 128 channels, a quarter of k at a time.
//
// Operands arrive in a ring of stages (tiles.cuh), each a slice of a and b or a slice of W. A
// stage's `full` barrier counts bytes; its `empty` barrier counts the consumer warps of both
// blocks. The third warpgroup has one thread that loads, and one warp that sums the next tile's
// counts into a ring of two.
#include "opm/cuda/hopper.cuh"
#include "opm/cuda/kernels.h"
#include "opm/cuda/result.cuh"
#include "opm/cuda/tiles.cuh"

namespace scifuse::opm {
namespace {

using hopper::Barrier;

constexpr int kConsumerWarps = 8;
constexpr int kThreads = 32 * kConsumerWarps + 128;
constexpr int kPairs = kTileRows * kTileColumns;
constexpr int kStage = kStageOfA + kStageOfB;
constexpr int kStages = 8 * 32 / kStageDepth;  // all that fit
// Cluster tiles along i that sweep j together. More reuse b in L2, but crowd it with a.
constexpr int kBand = 4;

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

struct Shared {
  uint16_t stage[kStages][kStage];
  uint16_t turn[kConsumerWarps][16 * kLine];
  float count[2][kPairs];
  float shrink[2][kPairs];  // keeps a pair's outer product within float16's range
  Ring<kStages> stages;
  Ring<2> counts;
};

SCIFUSE_INLINE int cluster_rows(const Problem& p) {
  return p.side[0].padded / (kClusterTiles * kTileRows);
}
SCIFUSE_INLINE int tile_columns(const Problem& p) { return p.side[1].padded / kTileColumns; }
SCIFUSE_INLINE int cluster_tiles(const Problem& p) {
  return p.items * cluster_rows(p) * tile_columns(p);
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

struct Tile {
  int item, row, column;
};

template <class Visit>
__device__ void for_each_tile(const Problem& p, Visit visit) {
  const int rows = cluster_rows(p), columns = tile_columns(p);
  for (unsigned index = blockIdx.x / kClusterTiles; index < cluster_tiles(p);
       index += gridDim.x / kClusterTiles) {
    const int item = index / (rows * columns), in_item = index % (rows * columns);
    const int band = in_item / (kBand * columns) * kBand, in_band = in_item - band * columns;
    const int height = smaller(kBand, rows - band);
    const int row = (band + in_band % height) * kClusterTiles + blockIdx.x % kClusterTiles;
    visit(Tile{item, row, in_band / height});
  }
}

__device__ void load_operands(const Problem& p, const uint16_t* weight, Shared& shared) {
  Cursor<kStages> cursor;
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
  for_each_tile(p, [&](const Tile& tile) {
    const auto* a =
        static_cast<const uint16_t*>(p.side[0].values) + a_tile_offset(p, tile.item, tile.row, 0);
    const uint16_t* w = weight;
    SCIFUSE_NO_UNROLL
    for (int quarter = 0; quarter < kQuarters; ++quarter) {
      const auto* b =
          static_cast<const uint16_t*>(p.side[1].values) + b_tile_offset(p, tile.item, tile.column);
      SCIFUSE_NO_UNROLL
      for (int k = 0; k < stages_of(p); ++k, a += kStageOfA, b += kStageOfB)
        fill(a, kStageOfA, b, kStageOfB);
      SCIFUSE_NO_UNROLL
      for (int k = 0; k < kQuarters; ++k, w += kStageOfW) fill(nullptr, 0, w, kStageOfW);
    }
  });
}

// TF32 holds a mask of 0 and 1 exactly, and any other at least as well as the operands do.
__device__ void count_pairs(const Problem& p, Shared& shared) {
  const int g = quad_index(), t = lane_in_quad();

  Cursor<2> cursor;
  for_each_tile(p, [&](const Tile& tile) {
    const auto terms = [&](const Projected& side, int group) {
      return static_cast<const float*>(side.counts) + terms_offset(p, side, tile.item, group) +
             16 * t + 2 * g;
    };
    const float *a = terms(p.side[0], tile.row),
                *b = terms(p.side[1], tile.column / 2) + tile.column % 2;
    float sum[4] = {};
    // A whole stage is requested at once: with fewer loads in flight this warp holds up the
    // products.
    SCIFUSE_NO_UNROLL
    for (int stage = 0; stage < stages_of(p);
         ++stage, a += 16 * kStageDepth, b += 16 * kStageDepth) {
      constexpr int kLoads = kStageDepth / 4;
      float top[kLoads], bottom[kLoads], column[kLoads];
      SCIFUSE_UNROLL
      for (int k = 0; k < kLoads; ++k) {
        const auto both = load_vector<float, 2>(a, 64 * k);
        top[k] = both.element[0];
        bottom[k] = both.element[1];
        column[k] = b[64 * k];
      }
      __syncwarp();
      SCIFUSE_UNROLL
      for (int k = 0; k < kLoads; k += 2) mma_tf32(sum, top + k, bottom + k, column + k);
    }
    shared.counts.empty[cursor.slot()].wait(cursor.phase() ^ 1);
    SCIFUSE_UNROLL
    for (int e = 0; e < 4; ++e) {
      const int pair = (g + e / 2 * 8) * kTileColumns + 2 * t + e % 2;
      shared.count[cursor.slot()][pair] = sum[e];
      shared.shrink[cursor.slot()][pair] = __fdividef(1, larger(sum[e], 1.0F));
    }
    shared.counts.full[cursor.slot()].arrive();
    ++cursor.count;
  });
}

template <class T>
class Consumer {
 public:
  __device__ Consumer(const Problem& p, Shared& shared) : p_(p), shared_(shared) {}

  __device__ void compute(const Tile& tile) {
    float channels[64];
    SCIFUSE_NO_UNROLL
    for (int quarter = 0; quarter < kQuarters; ++quarter) {
      float outer[128];
      sum_over_depth(outer);
      if (kShrinks && quarter == 0) await_counts();
      apply_weight(outer, channels, quarter > 0);
    }
    if (!kShrinks) await_counts();
    write(tile, channels);
  }

 private:
  static constexpr bool kShrinks = std::is_same_v<T, Float16>;

  __device__ uint32_t acquire_stage() {
    const unsigned slot = stages_.slot();
    shared_.stages.full[slot].wait(stages_.phase());
    ++stages_.count;
    return shared_address(shared_.stage[slot]);
  }

  // Waits until only `Pending` stages' products are running, and frees the stage before those.
  template <int Pending>
  __device__ void release_stage() {
    cute::warpgroup_wait<Pending>();
    shared_.stages.empty[(stages_.count - 1 - Pending) % kStages].arrive(
        lane_index(), lane_index() < kClusterTiles);
  }

  __device__ void await_counts() { shared_.counts.full[counts_.slot()].wait(counts_.phase()); }

  __device__ void sum_stage(float (&outer)[128], bool accumulate) {
    const uint32_t stage = acquire_stage();
    const uint32_t a = stage + 2 * kSlab * (warp_ / 4), b = stage + 2 * kStageOfA;
    cute::warpgroup_arrive();
    SCIFUSE_UNROLL
    for (int s = 0; s < kStageDepth; s += 16) {
      hopper::issue<hopper::WideProduct<T>>(outer, accumulate || s > 0,
                                            hopper::describe(a + 2 * s * kLine, 2 * kSlab),
                                            hopper::describe(b + 2 * s * kLine, 2 * kSlab));
    }
    cute::warpgroup_commit_batch();
  }

  // The first stage stands apart so that the compiler sees `outer` is dead until then.
  __device__ void sum_over_depth(float (&outer)[128]) {
    sum_stage(outer, false);
    SCIFUSE_NO_UNROLL
    for (int k = 1; k < stages_of(p_); ++k) {
      sum_stage(outer, true);
      release_stage<1>();
    }
    release_stage<0>();
    hopper::pin(outer);
  }

  // Quarter `part` of k, from 8 x 8 blocks of (h, k) to the operand of a product whose rows are
  // pairs.
  __device__ void turn(const float (&outer)[128], int part, uint32_t (&operand)[16]) {
    const int lane = lane_index();
    const auto unit = [&](int line, int index) -> cute::uint128_t& {
      return *reinterpret_cast<cute::uint128_t*>(shared_.turn[warp_] + swizzled(line, index));
    };
    const float* shrink = shared_.shrink[counts_.slot()] + 16 * warp_;
    __syncwarp();
    SCIFUSE_UNROLL
    for (int j = 0; j < kTileColumns; j += 2) {
      uint32_t block[4];
      SCIFUSE_UNROLL
      for (int e = 0; e < 4; ++e) {
        const int i = e % 2, column = j + e / 2, at = 4 * (kQuarters * column + part) + 2 * i;
        const float factor = kShrinks ? shrink[i * kTileColumns + column] : 1;
        block[e] = round_pair<T>(outer[at] * factor, outer[at + 1] * factor);
      }
      cute::SM90_U32x4_STSM_N::copy(block[0], block[1], block[2], block[3],
                                    unit((lane & 8) + j + lane / 16, lane % 8));
    }
    __syncwarp();
    SCIFUSE_UNROLL
    for (int k = 0; k < 16; k += 4) {
      cute::SM75_U32x4_LDSM_N::copy(unit(lane % 16, k / 2 + lane / 16), operand[k], operand[k + 1],
                                    operand[k + 2], operand[k + 3]);
    }
  }

  // Each quarter of k is turned while the one before it is being multiplied.
  __device__ void apply_weight(const float (&outer)[128], float (&channels)[64], bool accumulate) {
    SCIFUSE_UNROLL
    for (int part = 0; part < kQuarters; ++part) {
      uint32_t operand[16];
      turn(outer, part, operand);
      const uint32_t stage = acquire_stage();
      hopper::pin(operand);
      cute::warpgroup_arrive();
      SCIFUSE_UNROLL
      for (int k = 0; k < 16; k += 4) {
        hopper::issue<hopper::RegisterProduct<T>>(
            channels, accumulate || part > 0 || k > 0, operand[k], operand[k + 1], operand[k + 2],
            operand[k + 3], hopper::describe(stage + 8 * k, 16));
      }
      cute::warpgroup_commit_batch();
      if (part > 0) release_stage<1>();
    }
    release_stage<0>();
    hopper::pin(channels);
  }

  __device__ void write(const Tile& tile, const float (&channels)[64]) {
    const int i = tile.row * kTileRows + 2 * warp_, j = tile.column * kTileColumns + quad_index();
    PairFactors<float> factors[2];
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float count = shared_.count[counts_.slot()][16 * warp_ + 8 * half + quad_index()];
      factors[half] = p_.normalise(count);
      if (kShrinks) factors[half].scale *= larger(count, 1.0F);
    }
    shared_.counts.empty[counts_.slot()].arrive();
    ++counts_.count;

    Eight<float> bias[kTileChannels / 32];
    SCIFUSE_UNROLL
    for (int run = 0; run < kTileChannels / 32; ++run)
      bias[run] = load_out_bias<T, 8>(p_, 32 * run + 8 * lane_in_quad());
    __builtin_assume(p_.pair_channels % 8 == 0);
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (i + half >= p_.side[0].count || j >= p_.side[1].count) continue;
      T* to = static_cast<T*>(p_.result) + p_.result_offset(tile.item, i + half, j);
      SCIFUSE_UNROLL
      for (int run = 0; run < kTileChannels / 32; ++run) {
        const auto* products = reinterpret_cast<const float (*)[4]>(channels + 16 * run);
        write_channels(p_, to, 32 * run + 8 * lane_in_quad(), row_of<4>(products, half), bias[run],
                       factors[half]);
      }
    }
  }

  const Problem& p_;
  Shared& shared_;
  const int warp_ = uniform_warp_index();
  Cursor<kStages> stages_;
  Cursor<2> counts_;
};

#endif

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    fused(const __grid_constant__ Problem p, const void* weight) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) unsigned char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.stages.initialise(1, kClusterTiles * kConsumerWarps);
    shared.counts.initialise(32, 32 * kConsumerWarps);
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_sync();
  await_previous_kernel();

  if (warp_index() < kConsumerWarps) {
    cutlass::arch::warpgroup_reg_alloc<232>();
    Consumer<T> consumer(p, shared);
    for_each_tile(p, [&](const Tile& tile) { consumer.compute(tile); });
  } else {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (threadIdx.x == 32 * kConsumerWarps)
      load_operands(p, static_cast<const uint16_t*>(weight), shared);
    if (warp_index() == kConsumerWarps + 1) count_pairs(p, shared);
    __syncwarp();
  }
  // The other block may still arrive on this one's barriers.
  cute::cluster_sync();
#else
  __trap();
#endif
}

}  // namespace

void launch_fused(const Queue& queue, const Problem& p, const void* tiled_weight) {
  const int clusters = smaller(cluster_tiles(p), queue.properties.multiprocessors / kClusterTiles);
  const cuda::Grid grid{clusters * kClusterTiles, kThreads, sizeof(Shared), kClusterTiles};
  if (p.result_type == DType::float16)
    return cuda::launch<fused<Float16>>(queue, grid, p, tiled_weight);
  cuda::launch<fused<BFloat16>>(queue, grid, p, tiled_weight);
}

}  // namespace scifuse::opm
