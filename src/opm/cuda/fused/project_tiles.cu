// Writes the fused kernel's operands, in the layouts of tiles.cuh, as far as the live tiles need
// them. A warp takes 16 residues of a row at a time. W is rearranged first.
#include "opm/cuda/cell_tasks.cuh"
#include "opm/cuda/cells.cuh"
#include "opm/cuda/fused/tiles.cuh"
#include "opm/cuda/kernels.h"

namespace scifuse::opm {
namespace {

template <class T>
__device__ void store_planes(uint16_t* to, int plane_stride, Eight<float> values) {
  SCIFUSE_UNROLL
  for (int plane = 0; plane < planes_of(sizeof(T)); ++plane)
    store_vector(to, plane * plane_stride, peel<T>(values));
}

template <class T>
__device__ void tile_weight(const Problem& p, unsigned piece, void* tiled) {
  const int H = p.padded_hidden;
  Digits index{piece};
  const int unit = index.take(8), line = index.take(kTileChannels);
  const int64_t stage = index.rest;
  const int k = index.take(H / 8) * 8, h = index.take(H / 8) * 8 + unit;
  const int c = static_cast<int>(index.rest) * kTileChannels + line / 32 * 32 +
                interleaved_column<4>(line % 32 / 8, line % 8);
  store_planes<T>(static_cast<uint16_t*>(tiled) + stage * planes_of(sizeof(T)) * kStageOfW +
                      swizzled(line, unit),
                  kStageOfW,
                  c < p.pair_channels
                      ? widen(load_vector<T>(p.weights.out_weight, (c * H + h) * H + k))
                      : Eight<float>{});
}

// By the whole warp, whose even lanes bring side a's terms and whose odd ones bring side b's.
template <bool Short>
__device__ void write_terms(const Problem& p, float* group, int s, Vector<float, 2> two,
                            bool wanted) {
  if constexpr (Short) {
    const auto is_plain = [](float term) { return term == 0 || term == 1; };
    const int side = lane_in_quad() % 2;
    const unsigned own = (two.element[0] != 0 ? 1 : 0) + (two.element[1] != 0 ? 0x100 : 0);
    const unsigned both = __reduce_or_sync(kFullWarp, own << (quad_index() + 16 * side));
    const bool plain = __all_sync(kFullWarp, is_plain(two.element[0]) && is_plain(two.element[1]));
    if (wanted && quad_index() == 0)
      term_bits(p, group)[s] = (both >> 16 * side & 0xffff) | (plain ? 0 : kNotPlain);
    two = {{nearest_tf32(two.element[0]), nearest_tf32(two.element[1])}};
  }
  if (wanted) store_vector(group, 16 * s + 2 * quad_index(), two);
}

template <class T, class In, int Runs, class Matrices>
__device__ void project_segment(const Problem& p, const Segment& task, const Matrices& matrices) {
  constexpr int kPlanes = planes_of(sizeof(T));
  // Past the live depth this is some other number, and is not used.
  const int source = p.source_row(task.item, smaller(task.s, p.depth - 1));
  const bool real_row = task.s < p.live_part(task.item).depth;
  const Projected& own = p.side[task.side];

  const Tiling tiling{p, kPlanes, parts_of(kPlanes, p.padded_hidden)};
  const int64_t stage = static_cast<unsigned>(task.s) / kStageDepth * kPlanes;
  const int line = task.s & (kStageDepth - 1), g = quad_index(), t = lane_in_quad();
  const int b_unit = g * tiling.parts + (t & (tiling.parts - 1));
  const int group = task.first / 16, real = real_row ? own.count : 0;
  uint16_t* a = tiling.a(task.item, group, t) + stage * kStageOfA + swizzled(line, g);
  uint16_t* b = tiling.b(task.item, 2 * group, kPlanes > 1 ? t / 2 : 0) +
                stage * tiling.stage_of_b() + b_unit / 8 * kSlab + swizzled(line, b_unit % 8);
  const int64_t tile_size = tiling.stages() * kStageDepth * kTileColumns * p.padded_hidden;  // b's
  // Lane t writes side t's count terms.
  float* terms = terms_of(p, t % 2, task.item, group);
  const auto limit = [&](int side) {
    return task.serves(side) && 8 * t < p.padded_hidden ? p.side[side].padded : 0;
  };
  const int a_limit = limit(0), b_limit = limit(1);
  const Cell top{task.item, source, own.first + task.first + g};
  auto cells = Cells<T, In, Runs>::at(p, top, {top.item, top.s, top.residue + 8});
  SCIFUSE_NO_UNROLL
  for (int first = task.first; first < task.end; first += 16, cells.move_on()) {
    if (first + 32 <= real) cells.prefetch(16);
    cells.measure(first + g < real, first + g + 8 < real);
    Eight<float> projected[2][2];
    cells.template project<2, 4>(matrices, 0, 0, projected);
    write_terms<kPlanes == 1>(p, terms, task.s, cells.count_terms(t % 2),
                              t < 2 && first < (t == 0 ? a_limit : b_limit));
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half, b += tile_size) {
      if (first < a_limit) store_planes<T>(a + half * kSlab, kStageOfA, projected[0][half]);
      if (first + 8 * half < b_limit) store_planes<T>(b, tiling.stage_of_b(), projected[1][half]);
    }
    a += 2 * tile_size;
    terms += int64_t{kTermsPitch} * p.padded_depth;
  }
}

template <class T, class In, int Runs>
__global__ void __launch_bounds__(kCellThreads<T, In, Runs>, 1)
    project_tiles(const __grid_constant__ Problem p, const CellTasks tasks,
                  const Staging<T> staging, void* tiled_weight) {
#if __CUDA_ARCH__ >= 900
  await_previous_kernel();
  const auto matrices = staging.template stage<32 * Runs>([&] {
    const unsigned pieces =
        round_up(p.pair_channels, kTileChannels) * (p.padded_hidden * p.padded_hidden / 8);
    SCIFUSE_NO_UNROLL
    for (unsigned piece = (warp_index() * gridDim.x + blockIdx.x) * 32 + lane_index();
         piece < pieces; piece += gridDim.x * blockDim.x)
      tile_weight<T>(p, piece, tiled_weight);
  });
  for_own_tasks(tasks.count, [&](unsigned index) {
    tasks.for_each_segment<kStageDepth, kClusterRows>(
        p, index, [&](const Segment& task) { project_segment<T, In, Runs>(p, task, matrices); });
  });
#endif
}

}  // namespace

void launch_project_tiles(const Queue& queue, const Problem& p, void* tiled_weight) {
  with_cell_form<8>(p, [&]<class T, class In, int Runs>() {
    if constexpr (sizeof(T) <= 4) {
      constexpr int kThreads = kCellThreads<T, In, Runs>;
      const CellTasks tasks(p, queue.properties.multiprocessors * kThreads / 32);
      const Staging<T> staging(p.weights.weight, p.padded_hidden, p.padded_channels);
      cuda::launch<project_tiles<T, In, Runs>>(queue, staging.grid(queue, tasks.count, kThreads), p,
                                               tasks, staging, tiled_weight);
    }
  });
}

}  // namespace scifuse::opm
