// Turns the fused kernel's 16-bit operands into 8-bit ones, in place. Each column (one residue's
// one hidden channel) loses its mean over the live rows, and the rest is scaled to [-127, 127]. The
// deviations sum to zero, so the product of two columns is that of their deviations plus the depth
// times that of their means.
//
// A cluster owns one slab's 64 columns, and each of its blocks a share of the rows, which it reads
// twice. In between they exchange their sums and extremes. 8-bit products want the depth along
// their lines, so stages 2 n and 2 n + 1 become one slab at stage 2 n, with 64 bytes for each
// column in wgmma's 64-byte swizzle. Both sides order its rows alike, which is all that a sum
// needs. A thread reads four rows of eight columns; a barrier then separates every read of a round
// from its writes.
#include <cooperative_groups.h>

#include "opm/cuda/fused/tiles.cuh"
#include "opm/cuda/kernels.h"

namespace scifuse::opm {
namespace {

constexpr int kThreads = 256, kRoundDepth = 4 * kStageDepth;
// The shares of all the running blocks should stay in L2 until their second reading.
constexpr int kShareDepth = 4 * kRoundDepth, kMostShares = 8;

struct Column {
  float sum = 0, low = infinity<float>(), high = -infinity<float>();

  __device__ void add(const Column& other) {
    sum += other.sum;
    low = fminf(low, other.low);
    high = fmaxf(high, other.high);
  }
};

template <class T>
class Slabs {
 public:
  __device__ Slabs(uint16_t* first, int stage_size, int depth)
      : first_(first), stage_size_(stage_size), depth_(depth) {}

  static __device__ int unit() { return static_cast<int>(threadIdx.x % 8); }
  static __device__ int word() { return static_cast<int>(threadIdx.x / 8 % 16); }
  static __device__ int slab() { return static_cast<int>(threadIdx.x / 128); }
  static __device__ int row(int first, int k) { return first + 64 * slab() + word() + 16 * k; }

  struct Rows {
    uint4 words[4];
    __device__ Eight<float> operator[](int k) const {
      return widen(reinterpret_cast<const Eight<T>&>(words[k]));
    }
  };

  // Rows past the end repeat the last.
  __device__ Rows load(int first) const {
    Rows rows;
    SCIFUSE_UNROLL
    for (int k = 0; k < 4; ++k) {
      const unsigned s = smaller(row(first, k), depth_ - 1);
      rows.words[k] = *reinterpret_cast<const uint4*>(stage(s / kStageDepth) +
                                                      swizzled(s % kStageDepth, unit()));
    }
    return rows;
  }

  __device__ uint16_t* stage(int64_t index) const { return first_ + index * stage_size_; }

 private:
  uint16_t* first_;
  int stage_size_, depth_;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    quantise(const __grid_constant__ Problem p, const FusedSpace space) {
#if __CUDA_ARCH__ >= 900
  // The padding after each eight columns spreads a warp's words over the banks.
  constexpr int kUnitWords = 8 * 16 + 4;
  __shared__ __align__(16) uint32_t turned[2][2][8 * kUnitWords];
  __shared__ float partial[3][kThreads / 32][64];
  __shared__ float shares[3][64];
  __shared__ Quantisation found[64];  // with the scale inverted

  const Tiling tiling{p, 1, 4};
  const int a_slabs = p.side[0].padded / 2, thread = static_cast<int>(threadIdx.x);
  const auto cluster = cooperative_groups::this_cluster();
  const int rank = static_cast<int>(cluster.block_rank());
  Digits index{blockIdx.x / cluster.num_blocks()};
  int slab = index.take(a_slabs + p.side[1].padded / 2);
  const int item = static_cast<int>(index.rest), side = slab < a_slabs ? 0 : 1;
  slab -= side * a_slabs;
  await_previous_kernel();
  const Live live = p.live_part(item);
  const int first_residue = side == 0 ? slab / 8 * kTileRows + slab % 2 * 8 : 2 * slab;
  if (first_residue >=
      round_up(live_count(p.side[side], live), side == 0 ? kClusterRows : kTileColumns))
    return;
  const Slabs<T> slabs(side == 0 ? tiling.a(item, slab / 8, slab / 2 % 4) + slab % 2 * kSlab
                                 : tiling.b(item, slab / 4, 0) + slab % 4 * kSlab,
                       side == 0 ? kStageOfA : tiling.stage_of_b(), live.depth);

  // By the live depth alone, so that padding changes no bit.
  const int share = kShareDepth * ceil_div(live.depth, kShareDepth * kMostShares),
            begin = rank * share, end = smaller(begin + share, live.depth);

  Column own[8];
#pragma unroll 2
  for (int first = begin; first < end; first += kRoundDepth) {
    const auto rows = slabs.load(first);
    SCIFUSE_UNROLL
    for (int k = 0; k < 4; ++k) {
      const Eight<float> x = rows[k];
      const float counted = slabs.row(first, k) < live.depth ? 1 : 0;
      SCIFUSE_UNROLL
      for (int e = 0; e < 8; ++e) own[e].add({x.element[e] * counted, x.element[e], x.element[e]});
    }
  }
  typename Slabs<T>::Rows rows{};
  if (begin < end) rows = slabs.load(begin);
  SCIFUSE_UNROLL
  for (int e = 0; e < 8; ++e) {
    SCIFUSE_UNROLL
    for (int step = 8; step < 32; step *= 2) {
      const auto trade = [&](float x) { return __shfl_xor_sync(kFullWarp, x, step); };
      own[e].add({trade(own[e].sum), trade(own[e].low), trade(own[e].high)});
    }
    if (lane_index() >= 8) continue;
    partial[0][warp_index()][8 * slabs.unit() + e] = own[e].sum;
    partial[1][warp_index()][8 * slabs.unit() + e] = own[e].low;
    partial[2][warp_index()][8 * slabs.unit() + e] = own[e].high;
  }
  __syncthreads();
  if (thread < 64) {
    Column all;
    for (int warp = 0; warp < kThreads / 32; ++warp)
      all.add({partial[0][warp][thread], partial[1][warp][thread], partial[2][warp][thread]});
    shares[0][thread] = all.sum, shares[1][thread] = all.low, shares[2][thread] = all.high;
  }
  cluster.sync();
  if (thread < 64) {
    Column all;
    SCIFUSE_UNROLL
    for (unsigned block = 0; block < kMostShares; ++block) {
      if (block >= cluster.num_blocks()) continue;
      const float* from = cluster.map_shared_rank(shares[0] + thread, block);
      all.add({from[0], from[64], from[128]});
    }
    const float mean = all.sum / static_cast<float>(live.depth);
    const float scale = larger(fmaxf(all.high - mean, mean - all.low) / 127, 0x1p-126F);
    found[thread] = {1 / scale, mean};
    const int residue = first_residue + thread / (side == 0 ? 8 : kHidden);
    const int hidden = side == 0 ? slab / 2 % 4 * 8 + thread % 8 : thread % kHidden;
    if (rank == 0)
      space.columns[side][(int64_t{item} * p.side[side].padded + residue) * kHidden + hidden] = {
          scale, side == 0 ? all.sum : mean};
  }
  __syncthreads();
  cluster.barrier_arrive();

  Quantisation column[8];
  SCIFUSE_UNROLL
  for (int e = 0; e < 8; ++e) column[e] = found[8 * slabs.unit() + e];
  for (int first = begin; first < end; first += kRoundDepth) {
    uint32_t words[8] = {};
    SCIFUSE_UNROLL
    for (int k = 0; k < 4; ++k) {
      const Eight<float> x = rows[k];
      // Takes byte k from the second word, or a zero for a row past the end.
      const unsigned selector =
          slabs.row(first, k) < live.depth ? (0x3210 & ~(0xf << 4 * k)) | 4 << 4 * k : 0x3210;
      SCIFUSE_UNROLL
      for (int e = 0; e < 8; ++e) {
        // Adding this leaves the rounded value in the low bits.
        const float shifted = fmaf(x.element[e] - column[e].mean, column[e].scale, 0x1.8p23F);
        words[e] = __byte_perm(words[e], __float_as_uint(shifted), selector);
      }
    }
    if (first + kRoundDepth < end) rows = slabs.load(first + kRoundDepth);
    auto& buffer = turned[first / kRoundDepth % 2];
    SCIFUSE_UNROLL
    for (int e = 0; e < 8; ++e)
      buffer[slabs.slab()][slabs.unit() * kUnitWords + 16 * e + slabs.word()] = words[e];
    __syncthreads();
    const int line = thread / 4, piece = (thread ^ line / 2) % 4;
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (first + 64 * half >= live.depth) break;
      reinterpret_cast<uint4*>(slabs.stage(first / kStageDepth + 2 * half))[thread] =
          *reinterpret_cast<const uint4*>(buffer[half] + line / 8 * kUnitWords + line % 8 * 16 +
                                          4 * piece);
    }
  }
  // The others may still be reading this block's share.
  cluster.barrier_wait();
#endif
}

}  // namespace

void launch_quantise(const Queue& queue, const Problem& p, const FusedSpace& space) {
  const int64_t slabs = int64_t{p.items} * (p.side[0].padded + p.side[1].padded) / 2;
  const int shares = smaller(ceil_div(p.depth, kShareDepth), kMostShares);
  const cuda::Grid grid{.blocks = slabs * shares, .threads = kThreads, .cluster = shares};
  if (p.operand_type == DType::float16)
    return cuda::launch<quantise<Float16>>(queue, grid, p, space);
  cuda::launch<quantise<BFloat16>>(queue, grid, p, space);
}

}  // namespace scifuse::opm
