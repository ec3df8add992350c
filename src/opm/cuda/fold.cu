// The shallow path's first kernel. It projects side a, and projects side b and folds W into it:
// folded[s, j, c, h] is the sum over k of W[c, h, k] b[s, j, k]. A block takes 16 cells of one side.
// Four warps project a quarter of the hidden channels each into shared memory, and after one barrier
// every warp folds some channels c. To fill the card, several blocks share the channels of one b.
#include "opm/cuda/cells.cuh"
#include "opm/cuda/kernels.h"

namespace scifuse::opm {
namespace {

constexpr int kWarps = kCellThreads / 32;
// More blocks shorten each one's slice of channels, but repeat more projections.
SCIFUSE_INLINE constexpr int blocks_per_multiprocessor(int bytes) { return bytes == 2 ? 3 : 8 / bytes; }

// For one row of the alignment.
struct FoldTasks {
  int a_groups;
  int b_groups;
  int slices;
  int slice_channels;

  SCIFUSE_INLINE int count() const { return a_groups + b_groups * slices; }
};

template <class T>
struct ChannelWeights {
  Eight<T> rows[4];

  __device__ ChannelWeights(const Problem& p, int c) {
    SCIFUSE_UNROLL
    for (int tile = 0; tile < 4; ++tile) {
      const int h = interleaved_column<4>(tile, quad_index());
      rows[tile] = load_vector<T>(p.weights.out_weight, (smaller(c, p.pair_channels - 1) * kHidden + h) * kHidden + 8 * lane_in_quad());
    }
  }
};

template <class T, class In>
__global__ void __launch_bounds__(32 * kWarps, blocks_per_multiprocessor(sizeof(T)))
    fold(const __grid_constant__ Problem p, const FoldTasks tasks) {
  __shared__ typename Cells<T, In, 1>::Shared shared;
 __shared__ Eight<T> projected[16][4];
  const unsigned row = blockIdx.x / tasks.count();
  const int part = static_cast<int>(blockIdx.x % tasks.count()) - tasks.a_groups;
  const bool is_a = part < 0;
  const int begin = is_a ? 0 : part / tasks.b_groups * tasks.slice_channels;
  const int end = smaller(begin + tasks.slice_channels, p.pair_channels);
  const Side which = is_a ? Side::a : Side::b;
  const Projected& side = p.side[static_cast<int>(which)];
  const int first = 16 * (is_a ? part + tasks.a_groups : part % tasks.b_groups), warp = uniform_warp_index();
  Cells<T, In, 1> cells(p, shared, side, row, first);
  const int g = quad_index(), t = lane_in_quad();
  T* const to = static_cast<T*>(side.values) + cells.item * side.item_stride + cells.s * side.depth_stride +
                (first + g) * side.residue_stride + 8 * t;
  const int64_t to_bottom = 8 * side.residue_stride;
  const bool stored[] = {first + g < side.padded, first + g + 8 < side.padded};
  const auto store = [&](int half, int c, const Eight<T>& value) {
    if (stored[half]) store_vector(to, half * to_bottom + c * kHidden, value);
  };
  await_previous_kernel();

  // A channel's weights are 32 rows of k.
  if (!is_a && begin + warp < end) prefetch_to_l2(static_cast<const T*>(p.weights.out_weight) + ((begin + warp) * kHidden + lane_index()) * kHidden);
  cells.measure();
  // The first four warps normalise, so the others can ask for their weights meanwhile.
  Vector<T, 2> quarter[2];
  cells.template project<1>(warp >= 4, which, 0, 8 * (warp % 4), quarter);
  if (warp >= 4) {
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) store_vector(projected[g + 8 * half][warp % 4].element, 2 * t, quarter[half]);
  }
  ChannelWeights<T> weights(p, begin + warp);
  if (begin == 0 && warp == 0) cells.write_count_terms(which, 0, first);
  __syncthreads();
  if (is_a) {
    if (warp_index() == 0) store(0, 0, projected[g][t]);
    if (warp_index() == 1) store(1, 0, projected[g + 8][t]);
    return;
  }

  const Operand<T> top(projected[g][t]), bottom(projected[g + 8][t]);
  SCIFUSE_NO_UNROLL
  for (int c = begin + warp; c < end; c += kWarps) {
    Accumulator<T> sum[4][4] = {};
    SCIFUSE_UNROLL
    for (int tile = 0; tile < 4; ++tile) mma(sum[tile], top, bottom, Operand<T>(weights.rows[tile]));
    if (c + kWarps < end) weights = ChannelWeights<T>(p, c + kWarps);
    store(0, c, round_to<T>(row_of<4>(sum, 0)));
    store(1, c, round_to<T>(row_of<4>(sum, 1)));
  }
}

}  // namespace

void launch_fold(const Queue& queue, const Problem& p, bool project_rows) {
  FoldTasks tasks{project_rows ? cell_groups(p.side[0]) : 0, cell_groups(p.side[1])};
  const int64_t rows = int64_t{p.items} * p.depth;
  const int64_t room = int64_t{blocks_per_multiprocessor(size_of(p.result_type))} * queue.properties.multiprocessors / rows;
  const int64_t slices = larger<int64_t>(room / tasks.b_groups, 2);
  tasks.slice_channels = static_cast<int>(round_up(ceil_div(p.pair_channels, slices), kWarps));
  tasks.slices = ceil_div(p.pair_channels, tasks.slice_channels);
  with_cell_types(p, [&]<class T, class In>() { cuda::launch<fold<T, In>>(queue, {rows * tasks.count(), 32 * kWarps}, p, tasks); });
}

}  // namespace scifuse::opm
