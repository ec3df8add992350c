// Writes the fused kernel's operands, in the layouts of tiles.cuh. The first blocks rearrange W.
#include "opm/cuda/cells.cuh"
#include "opm/cuda/kernels.h"
#include "opm/cuda/tiles.cuh"

namespace scifuse::opm {
namespace {

constexpr int kThreads = 32 * kCellWarps;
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
__global__ void __launch_bounds__(kThreads, 6)
    project_tiles(const __grid_constant__ Problem p, void* tiled_weight) {
  await_previous_kernel();
  if (blockIdx.x < kWeightBlocks) return tile_weight<T>(p, tiled_weight);
  const CellTask task(p, blockIdx.x - kWeightBlocks);
  if (!task.exists(p)) return;
  Cells<T, In> cells(p, task.side, task.row, task.group);
  cells.read();
  float* terms = static_cast<float*>(cells.side().counts) + terms_offset(p, cells.side(), cells.item, task.group) + 16 * cells.s;
  cells.visit_count_terms([&](int half, float term) { terms[2 * quad_index() + half] = nearest_tf32(term); });
  Eight<T> projected[2];
  cells.template project<4>(0, projected);

  const int64_t stage = cells.s / kStageDepth;
  const int line = cells.s % kStageDepth, g = quad_index(), t = lane_in_quad();
  SCIFUSE_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int64_t at = task.side == Side::a
                           ? a_tile_offset(p, cells.item, task.group, t) + stage * kStageOfA +
                                 half * kSlab + swizzled(line, g)
                           : b_tile_offset(p, cells.item, 2 * task.group + half) + stage * kStageOfB +
                                 g / 2 * kSlab + swizzled(line, g % 2 * 4 + t);
    if (cells.is_stored(half)) store_vector(cells.side().values, at, projected[half]);
  }
}

}  // namespace

void launch_project_tiles(const Queue& queue, const Problem& p, void* tiled_weight) {
  with_cell_types(p, [&]<class T, class In>() {
    if constexpr (sizeof(T) == 2) {
      cuda::launch<project_tiles<T, In>>(queue, {kWeightBlocks + CellTask::blocks(p), kThreads}, p, tiled_weight);
    }
  });
}

}  // namespace scifuse::opm
