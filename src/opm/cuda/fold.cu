// The shallow path's first kernel. It projects side a, and projects side b and folds W into it:
// folded[s, j, c, h] is the sum over k of W[c, h, k] b[s, j, k]. A lane's projection is already its
// operand for that product, so nothing passes through memory. To fill the card, several warps
// repeat one projection of b and each take a slice of c.
#include "opm/cuda/cells.cuh"
#include "opm/cuda/kernels.h"

namespace scifuse::opm {
namespace {

// More warps shorten each one's slice, but repeat more projections.
constexpr int kWarpsPerMultiprocessor = 8;

// For one row of the alignment.
struct FoldTasks {
  int a_groups;
  int b_groups;
  int slices;
  int slice_channels;

  SCIFUSE_INLINE int count() const { return a_groups + b_groups * slices; }
};

template <class T, class In>
__global__ void __launch_bounds__(32 * kCellWarps)
    fold(const __grid_constant__ Problem p, const FoldTasks tasks) {
  const unsigned task = blockIdx.x * kCellWarps + warp_index(), row = task / tasks.count();
  const int part = static_cast<int>(task % tasks.count()) - tasks.a_groups;
  const bool is_a = part < 0;
  const int begin = is_a ? 0 : part / tasks.b_groups * tasks.slice_channels;
  const int end = is_a ? 0 : smaller(begin + tasks.slice_channels, p.pair_channels);
  await_previous_kernel();
  if (row >= p.items * p.depth) return;

  const T* weight = static_cast<const T*>(p.weights.out_weight);
  for (int c = begin; c < smaller(end, begin + 4); ++c) {
    prefetch_to_l1(weight + (c * kHidden + lane_index()) * kHidden);
  }
  const Cells<T, In> cells(p, is_a ? Side::a : Side::b, row,
                           is_a ? part + tasks.a_groups : part % tasks.b_groups);
  if (begin == 0) cells.write_count_terms();
  Eight<T> projected[2];
  cells.project(0, projected);

  const Projected& side = cells.side();
  const int k = 8 * lane_in_quad();
  T* to = static_cast<T*>(side.values) + cells.item * side.item_stride +
          cells.s * side.depth_stride + cells.residue(0) * side.residue_stride + k;
  const auto store = [&](int half, int c, const Eight<T>& value) {
    if (cells.is_stored(half)) store_vector(to, 8 * half * side.residue_stride + c * kHidden, value);
  };
  if (is_a) {
    store(0, 0, projected[0]);
    store(1, 0, projected[1]);
  }
  const Operand<T> top(projected[0]), bottom(projected[1]);
  // Several channels' weights are requested before the first is used.
  constexpr int kAhead = 8 / sizeof(T);
  for (int first = begin; first < end; first += kAhead) {
    Eight<T> rows[kAhead][4];
    SCIFUSE_UNROLL
    for (int e = 0; e < 4 * kAhead; ++e) {
      const int c = smaller(first + e / 4, end - 1), h = interleaved_column<4>(e % 4, quad_index());
      rows[e / 4][e % 4] = load_vector<T>(weight, (c * kHidden + h) * kHidden + k);
    }
    SCIFUSE_UNROLL
    for (int c = 0; c < kAhead; ++c) {
      if (first + c >= end) break;
      Accumulator<T> sum[4][4] = {};
      SCIFUSE_UNROLL
      for (int tile = 0; tile < 4; ++tile) mma(sum[tile], top, bottom, Operand<T>(rows[c][tile]));
      store(0, first + c, round_to<T>(row_of<4>(sum, 0)));
      store(1, first + c, round_to<T>(row_of<4>(sum, 1)));
    }
  }
}

}  // namespace

void launch_fold(const Queue& queue, const Problem& p, bool project_rows) {
  FoldTasks tasks{project_rows ? cell_groups(p.side[0]) : 0, cell_groups(p.side[1])};
  const int64_t rows = int64_t{p.items} * p.depth;
  const int64_t warps = int64_t{kWarpsPerMultiprocessor} * queue.properties.multiprocessors;
  const int64_t slices = larger<int64_t>(warps / (rows * tasks.b_groups), 1);
  tasks.slice_channels = static_cast<int>(round_up(ceil_div(p.pair_channels, slices), 2));
  tasks.slices = ceil_div(p.pair_channels, tasks.slice_channels);
  with_cell_types(p, [&]<class T, class In>() {
    cuda::launch<fold<T, In>>(queue, {ceil_div(rows * tasks.count(), kCellWarps), 32 * kCellWarps}, p, tasks);
  });
}

}  // namespace scifuse::opm
