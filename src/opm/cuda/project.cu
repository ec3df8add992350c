// Projects both sides for the general path, into the layouts that Projected describes.
#include "opm/cuda/cells.cuh"
#include "opm/cuda/kernels.h"

namespace scifuse::opm {
namespace {

template <class T, class In>
__global__ void __launch_bounds__(32 * kCellWarps) project(const __grid_constant__ Problem p) {
  const CellTask task(p, blockIdx.x);
  await_previous_kernel();
  if (!task.exists(p)) return;
  Cells<T, In> cells(p, task.side, task.row, task.group);
 cells.read();
  const Projected& side = cells.side();
  cells.write_count_terms();
  for (int first = 0; first < p.padded_hidden; first += 32) {
    Eight<T> projected[2];
    cells.template project<4>(first, projected);
    const int h = first + 8 * lane_in_quad();
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (h >= p.padded_hidden || !cells.is_stored(half)) continue;
      T* to = static_cast<T*>(side.values) + side.offset(cells.item, cells.s, cells.residue(half));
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
    cuda::launch<project<T, In>>(queue, {CellTask::blocks(p), 32 * kCellWarps}, p);
  });
}

}  // namespace scifuse::opm
