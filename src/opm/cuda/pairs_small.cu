// The shallow path's second kernel, for a result too small to fill the card with the tiles of
// pairs.cu. What counts here is the length of each warp's chain of instructions. A block owns 32
// residues i and 32 channels of one residue j. Four warps cover that tile, four such teams share
// the depth, and the first adds up the others' sums after one barrier.
#include "opm/cuda/kernels.h"
#include "opm/cuda/result.cuh"

namespace scifuse::opm {
namespace {

constexpr int kSide = 32, kTeams = 4, kTeamThreads = 128;

template <class T>
__global__ void __launch_bounds__(kTeams* kTeamThreads, sizeof(T) == 2 ? 2 : 1)
    pairs_small(const __grid_constant__ Problem p, const int first_column) {
  using Real = Accumulator<T>;
  __shared__ Real others[kTeams - 1][10][kTeamThreads];
  const Projected &a = p.side[0], &b = p.side[1];
  Digits task{blockIdx.x};
  const int warp = uniform_warp_index(), team = warp / 4, g = quad_index(), t = lane_in_quad();
  const int first_channel = static_cast<int>(blockIdx.y) * kSide + warp % 2 * 16,
            j = task.take(b.count);
  const int i = (a.count > kSide ? task.take(ceil_div(a.count, kSide)) * kSide : 0) +
                warp / 2 % 2 * 16 + g,
            item = static_cast<int>(task.rest);
  const int64_t first_row = int64_t{item} * p.depth + team;
  const T* rows = static_cast<const T*>(a.values) + first_row * a.depth_stride + 8 * t;
  const T* folded =
      static_cast<const T*>(b.values) + first_row * b.depth_stride + j * b.residue_stride + 8 * t;
  const Real* a_terms = static_cast<const Real*>(a.counts) + first_row * a.padded;
  const Real* b_terms = static_cast<const Real*>(b.counts) + first_row * b.padded + j;
  int row[2], channel[2];
  SCIFUSE_UNROLL
  for (int k = 0; k < 2; ++k) {
    row[k] = smaller(i + 8 * k, a.count - 1);
    channel[k] = smaller(first_channel + interleaved_column<2>(k, g), p.pair_channels - 1);
  }
  T* const to = static_cast<T*>(p.result) + p.result_offset(item, i, first_column + j);
  await_previous_kernel();

  const auto bias = load_out_bias<T, 4>(p, first_channel + 4 * t);
  Real sum[2][4] = {}, count[2] = {};
  SCIFUSE_NO_UNROLL
  for (int s = team; s < p.depth; s += kTeams) {
    Eight<T> left[2], right[2];
    SCIFUSE_UNROLL
    for (int k = 0; k < 2; ++k) {
      left[k] = load_vector<T>(rows, row[k] * kHidden);
      right[k] = load_vector<T>(folded, channel[k] * kHidden);
      count[k] += a_terms[row[k]] * *b_terms;
    }
    const Operand<T> top(left[0]), bottom(left[1]);
    SCIFUSE_UNROLL
    for (int k = 0; k < 2; ++k) mma(sum[k], top, bottom, Operand<T>(right[k]));
    rows += kTeams * a.depth_stride;
    folded += kTeams * b.depth_stride;
    a_terms += kTeams * a.padded;
    b_terms += kTeams * b.padded;
  }

  const auto value = [&](int k) -> Real& { return k < 8 ? sum[k / 4][k % 4] : count[k - 8]; };
  const unsigned thread = threadIdx.x % kTeamThreads;
  SCIFUSE_UNROLL
  for (int k = 0; k < 10 && team > 0; ++k) others[team - 1][k][thread] = value(k);
  __syncthreads();
  if (team > 0) return;
  SCIFUSE_UNROLL
  for (int k = 0; k < 10; ++k)
    value(k) = (value(k) + others[0][k][thread]) + (others[1][k][thread] + others[2][k][thread]);
  SCIFUSE_UNROLL
  for (int half = 0; half < 2; ++half) {
    if (i + 8 * half >= a.count) break;
    write_channels(p, to + int64_t{8} * half * p.result_columns * p.pair_channels,
                   first_channel + 4 * t, row_of<2>(sum, half), bias, p.normalise(count[half]));
  }
}

}  // namespace

void launch_pairs_small(const Queue& queue, const Problem& p, int first_column) {
  const int64_t blocks = int64_t{p.items} * ceil_div(p.side[0].count, kSide) * p.side[1].count;
  const cuda::Grid grid{
      .blocks = blocks, .threads = kTeams * kTeamThreads, .rows = ceil_div(p.pair_channels, kSide)};
  with_floating(p.result_type,
                [&]<class T>() { cuda::launch<pairs_small<T>>(queue, grid, p, first_column); });
}

}  // namespace scifuse::opm
