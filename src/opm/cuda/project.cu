// Projects both sides for the general path, into the layouts that Projected describes.
#include "opm/cuda/cells.cuh"
#include "opm/cuda/kernels.h"

namespace scifuse::opm {
namespace {

template <class T, class In>
__global__ void __launch_bounds__(kCellThreads, sizeof(T) == 2   ? 3
                                                : sizeof(T) == 4 ? 2
                                                                 : 1)
    project(const __grid_constant__ Problem p) {
  using Block = Cells<T, In, CellTask::kGroups>;
  __shared__ typename Block::Shared shared;
  const CellTask task(p, blockIdx.x);
  Block cells(p, shared, p.side[static_cast<int>(task.cells)], task.row, task.first);
  const Projected& side = p.side[static_cast<int>(task.side)];
  await_previous_kernel();
  cells.measure();
  for (int first = 0; first < p.padded_hidden; first += 32) {
    Eight<T> projected[2];
    if (first > 0) __syncthreads();
    cells.template project<4>(task.active, task.side, task.group, first, projected);
    if (!task.active) continue;
    if (first == 0) cells.write_count_terms(task.side, task.group, task.residue());
    const int h = first + 8 * lane_in_quad();
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int residue = task.residue() + quad_index() + 8 * half;
      if (h >= p.padded_hidden || residue >= side.padded) continue;
      T* to = static_cast<T*>(side.values) + side.offset(cells.item, cells.s, residue);
      if (side.hidden_stride == 1) {
        store_vector(to, h, projected[half]);
      } else {
        SCIFUSE_UNROLL
        for (int k = 0; k < 8; ++k) to[(h + k) * side.hidden_stride] = projected[half].element[k];
      }
    }
  }
}

}  // namespace

void launch_project(const Queue& queue, const Problem& p) {
  with_cell_types(p, [&]<class T, class In>() {
    cuda::launch<project<T, In>>(queue, {CellTask::blocks(p), kCellThreads}, p);
  });
}

}  // namespace scifuse::opm
