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
__device__ void store_tiled(const Problem& p, const Projected& side, int item, int s, int residue,
                            int h, const Vector<float, N> (&projected)[2]) {
  if (side.hidden_stride == 1) {
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      store_vector(side.tiles, gradient_tiles::index_in_a(p, item, s, residue + half, h),
                   round_to<T>(projected[half]));
    }
    return;
  }
  SCIFUSE_UNROLL
  for (int parity = 0; parity < 2; ++parity) {
    T* const to = static_cast<T*>(side.tiles) +
                  gradient_tiles::index_in_b(side, item, s, residue, h + parity);
    SCIFUSE_UNROLL
    for (int k = parity; k < N; k += 2) {
      store_vector(
          to, k / 2 * gradient_tiles::kTileSize,
          round_to<T>(Vector<float, 2>{{projected[0].element[k], projected[1].element[k]}}));
    }
  }
}

// Where one side has the quad's two cells.
template <class T>
class Places {
 public:
  using Real = Accumulator<T>;

  __device__ Places(const Problem& p, const Projected& side, const Segment& task, int residue)
      : values_(static_cast<T*>(side.values) + side.offset(task.item, task.s, residue)),
        counts_(static_cast<char*>(side.counts) +
                ((int64_t{task.item} * p.padded_depth + task.s) * side.padded + residue) *
                    (has_short_terms(p) ? 2 : sizeof(Real))),
        hidden_stride_(side.hidden_stride),
        residue_stride_(static_cast<int>(side.residue_stride)),
        cells_(side.padded - residue) {}

  __device__ bool exist() const { return cells_ > 0; }

  template <int N>
  __device__ void store(int h, const Vector<Real, N> (&projected)[2]) const {
    if (hidden_stride_ == 1) {
      store_vector(values_, h, round_to<T>(projected[0]));
      if (cells_ > 1) store_vector(values_, residue_stride_ + h, round_to<T>(projected[1]));
      return;
    }
    T* column = values_ + h * hidden_stride_;
    SCIFUSE_UNROLL
    for (int k = 0; k < N; ++k, column += hidden_stride_) {
      store_vector(
          column, 0,
          round_to<T>(Vector<Real, 2>{{projected[0].element[k], projected[1].element[k]}}));
    }
  }

  __device__ void store_terms(const Problem& p, const Vector<Real, 2>& terms) const {
    if (has_short_terms(p)) return store_vector(counts_, 0, round_to<T>(terms));
    static_cast<Real*>(counts_)[0] = terms.element[0];
    if (cells_ > 1) static_cast<Real*>(counts_)[1] = terms.element[1];
  }

 private:
  static __device__ bool has_short_terms(const Problem& p) {
    return sizeof(T) == 2 && p.term_type == p.operand_type;
  }

  T* values_;
  void* counts_;
  int64_t hidden_stride_;
  int residue_stride_, cells_;
};

// For `Sides` sides from `first_side`, 8 Tiles of every 32 hidden channels from `first_hidden`.
template <int Sides, int Tiles, class T, class In, int Runs, class Matrices, class PlacesOf>
__device__ void project_group(const Problem& p, const Segment& task, int first,
                              Cells<T, In, Runs>& cells, const Matrices& matrices, int first_side,
                              int first_hidden, PlacesOf places_of) {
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
      const Places<T> places = places_of(side, residue);
      if (!task.serves(first_side + k) || !places.exist() || h >= p.padded_hidden) continue;
      bool plain = true;
      if constexpr (std::is_same_v<T, BFloat16>) {
        if (side.tiles) store_tiled<T>(p, side, task.item, task.s, residue, h, projected[k]);
        plain = side.tiles != side.values;
      }
      if (plain) places.store(h, projected[k]);
      if (h == 0) places.store_terms(p, cells.count_terms(first_side + k));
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
        project_group<2, 4>(
            p, task, first, cells, matrices, 0, 0,
            [&](const Projected& side, int residue) { return Places<T>(p, side, task, residue); });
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
  // This is one long chain of instructions, so what can be done before the wait is.
  const Places<T> places(p, p.side[side], task, first + 2 * quad_index());
  settle(places);
  prefetch_argument(p);
  await_previous_kernel();
  if (hidden >= p.padded_hidden) return;
  project_group<1, 1>(p, task, first, cells, staging.in_place(), side, hidden,
                      [&](const Projected&, int) { return places; });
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
