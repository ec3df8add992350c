// The shallow path's second kernel: z[i, j, c] is the sum over s and h of a[s, i, h] times
// folded[s, j, c, h]. A block owns a tile of residues i and channels, and walks along a run of
// residues j. Each (j, s) is a stage in a ring in shared memory, so one column's loads overlap the
// stores of the one before. The barrier at the top of a step frees the stage that the last one
// read.
#include "opm/cuda/kernels.h"
#include "opm/cuda/result.cuh"

namespace scifuse::opm {
namespace {

constexpr int kThreads = 256;

// Four warps lie along i, and two along the channels. A warp has 16 kRowTiles x 8 kColumnTiles.
template <class T>
struct Tile {
  static constexpr int kRowWarps = 4, kRowTiles = sizeof(T) == 4 ? 2 : 1,
                       kColumnTiles = sizeof(T) == 2 ? 8 : 4;
  static constexpr int kRows = 16 * kRowTiles * kRowWarps,
                       kChannels = 8 * kColumnTiles * kThreads / 32 / kRowWarps;

  struct alignas(16) Stage {
    T a[kRows * kHidden];
    T folded[kChannels * kHidden];
    Accumulator<T> terms[kRows + 1];  // each row's count term, and then the column's
  };
  // More stages hide more latency, but all the blocks must fit a multiprocessor.
  static constexpr int kBlocks = 2, kStages = sizeof(T) == 2 ? 4 : sizeof(T) == 4 ? 3 : 2;
};

struct PairTasks {
  int first_column;
  int row_tiles, channel_tiles, runs;
  int run_length;
};

// Rows past `count` repeat the end of the last, and are never stored.
template <int Rows, class T>
__device__ void stage_rows(T* to, const T* from, int count) {
  constexpr int kVector = 16 / sizeof(T);
  SCIFUSE_UNROLL
  for (int first = 0; first < Rows * kHidden; first += kThreads * kVector) {
    const int e = first + static_cast<int>(threadIdx.x) * kVector;
    if (Rows * kHidden >= kThreads * kVector || e < Rows * kHidden) {
      copy_async<16>(to + e, from + smaller<unsigned>(e, count * kHidden - kVector));
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, Tile<T>::kBlocks)
    pairs(const __grid_constant__ Problem p, const PairTasks tasks) {
  using Shape = Tile<T>;
  using Real = Accumulator<T>;
  // A lane's run of channels is one 16-byte store.
  constexpr int kRun = smaller<int>(Shape::kColumnTiles, 8 / sizeof(T)),
                kRuns = Shape::kColumnTiles / kRun;
  constexpr int kOwnRows = 2 * Shape::kRowTiles, kStages = Shape::kStages;
  extern __shared__ __align__(16) unsigned char memory[];
  __shared__ __align__(16) Real bias[Shape::kChannels];
  auto* const ring = reinterpret_cast<typename Shape::Stage*>(memory);

  const Projected &a = p.side[0], &b = p.side[1];
  Digits task{blockIdx.x};
  const int first_channel = task.take(tasks.channel_tiles) * Shape::kChannels,
            begin = task.take(tasks.runs) * tasks.run_length;
  const int first_row = task.take(tasks.row_tiles) * Shape::kRows,
            item = static_cast<int>(task.rest);
  const int end = smaller(begin + tasks.run_length, b.count), rows = a.count - first_row;
  const int warp = uniform_warp_index();
  const int own_row = warp % Shape::kRowWarps * 16 * Shape::kRowTiles + quad_index();
  const int warp_channel = warp / Shape::kRowWarps * 8 * Shape::kColumnTiles, t = lane_in_quad();

  const T* a_values = static_cast<const T*>(a.values) + item * a.item_stride + first_row * kHidden;
  const T* folded =
      static_cast<const T*>(b.values) + item * b.item_stride + first_channel * kHidden;
  const int thread = static_cast<int>(threadIdx.x);

  int next_j = begin, next_s = 0;
  const auto request = [&](unsigned slot) {
    if (next_j < end) {
      stage_rows<Shape::kRows>(ring[slot].a, a_values + next_s * a.depth_stride, rows);
      stage_rows<Shape::kChannels>(ring[slot].folded,
                                   folded + next_s * b.depth_stride + next_j * b.residue_stride,
                                   p.pair_channels - first_channel);
      const auto term = [&](const Projected& side, int residue) {
        return static_cast<const Real*>(side.counts) +
               (int64_t{item} * p.depth + next_s) * side.padded + residue;
      };
      if (thread < Shape::kRows)
        copy_async<sizeof(Real)>(ring[slot].terms + thread,
                                 term(a, first_row) + smaller(thread, rows - 1));
      if (thread == Shape::kRows)
        copy_async<sizeof(Real)>(ring[slot].terms + Shape::kRows, term(b, next_j));
      if (++next_s == p.depth) next_s = 0, ++next_j;
    }
    commit_copies();
  };
  await_previous_kernel();
  SCIFUSE_NO_UNROLL
  for (int slot = 0; slot + 1 < kStages; ++slot) request(slot);

  const auto own_channel = [&](int run) { return warp_channel + (4 * run + t) * 2 * kRun; };
  if (thread < Shape::kChannels / 2)
    store_vector(bias, 2 * thread, load_out_bias<T, 2>(p, first_channel + 2 * thread));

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
        const int c = warp_channel + tile / kRun * 8 * kRun +
                      interleaved_column<kRun>(tile % kRun, quad_index());
        const Operand<T> channel(load_vector<T>(stage.folded, c * kHidden + 8 * t));
        SCIFUSE_UNROLL
        for (int r = 0; r < Shape::kRowTiles; ++r)
          mma(sum[r][tile], row[2 * r], row[2 * r + 1], channel);
      }
    }

    const int64_t pitch = int64_t{p.result_columns} * p.pair_channels;
    T* to = static_cast<T*>(p.result) +
            p.result_offset(item, first_row + own_row, tasks.first_column + j) + first_channel;
    SCIFUSE_UNROLL
    for (int r = 0; r < kOwnRows; ++r, to += 8 * pitch) {
      const PairFactors<Real> factors = p.normalise(count[r]);
      Vector<T, 2 * kRun> runs[kRuns];
      SCIFUSE_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        runs[run] =
            finish_channels<T>(row_of<kRun>(sum[r / 2] + run * kRun, r % 2),
                               load_vector<Real, 2 * kRun>(bias, own_channel(run)), factors);
      }
      if (rows >= Shape::kRows && p.pair_channels % Shape::kChannels == 0) {
        SCIFUSE_UNROLL
        for (int run = 0; run < kRuns; run += 2)
          store_lines(to + own_channel(run), pitch, runs[run], runs[run + 1]);
      } else if (own_row + 8 * r < rows) {
        SCIFUSE_UNROLL
        for (int run = 0; run < kRuns; ++run)
          store_channels(p, to - first_channel, first_channel + own_channel(run), runs[run]);
      }
    }
  }
}

}  // namespace

void launch_pairs(const Queue& queue, const Problem& p, int first_column) {
  with_floating(p.result_type, [&]<class T>() {
    using Shape = Tile<T>;
    const int columns = p.side[1].count, multiprocessors = queue.properties.multiprocessors;
    PairTasks tasks{first_column, ceil_div(p.side[0].count, Shape::kRows),
                    ceil_div(p.pair_channels, Shape::kChannels)};
    const int64_t per_column = int64_t{p.items} * tasks.row_tiles * tasks.channel_tiles,
                  tiles = per_column * columns;
    if (tiles < multiprocessors / 2 || (p.side[0].count <= 32 && tiles < 2 * multiprocessors))
      return launch_pairs_small(queue, p, first_column);
    // As few runs as let every block be resident at once.
    const int64_t runs = larger<int64_t>(Shape::kBlocks * multiprocessors / per_column, 1);
    tasks.run_length = static_cast<int>(ceil_div(columns, runs));
    tasks.runs = ceil_div(columns, tasks.run_length);

    cuda::launch<pairs<T>>(
        queue, {per_column * tasks.runs, kThreads, Shape::kStages * sizeof(typename Shape::Stage)},
        p, tasks);
  });
}

}  // namespace scifuse::opm
