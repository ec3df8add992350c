// The backward pass's WeightGradientJob: computes a block's outer products again, at any depth, and
// multiplies them by the scaled gradient without their leaving the registers.
//
// A block keeps two k. Its tile is 4 i x 128 j, and each of two consumer warpgroups sums
// (2 i x 32 h) x (2 k x 128 j) over the depth. With a's places in the order of gradient_tiles.h, a
// thread then holds just what it must bring to the product of (2 k x 32 h) x (i, j) with the
// gradient. A cluster of two blocks takes two tiles along i, and shares b by multicast.
//
// A stage of the ring is 32 rows of a and b, or 16 j of the gradient. Only a is tiled; the others
// lie as the library's products want them. One thread of a third warpgroup loads. `full` barriers
// count bytes, and `empty` ones the consumer warps of both blocks.
#include "opm/cuda/fused/pipeline.cuh"
#include "opm/cuda/kernels.h"
#include "runtime/tensor_map.h"

namespace scifuse::opm::weight_gradient {
namespace {

using fused::Cursor, fused::kBlockThreads, fused::kConsumerWarps, fused::Ring;
using Job = WeightGradientJob;

constexpr int kStages = 9, kRows = Job::kClusterRows / kClusterTiles, kColumns = 2 * kLine,
              kStageColumns = 16;

struct Buffers {
  // A slab of a for each warpgroup, and then b's: (64 j, k). Or the gradient: (64 c, i, j).
  uint16_t stage[kStages][6][kSlab];
  Ring<kStages> stages;
};

struct Arguments {
  CUtensorMap b, gradient;
  Problem p;
  Job job;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

struct Tile {
  int item, row, column;  // the row counts within the block of pairs
  int slabs;              // of 64 j
};

__device__ int cluster_index() { return static_cast<int>(blockIdx.x / kClusterTiles); }
__device__ int block_rank() { return static_cast<int>(blockIdx.x % kClusterTiles); }
__device__ int first_k() { return 2 * (cluster_index() % Job::kGroups); }

// Down the rows first, so that all the clusters read the same columns of b together.
template <class Visit>
__device__ void for_each_tile(const Job& job, Visit visit) {
  const PairBlock& block = job.block;
  const int down = ceil_div(block.rows, Job::kClusterRows),
            across = ceil_div(block.columns, kColumns);
  SCIFUSE_NO_UNROLL
  for (int index = cluster_index() / Job::kGroups; index < block.items * across * down;
       index += job.parts / Job::kPartsOfCluster) {
    Digits digits{static_cast<unsigned>(index)};
    const int row = digits.take(down) * Job::kClusterRows + block_rank() * kRows,
              column = digits.take(across) * kColumns;
    visit(Tile{static_cast<int>(digits.rest), row, column, block.columns - column > kLine ? 2 : 1});
  }
}

__device__ void load(const Arguments& given, Buffers& shared) {
  constexpr int kSlabBytes = 2 * kSlab;
  const Problem& p = given.p;
  Cursor<kStages> cursor;
  for_each_tile(given.job, [&](const Tile& tile) {
    const uint16_t* a =
        static_cast<const uint16_t*>(p.side[0].tiles) +
        gradient_tiles::index_in_a(p, tile.item, 0, given.job.block.first_row + tile.row, 0);
    SCIFUSE_NO_UNROLL
    for (int s = 0; s < p.padded_depth; s += kStageDepth, a += kSlab, ++cursor.count) {
      hopper::Barrier& full = shared.stages.claim(cursor, (2 + 2 * tile.slabs) * kSlabBytes);
      auto& stage = shared.stage[cursor.slot()];
      SCIFUSE_UNROLL
      for (int half = 0; half < 2; ++half) {
        if (half < tile.slabs) {
          hopper::box_multicast(
              stage[2 + 2 * half + block_rank()], given.b,
              {tile.column + half * kLine, first_k() + block_rank(), s, tile.item}, full,
              kClusterTiles);
        }
        hopper::bulk_copy(stage[half], a + half * p.padded_depth * kLine, kSlabBytes, full);
      }
    }
    SCIFUSE_NO_UNROLL
    for (int j = 0; j < tile.slabs * kLine; j += kStageColumns, ++cursor.count) {
      hopper::Barrier& full = shared.stages.claim(cursor, 4 * kSlabBytes);
      SCIFUSE_UNROLL
      for (int half = 0; half < 2; ++half) {
        hopper::box_copy(shared.stage[cursor.slot()][2 * half], given.gradient,
                         {half * kLine, tile.column + j, tile.row, tile.item}, full);
      }
    }
  });
}

class Consumer {
 public:
  __device__ Consumer(const Arguments& given, Buffers& shared)
      : given_(given), stages_(shared.stages, shared.stage) {}

  __device__ void run() {
    float sums[64] = {};
    hopper::pin(sums);
    for_each_tile(given_.job, [&](const Tile& tile) {
      if (tile.slabs == 2) return add_tile<2>(sums);
      add_tile<1>(sums);
    });
    write(sums);
  }

 private:
  template <int Size>
  __device__ void sum_stage(float (&outer)[Size], bool accumulate) {
    const hopper::Place stage = stages_.acquire();
    cute::warpgroup_arrive();
    fused::multiply_slabs<BFloat16>(outer, accumulate, stage + 2 * warpgroup_ * kSlab,
                                    stage + 4 * kSlab);
    cute::warpgroup_commit_batch();
  }

  template <int Slabs>
  __device__ void add_tile(float (&sums)[64]) {
    float outer[64 * Slabs];  // 64 j, k, 8 j, i, j
    stages_.sum_over_depth<kStageDepth>(given_.p.padded_depth,
                                        [&](bool accumulate) { sum_stage(outer, accumulate); });
    hopper::pin(outer);

    SCIFUSE_UNROLL
    for (int step = 0; step < 4 * Slabs; ++step) {
      uint32_t rounded[8];  // i, 8 j, k
      SCIFUSE_UNROLL
      for (int e = 0; e < 8; ++e) {
        const float* two =
            outer + step / 4 * 64 + e % 2 * 32 + step % 4 * 8 + e / 2 % 2 * 4 + e / 4 * 2;
        rounded[e] = round_pair<BFloat16>(two[0], two[1]);
      }
      const hopper::Place stage = stages_.acquire() + 2 * warpgroup_ * kSlab;
      hopper::pin(rounded);
      cute::warpgroup_arrive();
      SCIFUSE_UNROLL
      for (int i = 0; i < 2; ++i) {
        hopper::issue<hopper::RegisterProduct<BFloat16, hopper::gmma::Major::MN>>(
            sums, true, rounded[4 * i], rounded[4 * i + 1], rounded[4 * i + 2], rounded[4 * i + 3],
            hopper::describe(stage + i * kSlab, 4 * kSlab));
      }
      cute::warpgroup_commit_batch();
      if (step > 0) stages_.retire<1>();
    }
    stages_.retire<0>();
    hopper::pin(sums);
  }

  __device__ void write(const float (&sums)[64]) const {
    constexpr int kChannel = kHidden * kHidden;
    const int part =
        (cluster_index() / Job::kGroups * kClusterTiles + block_rank()) * 2 + warpgroup_;
    float* const to = given_.job.to + part * Job::kPartSize + 2 * lane_in_quad() * kChannel +
                      first_k() * kHidden + warp_index() % 4 * 8 + quad_index();
    const auto place = [&](int e) {
      return to + (e / 4 * 8 + e % 2) * kChannel + e / 2 % 2 * kHidden;
    };
    fused::write_sums<64>(given_.job.accumulate, [&](int e) { return sums[e]; }, place);
  }

  const Arguments& given_;
  fused::ClusterStages<kStages, uint16_t[6][kSlab]> stages_;
  const int warpgroup_ = uniform_warp_index() / 4;
};

#endif

__global__ void __launch_bounds__(kBlockThreads, 1)
    weight_gradient(const __grid_constant__ Arguments given) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = *reinterpret_cast<Buffers*>(memory);
  fused::run_in_cluster([&] { shared.stages.initialise(1, kClusterTiles * kConsumerWarps); },
                        [&] { Consumer(given, shared).run(); },
                        [&] {
                          if (threadIdx.x == 32 * kConsumerWarps) load(given, shared);
                        });
#else
  __trap();
#endif
}

}  // namespace
}  // namespace scifuse::opm::weight_gradient

namespace scifuse::opm {

void launch_weight_gradient(const Queue& queue, const Problem& p, const WeightGradientJob& job) {
  namespace own = weight_gradient;
  static_assert(sizeof(own::Buffers) <= 227 << 10);
  const int pitch = job.block.pitch, items = job.block.items;
  const own::Arguments given{
      cuda::map_of_16_bits(p.side[1].values, {pitch, kHidden, p.padded_depth, items},
                           {kLine, 1, kStageDepth, 1}),
      cuda::map_of_16_bits(job.scaled, {p.padded_pair_channels, pitch, job.block.rows, items},
                           {kLine, own::kStageColumns, own::kRows, 1}),
      p, job};
  const int clusters = job.parts / job.kPartsOfCluster * job.kGroups;
  cuda::launch<own::weight_gradient>(
      queue, {clusters * kClusterTiles, fused::kBlockThreads, sizeof(own::Buffers), kClusterTiles},
      given);
}

}  // namespace scifuse::opm
