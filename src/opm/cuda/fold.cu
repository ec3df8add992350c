// The shallow path's first kernel. It projects side a, and projects side b and folds W into it:
// folded[s, j, c, h] is the sum over k of W[c, h, k] b[s, j, k]. A block takes 16 cells. Four warps
// project a quarter of b's hidden channels each into shared memory, and after a barrier every warp
// folds some channels c. To fill the card, several blocks share those channels. The first of them
// has its other four warps project a, which has blocks of its own only if it is other residues.
#include "opm/cuda/cells.cuh"
#include "opm/cuda/kernels.h"

namespace scifuse::opm {
namespace {

constexpr int kWarps = kCellThreads / 32;

// More blocks shorten each one's slice of channels, but repeat more projections.
SCIFUSE_INLINE constexpr int blocks_per_multiprocessor(int bytes) {
  return bytes == 2 ? 3 : 8 / bytes;
}

// The grid is (rows of the alignment and groups of cells, slices). A slice past the last is for a.
struct FoldTasks {
  int groups;
  int slices;
  int slice_channels;
  int slice_of_a;
};

template <class T>
struct ChannelWeights {
  Eight<T> rows[4];

  __device__ ChannelWeights(const Problem& p, int c) {
    const int first =
        (smaller(c, p.pair_channels - 1) * kHidden + interleaved_column<4>(0, quad_index())) *
            kHidden +
        8 * lane_in_quad();
    SCIFUSE_UNROLL
    for (int tile = 0; tile < 4; ++tile)
      rows[tile] = load_vector<T>(static_cast<const T*>(p.weights.out_weight) + first,
                                  interleaved_column<4>(tile, 0) * kHidden);
  }
};

template <class T, class In>
__global__ void __launch_bounds__(kCellThreads, blocks_per_multiprocessor(sizeof(T)))
    fold(const __grid_constant__ Problem p, const FoldTasks tasks) {
  __shared__ typename Cells<T, In, 1>::Shared shared;
  __shared__ Eight<T> projected[16][4];
  const Projected &a = p.side[0], &b = p.side[1];
  Digits task{blockIdx.x};
  const int first = 16 * task.take(tasks.groups), slice = static_cast<int>(blockIdx.y),
            warp = uniform_warp_index();
  const bool has_a = slice == tasks.slice_of_a && first < a.padded,
             has_b = slice < tasks.slices && first < b.padded;
  Cells<T, In, 1> cells(p, shared, slice < tasks.slices ? b : a, task.rest, first);
  const int g = quad_index(), t = lane_in_quad();
  await_previous_kernel();
  if (!has_a && !has_b) return;

  // The first four warps normalise, so the others are free to ask for b's weights meanwhile.
  const Side side = warp < 4 ? Side::a : Side::b;
  const bool active = warp < 4 ? has_a : has_b;
  Vector<T, 2> quarter[2];
  cells.measure();
  cells.template project<1>(active, side, 0, 8 * (warp % 4), quarter);
  const int begin = slice * tasks.slice_channels + warp,
            end = smaller((slice + 1) * tasks.slice_channels, p.pair_channels);
  ChannelWeights<T> weights(p, begin);
  if (active && warp % 4 == 0 && (side == Side::a || slice == 0))
    cells.write_count_terms(side, 0, first);
  SCIFUSE_UNROLL
  for (int half = 0; half < 2 && active; ++half) {
    const int cell = g + 8 * half;
    if (side == Side::b) {
      store_vector(projected[cell][warp % 4].element, 2 * t, quarter[half]);
    } else if (first + cell < a.padded) {
      store_vector(a.values,
                   task.rest * a.depth_stride + (first + cell) * kHidden + 8 * warp + 2 * t,
                   quarter[half]);
    }
  }
  if (!has_b) return;
  __syncthreads();

  const Operand<T> top(projected[g][t]), bottom(projected[g + 8][t]);
  T* const to = static_cast<T*>(b.values) + task.rest * b.depth_stride +
                (first + g) * b.residue_stride + 8 * t;
  SCIFUSE_NO_UNROLL
  for (int c = begin; c < end; c += kWarps) {
    Accumulator<T> sum[4][4] = {};
    SCIFUSE_UNROLL
    for (int tile = 0; tile < 4; ++tile)
      mma(sum[tile], top, bottom, Operand<T>(weights.rows[tile]));
    if (c + kWarps < end) weights = ChannelWeights<T>(p, c + kWarps);
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (first + g + 8 * half < b.padded)
        store_vector(to + 8 * half * b.residue_stride, c * kHidden,
                     round_to<T>(row_of<4>(sum, half)));
    }
  }
}

}  // namespace

void launch_fold(const Queue& queue, const Problem& p, bool project_rows) {
  const int b_groups = cell_groups(p.side[1]);
  const bool apart = project_rows && !CellTask::sides_agree(p);
  FoldTasks tasks{apart ? larger(cell_groups(p.side[0]), b_groups) : b_groups};
  const int64_t rows = int64_t{p.items} * p.depth;
  const int64_t room =
      int64_t{blocks_per_multiprocessor(size_of(p.result_type))} * queue.properties.multiprocessors;
  tasks.slice_channels = static_cast<int>(
      round_up(ceil_div(p.pair_channels, larger<int64_t>(room / rows / b_groups, 2)), kWarps));
  tasks.slices = ceil_div(p.pair_channels, tasks.slice_channels);
  tasks.slice_of_a = apart ? tasks.slices : project_rows ? 0 : -1;
  const cuda::Grid grid{.blocks = rows * tasks.groups,
                        .threads = kCellThreads,
                        .rows = tasks.slices + (apart ? 1 : 0)};
  with_cell_types(p,
                  [&]<class T, class In>() { cuda::launch<fold<T, In>>(queue, grid, p, tasks); });
}

}  // namespace scifuse::opm
