// The shallow path's second kernel: z[i, j, c] is the sum over s and h of a[s, i, h] times
// folded[s, j, c, h]. A warp owns some channels of one residue j, and walks down a band of
// residues i. Operands come straight from L1, and a block's warps write side by side in a row of z.
#include "opm/cuda/kernels.h"
#include "opm/cuda/result.cuh"

namespace scifuse::opm {
namespace {

constexpr int kWarps = 4;

struct PairTasks {
  int first_column;
  int chunks;  // of one pair's channels
  int bands;
  int band_rows;
};

// A warp's tile is 16 RowTiles x 8 ColumnTiles.
template <class T, int RowTiles, int ColumnTiles>
__global__ void __launch_bounds__(32 * kWarps, RowTiles > 1 && sizeof(T) == 2 ? 3 : 2)
    pairs(const __grid_constant__ Problem p, const PairTasks tasks) {
  using Real = Accumulator<T>;
  constexpr int kRun = smaller(ColumnTiles, 4), kRuns = ColumnTiles / kRun, kRows = 2 * RowTiles;
  const Projected &a = p.side[0], &b = p.side[1];
  const unsigned task = blockIdx.x * kWarps + warp_index(), pair = task / tasks.chunks;
  const unsigned band = pair / b.count;
  const int first_channel = static_cast<int>(task % tasks.chunks) * 8 * ColumnTiles;
  const int j = static_cast<int>(pair % b.count), item = static_cast<int>(band / tasks.bands);
  const int begin = static_cast<int>(band % tasks.bands) * tasks.band_rows;
  const int end = smaller(begin + tasks.band_rows, a.count);
  const int g = quad_index(), t = lane_in_quad();
  await_previous_kernel();
  if (item >= p.items) return;

  int column[ColumnTiles];
  SCIFUSE_UNROLL
  for (int tile = 0; tile < ColumnTiles; ++tile) {
    const int c = first_channel + tile / kRun * 8 * kRun + interleaved_column<kRun>(tile % kRun, g);
    column[tile] = smaller(c, p.pair_channels - 1) * kHidden + 8 * t;
  }
  const auto own_channel = [&](int run) { return first_channel + (4 * run + t) * 2 * kRun; };
  Vector<Real, 2 * kRun> bias[kRuns];
  SCIFUSE_UNROLL
  for (int run = 0; run < kRuns; ++run) bias[run] = load_out_bias<T, 2 * kRun>(p, own_channel(run));

  for (int i = begin + g; i - g < end; i += 16 * RowTiles) {
    Real sum[RowTiles][ColumnTiles][4] = {}, count[kRows] = {};
    const T* rows = static_cast<const T*>(a.values) + item * a.item_stride + i * kHidden + 8 * t;
    const T* folded = static_cast<const T*>(b.values) + item * b.item_stride + j * b.residue_stride;
    const Real* a_terms = static_cast<const Real*>(a.counts) + int64_t{item} * p.depth * a.padded + i;
    const Real* b_terms = static_cast<const Real*>(b.counts) + int64_t{item} * p.depth * b.padded + j;
#pragma unroll(ColumnTiles == 2 && sizeof(T) < 8 ? 4 : 1)
    for (int s = 0; s < p.depth; ++s) {
      Operand<T> row[kRows];
      SCIFUSE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        row[r] = Operand<T>(load_vector<T>(rows, 8 * r * kHidden));
        count[r] += a_terms[8 * r] * *b_terms;
      }
      SCIFUSE_UNROLL
      for (int tile = 0; tile < ColumnTiles; ++tile) {
        const Operand<T> channel(load_vector<T>(folded, column[tile]));
        SCIFUSE_UNROLL
        for (int r = 0; r < RowTiles; ++r) mma(sum[r][tile], row[2 * r], row[2 * r + 1], channel);
      }
      rows += a.depth_stride;
      folded += b.depth_stride;
      a_terms += a.padded;
      b_terms += b.padded;
    }

    SCIFUSE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (i + 8 * r >= end) break;
      T* to = static_cast<T*>(p.result) + p.result_offset(item, i + 8 * r, tasks.first_column + j);
      const PairFactors<Real> factors = p.normalise(count[r]);
      SCIFUSE_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        write_channels(p, to, own_channel(run), row_of<kRun>(sum[r / 2] + run * kRun, r % 2),
                       bias[run], factors);
      }
    }
  }
}

template <class T, int RowTiles, int ColumnTiles>
void launch_tiled(const Queue& queue, const Problem& p, int first_column, int band_rows) {
  const PairTasks tasks{first_column, ceil_div(p.pair_channels, 8 * ColumnTiles),
                        ceil_div(p.side[0].count, band_rows), band_rows};
  const int64_t warps = int64_t{p.items} * tasks.bands * p.side[1].count * tasks.chunks;
  cuda::launch<pairs<T, RowTiles, ColumnTiles>>(queue, {ceil_div(warps, kWarps), 32 * kWarps}, p, tasks);
}

}  // namespace

void launch_pairs(const Queue& queue, const Problem& p, int first_column) {
  // Large tiles load less for each product, but a small result has too few to fill the card.
  // Longer bands reuse `folded` from L1, but end the grid less evenly.
  const int64_t elements = int64_t{p.items} * p.side[0].count * p.side[1].count * p.pair_channels;
  const int64_t tiles = elements / (32 * 64) / queue.properties.multiprocessors;
  const int band_rows = tiles >= 128 ? 128 : 32;
  with_floating(p.result_type, [&]<class T>() {
    if (tiles < 4) return launch_tiled<T, 1, 2>(queue, p, first_column, 16);
    launch_tiled<T, sizeof(T) < 8 ? 2 : 1, sizeof(T) == 2 ? 8 : 4>(queue, p, first_column, band_rows);
  });
}

}  // namespace scifuse::opm
