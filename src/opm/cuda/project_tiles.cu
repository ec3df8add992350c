// Writes the fused kernel's operands, in the layouts of tiles.cuh. The first blocks rearrange W.
#include "opm/cuda/cells.cuh"
#include "opm/cuda/kernels.h"
#include "opm/cuda/tiles.cuh"

namespace scifuse::opm {
namespace {

constexpr int kThreads = kCellThreads;
constexpr int kWeightBlocks = kQuarters * kQuarters * kStageOfW / 8 / kThreads;

template <class T>
__device__ void tile_weight(const Problem& p, void* tiled) {
  const int index = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  const int unit = index % 8, line = index / 8 % kTileChannels, stage = index / 8 / kTileChannels;
  const int c = line / 32 * 32 + interleaved_column<4>(line % 32 / 8, line % 8);
  const int h = stage / kQuarters * 8 + unit, k = stage % kQuarters * 8;
  const Eight<T> value = c < p.pair_channels
                             ? load_vector<T>(p.weights.out_weight, (c * kHidden + h) * kHidden + k)
                             : Eight<T>{};
  store_vector(tiled, stage * kStageOfW + swizzled(line, unit), value);
}

template <class T, class In>
__global__ void __launch_bounds__(kThreads, 3)
    project_tiles(const __grid_constant__ Problem p, void* tiled_weight) {
  using Block = Cells<T, In, CellTask::kGroups>;
  __shared__ typename Block::Shared shared;
  await_previous_kernel();
  if (blockIdx.x < kWeightBlocks) return tile_weight<T>(p, tiled_weight);
  const CellTask task(p, blockIdx.x - kWeightBlocks);
  Block cells(p, shared, p.side[static_cast<int>(task.cells)], task.row, task.first);
  cells.measure();
  Eight<T> projected[2];
  cells.template project<4>(task.active, task.side, task.group, 0, projected);
  if (!task.active) return;

  const Projected& side = p.side[static_cast<int>(task.side)];
  const int group = task.residue() / 16, lane = lane_index();
  if (lane < 16) {
    float* terms =
        static_cast<float*>(side.counts) + terms_offset(p, side, cells.item, group) + 16 * cells.s;
    terms[lane] =
        nearest_tf32(cells.count_term(task.side, 16 * task.group + lane / 2 + lane % 2 * 8));
  }
  const int64_t stage = static_cast<unsigned>(cells.s) / kStageDepth;
  const int line = cells.s & (kStageDepth - 1), g = quad_index(), t = lane_in_quad();
  const bool is_a = task.side == Side::a;
  const int64_t at =
      is_a ? a_tile_offset(p, cells.item, group, t) + stage * kStageOfA + swizzled(line, g)
           : b_tile_offset(p, cells.item, 2 * group) + stage * kStageOfB + g / 2 * kSlab +
                 swizzled(line, g % 2 * 4 + t);
  store_vector(side.values, at, projected[0]);
  if (task.residue() + 8 < side.padded)
    store_vector(side.values, at + (is_a ? kSlab : int64_t{stages_of(p)} * kStageOfB),
                 projected[1]);
}

}  // namespace

void launch_project_tiles(const Queue& queue, const Problem& p, void* tiled_weight) {
  with_cell_types(p, [&]<class T, class In>() {
    if constexpr (sizeof(T) == 2) {
      cuda::launch<project_tiles<T, In>>(queue, {kWeightBlocks + CellTask::blocks(p), kThreads}, p,
                                         tiled_weight);
    }
  });
}

}  // namespace scifuse::opm
