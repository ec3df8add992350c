// The shallow path folds W into side b: folded[s, j, c, h] is the sum over k of W[c, h, k] b[s, j,
// k]. A warp holds the part of W that gives one 128-byte line of each cell, and walks through
// groups of 16 cells, which are counted over [item, s, column of the block].
#include "opm/cuda/kernels.h"
#include "opm/cuda/result.cuh"

namespace scifuse::opm {
namespace {

constexpr int kWarps = 4;

template <class T>
__global__ void __launch_bounds__(32 * kWarps)
    fold(const __grid_constant__ Problem p, const Folded folded) {
  constexpr int kRun = 8 / sizeof(T), kTiles = 2 * kRun;  // a run of tiles gives a lane 16 bytes
  const Projected& b = p.side[1];
  const int g = quad_index(), t = lane_in_quad(), pitch = p.padded_pair_channels * kHidden;
  const int first = (static_cast<int>(blockIdx.x) * kWarps + warp_index()) * 8 * kTiles;
  // The kernel before this one has waited for whatever wrote W.
  Eight<T> weights[kTiles];
  SCIFUSE_UNROLL
  for (int tile = 0; tile < kTiles; ++tile) {
    const int row = first + tile / kRun * 8 * kRun + interleaved_column<kRun>(tile % kRun, g);
    weights[tile] = load_vector<T>(p.weights.out_weight, row * kHidden + 8 * t);
  }
  const unsigned cells = p.items * p.depth * folded.columns;
  const auto load = [&](unsigned cell) {
    cell = smaller(cell, cells - 1);
    const unsigned row = cell / folded.columns;
    return load_vector<T>(
        b.values, row * b.depth_stride +
                      (folded.first_column + cell - row * folded.columns) * kHidden + 8 * t);
  };
  await_previous_kernel();

  unsigned cell = 16 * blockIdx.y + g;
  Eight<T> next[2] = {load(cell), load(cell + 8)};
  SCIFUSE_NO_UNROLL
  for (; cell - g < cells; cell += 16 * gridDim.y) {
    const Operand<T> top(next[0]), bottom(next[1]);
    next[0] = load(cell + 16 * gridDim.y);
    next[1] = load(cell + 16 * gridDim.y + 8);
    Accumulator<T> sum[kTiles][4] = {};
    SCIFUSE_UNROLL
    for (int tile = 0; tile < kTiles; ++tile)
      mma(sum[tile], top, bottom, Operand<T>(weights[tile]));
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      store_lines(
          static_cast<T*>(folded.values) + int64_t{cell + 8 * half} * pitch + first + 2 * kRun * t,
          pitch, round_to<T>(row_of<kRun>(sum, half)), round_to<T>(row_of<kRun>(sum + kRun, half)));
    }
  }
}

}  // namespace

void launch_fold(const Queue& queue, const Problem& p, const Folded& folded) {
  const int lines = p.padded_pair_channels * kHidden * size_of(p.operand_type) / 128;
  const int groups = ceil_div(p.items * p.depth * folded.columns, 16);
  const int walkers = std::clamp(16 * queue.properties.multiprocessors / lines, 1, groups);
  with_floating(p.operand_type, [&]<class T>() {
    cuda::launch<fold<T>>(
        queue, {.blocks = lines / kWarps, .threads = 32 * kWarps, .rows = walkers}, p, folded);
  });
}

}  // namespace scifuse::opm
