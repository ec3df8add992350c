// Projects both sides into the layouts that Projected describes. A warp takes 16 residues of a row,
// and a quad two neighbours, so that it fills whole sectors where residues are the last axis. If
// the cells are too few to fill the card, `project_few` has eight warps take the same ones, each
// for one side and a quarter of its hidden channels.
#include "opm/cuda/cell_tasks.cuh"
#include "opm/cuda/cells.cuh"
#include "opm/cuda/kernels.h"

namespace scifuse::opm {
namespace {

template <class T, int N>
__device__ void store_tiled(const Projected& side, int item, int s, int residue, int h,
                            const Vector<float, N> (&projected)[2]) {
  if (side.hidden_stride == 1) {
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      store_vector(side.values, gradient_tiles::index_in_a(side, item, s, residue + half, h),
                   round_to<T>(projected[half]));
    }
    return;
  }
  SCIFUSE_UNROLL
  for (int parity = 0; parity < 2; ++parity) {
    T* const to = static_cast<T*>(side.values) +
                  gradient_tiles::index_in_b(side, item, s, residue, h + parity);
    SCIFUSE_UNROLL
    for (int k = parity; k < N; k += 2) {
      store_vector(
          to, k / 2 * gradient_tiles::kTileSize,
          round_to<T>(Vector<float, 2>{{projected[0].element[k], projected[1].element[k]}}));
    }
  }
}

template <class T, class Real, int N>
__device__ void store_side(const Projected& side, int item, int s, int residue, int h,
                           const Vector<Real, N> (&projected)[2]) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    if (side.tiled) return store_tiled<T>(side, item, s, residue, h, projected);
  }
  T* const to = static_cast<T*>(side.values) + side.offset(item, s, residue);
  if (side.hidden_stride == 1) {
    store_vector(to, h, round_to<T>(projected[0]));
    if (residue + 1 < side.padded)
      store_vector(to, side.residue_stride + h, round_to<T>(projected[1]));
    return;
  }
  T* column = to + h * side.hidden_stride;
  SCIFUSE_UNROLL
  for (int k = 0; k < N; ++k, column += side.hidden_stride) {
    store_vector(column, 0,
                 round_to<T>(Vector<Real, 2>{{projected[0].element[k], projected[1].element[k]}}));
  }
}

// For `Sides` sides from `first_side`, 8 Tiles of every 32 hidden channels from `first_hidden`.
template <int Sides, int Tiles, class T, class In, int Runs, class Matrices>
__device__ void project_group(const Problem& p, const Segment& task, int first,
                              Cells<T, In, Runs>& cells, const Matrices& matrices, int first_side,
                              int first_hidden) {
  using Real = Accumulator<T>;
  const int residue = first + 2 * quad_index(),
            real = task.s < p.depth ? p.side[task.side].count : 0;
  if (Sides > 1 && first + 32 <= real) cells.prefetch(16);
  cells.measure(residue < real, residue + 1 < real);
  SCIFUSE_NO_UNROLL
  for (int hidden = first_hidden; hidden < p.padded_hidden; hidden += 32) {
    Vector<Real, 2 * Tiles> projected[Sides][2];
    cells.template project<Sides, Tiles>(matrices, first_side, hidden, projected);
    const int h = hidden + 2 * Tiles * lane_in_quad();
    SCIFUSE_UNROLL
    for (int k = 0; k < Sides; ++k) {
      const Projected& side = p.side[first_side + k];
      if (!task.serves(first_side + k) || residue >= side.padded || h >= p.padded_hidden) continue;
      store_side<T>(side, task.item, task.s, residue, h, projected[k]);
      if (h > 0) continue;
      const int64_t at = (int64_t{task.item} * p.padded_depth + task.s) * side.padded + residue;
      const auto terms = cells.count_terms(first_side + k);
      if (sizeof(T) == 2 && p.term_type == p.operand_type) {
        store_vector(side.counts, at, round_to<T>(terms));
      } else {
        static_cast<Real*>(side.counts)[at] = terms.element[0];
        if (residue + 1 < side.padded) static_cast<Real*>(side.counts)[at + 1] = terms.element[1];
      }
    }
    if (Runs > 0) return;
  }
}

template <class T, class In, int Runs>
__device__ Cells<T, In, Runs> first_cells(const Problem& p, const Segment& task) {
  const Cell top{task.item, task.s, p.side[task.side].first + task.first + 2 * quad_index()};
  return Cells<T, In, Runs>::at(p, top, {top.item, top.s, top.residue + 1});
}

template <class T, class In, int Runs>
__global__ void __launch_bounds__(kCellThreads<T, In, Runs>, 1)
    project(const __grid_constant__ Problem p, const CellTasks tasks, const Staging<T> staging) {
  await_previous_kernel();
  const auto matrices = staging.template stage<32 * Runs>([&] {
    const unsigned index = uniform_warp_index() * gridDim.x + blockIdx.x;
    if (index >= tasks.count || p.channels <= 64) return;
    tasks.for_each_segment(p, index, [&](const Segment& task) {
      if (task.s < p.depth && task.first + 16 <= p.side[task.side].count)
        first_cells<T, In, Runs>(p, task).prefetch(0);
    });
  });
  for_own_tasks(tasks.count, [&](unsigned index) {
    tasks.for_each_segment(p, index, [&](const Segment& task) {
      auto cells = first_cells<T, In, Runs>(p, task);
      SCIFUSE_NO_UNROLL
      for (int first = task.first; first < task.end; first += 16, cells.move_on())
        project_group<2, 4>(p, task, first, cells, matrices, 0, 0);
    });
  });
}

// The grid is (groups, sides of every row).
template <class T, class In, int Runs>
__global__ void __launch_bounds__(128, sizeof(T) == 8 ? 2 : 4)
    project_few(const __grid_constant__ Problem p, const Staging<T> staging) {
  Digits digits{blockIdx.y};
  const int side = digits.take(2), s = digits.take(p.padded_depth),
            hidden = 8 * uniform_warp_index();
  const int first = 16 * static_cast<int>(blockIdx.x);
  const Segment task{static_cast<int>(digits.rest), s, first, first + 16, side, false};
  auto cells = first_cells<T, In, Runs>(p, task);
  prefetch_argument(p);
  await_previous_kernel();
  if (hidden >= p.padded_hidden) return;
  project_group<1, 1>(p, task, first, cells, staging.in_place(), side, hidden);
}

}  // namespace

void launch_project(const Queue& queue, const Problem& p) {
  const int multiprocessors = queue.properties.multiprocessors;
  const int groups = ceil_div(larger(p.side[0].padded, p.side[1].padded), 16);
  if (int64_t{groups} * p.padded_depth * p.items <= 2 * multiprocessors) {
    return with_cell_form<2>(p, [&]<class T, class In, int Runs>() {
      cuda::launch<project_few<T, In, Runs>>(
          queue, {.blocks = groups, .threads = 128, .rows = 2 * p.padded_depth * p.items}, p,
          Staging<T>(p.weights.weight, p.padded_hidden, p.padded_channels));
    });
  }
  with_cell_form<8>(p, [&]<class T, class In, int Runs>() {
    constexpr int kThreads = kCellThreads<T, In, Runs>;
    const CellTasks tasks(p, multiprocessors * kThreads / 32);
    const Staging<T> staging(p.weights.weight, p.padded_hidden, p.padded_channels);
    cuda::launch<project<T, In, Runs>>(queue, staging.grid(queue, tasks.count, kThreads), p, tasks,
                                       staging);
  });
}

}  // namespace scifuse::opm
