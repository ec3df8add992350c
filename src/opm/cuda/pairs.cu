// The shallow path's second kernel: z[i, j, c] is the sum over s and h of a[s, i, h] times
// folded[s, j, c, h]. A block owns a tile of residues i and channels, and walks along a run of
// residues j. Each (j, s) is a stage in a ring in shared memory, so one column's loads overlap the
// stores of the one before. The barrier at the top of a step frees the stage that the last one read.
#include "opm/cuda/kernels.h"
#include "opm/cuda/result.cuh"

namespace scifuse::opm {
namespace {

constexpr int kThreads = 256;
// More stages hide more latency, but two blocks must fit a multiprocessor.
constexpr int kRingBytes = 80 << 10;
// Longer runs start the ring less often, but end the grid less evenly.
constexpr int kBlocksPerMultiprocessor = 12;

// A warp's part is 16 RowTiles x 8 ColumnTiles.
template <class Element, int RowWarps, int RowTiles, int ColumnTiles>
struct Tile {
  using T = Element;
  static constexpr int kRowWarps = RowWarps, kRowTiles = RowTiles, kColumnTiles = ColumnTiles;
  static constexpr int kRows = 16 * RowTiles * RowWarps, kChannels = 8 * ColumnTiles * kThreads / 32 / RowWarps;

  struct alignas(16) Stage {
    T a[kRows * kHidden];
    T folded[kChannels * kHidden];
    Accumulator<T> terms[kRows + 1];  // each row's count term, and then the column's
  };
  static constexpr int kStages = smaller<int>(kRingBytes / sizeof(Stage), 8);
};

struct PairTasks {
  int first_column;
  int row_tiles, channel_tiles, runs;
  int run_length;
};

// Rows past `count` are zeros.
template <int Rows, class T>
__device__ void stage_rows(T* to, const T* from, int count) {
  constexpr int kVector = 16 / sizeof(T);
  SCIFUSE_UNROLL
  for (int first = 0; first < Rows * kHidden; first += kThreads * kVector) {
    const int e = first + static_cast<int>(threadIdx.x) * kVector;
    if (Rows * kHidden >= kThreads * kVector || e < Rows * kHidden) {
      const bool read = e < count * kHidden;
      copy_async<16>(to + e, from + (read ? e : 0), read);
    }
  }
}

template <class Shape>
__global__ void __launch_bounds__(kThreads, 2) pairs(const __grid_constant__ Problem p, const PairTasks tasks) {
  using T = typename Shape::T;
  using Real = Accumulator<T>;
  // A lane's run of channels is one 16-byte store.
  constexpr int kRun = smaller<int>(Shape::kColumnTiles, 8 / sizeof(T)), kRuns = Shape::kColumnTiles / kRun;
  constexpr int kOwnRows = 2 * Shape::kRowTiles, kStages = Shape::kStages;
  extern __shared__ __align__(16) unsigned char memory[];
  auto* const ring = reinterpret_cast<typename Shape::Stage*>(memory);

  const Projected &a = p.side[0], &b = p.side[1];
  unsigned task = blockIdx.x;
  const auto take = [&](unsigned count) {
    const unsigned index = task % count;
    task /= count;
    return static_cast<int>(index);
  };
  const int first_channel = take(tasks.channel_tiles) * Shape::kChannels, begin = take(tasks.runs) * tasks.run_length;
  const int first_row = take(tasks.row_tiles) * Shape::kRows, item = static_cast<int>(task);
  const int end = smaller(begin + tasks.run_length, b.count), rows = a.count - first_row;
  const int own_row = warp_index() % Shape::kRowWarps * 16 * Shape::kRowTiles + quad_index();
  const int warp_channel = warp_index() / Shape::kRowWarps * 8 * Shape::kColumnTiles, t = lane_in_quad();

  const T* a_values = static_cast<const T*>(a.values) + item * a.item_stride + first_row * kHidden;
  const T* folded = static_cast<const T*>(b.values) + item * b.item_stride + first_channel * kHidden;
  const int thread = static_cast<int>(threadIdx.x);
  const Projected& counted = thread < Shape::kRows ? a : b;
  const Real* terms = static_cast<const Real*>(counted.counts) + int64_t{item} * p.depth * counted.padded;
  int next_j = begin, next_s = 0;
  const auto request = [&](unsigned slot) {
    if (next_j < end) {
      stage_rows<Shape::kRows>(ring[slot].a, a_values + next_s * a.depth_stride, rows);
      stage_rows<Shape::kChannels>(ring[slot].folded, folded + next_s * b.depth_stride + next_j * b.residue_stride, p.pair_channels - first_channel);
      const int residue = thread < Shape::kRows ? first_row + smaller(thread, rows - 1) : next_j;
      if (thread <= Shape::kRows) copy_async<sizeof(Real)>(ring[slot].terms + thread, terms + int64_t{next_s} * counted.padded + residue);
      if (++next_s == p.depth) next_s = 0, ++next_j;
    }
    commit_copies();
  };
  await_previous_kernel();
  SCIFUSE_NO_UNROLL
  for (int slot = 0; slot + 1 < kStages; ++slot) request(slot);

  const auto own_channel = [&](int run) { return first_channel + warp_channel + (4 * run + t) * 2 * kRun; };
  Vector<Real, 2 * kRun> bias[kRuns];
  SCIFUSE_UNROLL
  for (int run = 0; run < kRuns; ++run) bias[run] = load_out_bias<T, 2 * kRun>(p, own_channel(run));

  unsigned step = 0;
  for (int j = begin; j < end; ++j) {
    Real sum[Shape::kRowTiles][Shape::kColumnTiles][4] = {}, count[kOwnRows] = {};
    SCIFUSE_NO_UNROLL
    for (int s = 0; s < p.depth; ++s, ++step) {
      await_commits<kStages - 2>();
      __syncthreads();
      request((step + kStages - 1) % kStages);
      const auto& stage = ring[step % kStages];
      Operand<T> row[kOwnRows];
      SCIFUSE_UNROLL
      for (int r = 0; r < kOwnRows; ++r) {
        row[r] = Operand<T>(load_vector<T>(stage.a, (own_row + 8 * r) * kHidden + 8 * t));
        count[r] += stage.terms[own_row + 8 * r] * stage.terms[Shape::kRows];
      }
      SCIFUSE_UNROLL
      for (int tile = 0; tile < Shape::kColumnTiles; ++tile) {
        const int c = warp_channel + tile / kRun * 8 * kRun + interleaved_column<kRun>(tile % kRun, quad_index());
        const Operand<T> channel(load_vector<T>(stage.folded, c * kHidden + 8 * t));
        SCIFUSE_UNROLL
        for (int r = 0; r < Shape::kRowTiles; ++r) mma(sum[r][tile], row[2 * r], row[2 * r + 1], channel);
      }
    }

    T* to = static_cast<T*>(p.result) + p.result_offset(item, first_row + own_row, tasks.first_column + j);
    SCIFUSE_UNROLL
    for (int r = 0; r < kOwnRows; ++r, to += int64_t{8} * p.result_columns * p.pair_channels) {
      if (own_row + 8 * r >= rows) break;
      const PairFactors<Real> factors = p.normalise(count[r]);
      SCIFUSE_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        write_channels(p, to, own_channel(run), row_of<kRun>(sum[r / 2] + run * kRun, r % 2), bias[run], factors);
      }
    }
  }
}

// Returns false, and launches nothing, if there would be fewer than `least` tiles.
template <class Shape>
bool launch_tiled(const Queue& queue, const Problem& p, int first_column, int least) {
  const int columns = p.side[1].count;
  PairTasks tasks{first_column, ceil_div(p.side[0].count, Shape::kRows), ceil_div(p.pair_channels, Shape::kChannels)};
  const int64_t per_column = int64_t{p.items} * tasks.row_tiles * tasks.channel_tiles;
  if (per_column * columns < least) return false;
  const int64_t blocks = int64_t{kBlocksPerMultiprocessor} * queue.properties.multiprocessors;
  tasks.run_length = static_cast<int>(smaller<int64_t>(ceil_div(per_column * columns, blocks), columns));
  tasks.runs = ceil_div(columns, tasks.run_length);
  cuda::launch<pairs<Shape>>(queue, {per_column * tasks.runs, kThreads, Shape::kStages * sizeof(typename Shape::Stage)}, p, tasks);
  return true;
}

}  // namespace

// Large tiles load less for each product, but a small result has too few to fill the card.
void launch_pairs(const Queue& queue, const Problem& p, int first_column) {
  with_floating(p.result_type, [&]<class T>() {
    using Large = Tile<T, 4, sizeof(T) < 8 ? 2 : 1, sizeof(T) == 2 ? 8 : 4>;
    const bool tall = p.side[0].count > Large::kRows / 4;
    if (tall && launch_tiled<Large>(queue, p, first_column, queue.properties.multiprocessors * 3 / 4)) return;
    launch_tiled<Tile<T, 2, 1, 1>>(queue, p, first_column, 0);
  });
}

}  // namespace scifuse::opm
