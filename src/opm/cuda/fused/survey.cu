// Finds each item's live rows and its last live column, on Hopper. A cluster takes an item, and its
// warps search the rows from their ends, so that an unpadded row costs one load. They leave each
// row's end in `live_rows`; after the cluster's barrier, its first block turns that into the list.
#include <cooperative_groups.h>

#include <cub/block/block_scan.cuh>

#include "opm/cuda/kernels.h"
#include "scifuse/device.cuh"

namespace scifuse::opm {
namespace {

constexpr int kThreads = 1024, kMostBlocks = 8;

// `Bits` is as wide as the mask's type, and `value_bits` leaves out a floating one's sign.
template <class Bits>
struct MaskRows {
  const Bits* data;
  int64_t row_stride, stride;
  Bits value_bits;

  __device__ bool is_live(int s, int residue) const {
    return (data[s * row_stride + residue * stride] & value_bits) != 0;
  }

  // By a warp: one past the row's last live cell.
  __device__ int end_of(int s, int end) const {
    constexpr int kAtOnce = 16;
    for (; end > 0; end -= 32 * kAtOnce) {
      int found = 0;
      SCIFUSE_UNROLL
      for (int k = kAtOnce - 1; k >= 0; --k) {
        const int residue = larger(end - 1 - lane_index() - 32 * k, 0);
        if (is_live(s, residue)) found = residue + 1;
      }
      found = __reduce_max_sync(kFullWarp, found);
      if (found > 0) return found;
    }
    return 0;
  }
};

template <class Bits>
__global__ void __launch_bounds__(kThreads)
    survey(const __grid_constant__ Problem p, const Bits value_bits, const int blocks) {
#if __CUDA_ARCH__ >= 900
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan;
  __shared__ int last_end;
  const int item = static_cast<int>(blockIdx.x / blocks),
            rank = static_cast<int>(blockIdx.x % blocks);
  const MaskRows<Bits> mask{p.mask.at<Bits>(p.batch, p.first_item + item), p.mask.stride[0],
                            p.mask.stride[1], value_bits};
  int* const rows = p.live_rows + int64_t{item} * p.depth;
  const int warps = blocks * warp_count(), thread = static_cast<int>(threadIdx.x);
  if (thread == 0) last_end = 0;
  await_previous_kernel();

  for (int first = rank * warp_count() + warp_index(); first < p.depth; first += 32 * warps) {
    const int s = first + lane_index() * warps;
    int end = p.residues;
    unsigned padded = __ballot_sync(kFullWarp, s < p.depth && !mask.is_live(s, end - 1));
    for (; padded != 0; padded &= padded - 1) {
      const int lane = __ffs(static_cast<int>(padded)) - 1;
      const int found = mask.end_of(first + lane * warps, p.residues - 1);
      if (lane == lane_index()) end = found;
    }
    if (s < p.depth) rows[s] = end;
  }
  if (blocks > 1) {
    cooperative_groups::this_cluster().sync();
  } else {
    __syncthreads();
  }
  if (rank > 0) return;

  // A row's place is never after its own entry, and every entry of a round is read before the scan.
  int depth = 0, most = 0;
  for (int first = 0; first < p.depth; first += kThreads) {
    const int end = first + thread < p.depth ? rows[first + thread] : 0;
    most = larger(most, end);
    int before = 0, count = 0;
    Scan(scan).ExclusiveSum(end > 0 ? 1 : 0, before, count);
    if (end > 0) rows[depth + before] = first + thread;
    depth += count;
    most = __reduce_max_sync(kFullWarp, most);
    if (lane_index() == 0) atomicMax(&last_end, most);
    __syncthreads();
  }
  if (thread == 0) p.live[item] = {depth, last_end};
#endif
}

}  // namespace

void launch_survey(const Queue& queue, const Problem& p) {
  const int blocks = smaller(ceil_div(p.depth, 128), kMostBlocks);
  const auto launch = [&]<class Bits>() {
    const auto all = static_cast<Bits>(~Bits{});
    cuda::launch<survey<Bits>>(queue, {int64_t{p.items} * blocks, kThreads, 0, blocks}, p,
                               static_cast<Bits>(is_floating(p.mask_type) ? all >> 1 : all),
                               blocks);
  };
  switch (size_of(p.mask_type)) {
    case 1:
      return launch.operator()<unsigned char>();
    case 2:
      return launch.operator()<uint16_t>();
    case 4:
      return launch.operator()<uint32_t>();
    default:
      return launch.operator()<uint64_t>();
  }
}

}  // namespace scifuse::opm
