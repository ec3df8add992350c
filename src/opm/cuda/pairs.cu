// The shallow path's last kernel: z[i, j, c] is the sum over s and h of a[s, i, h] times
// folded[s, j, c, h]. A block owns a tile of residues i and channels, and walks along a run of
// residues j. Runs interleave, so that the blocks write neighbouring memory at any time. Each (j,
// s) is a stage in a ring in shared memory, so one column's loads overlap the stores of the one
// before. The barrier at the top of a step frees the stage that the last one read.
#include "opm/cuda/kernels.h"
#include "opm/cuda/result.cuh"

namespace scifuse::opm {
namespace {

constexpr int kThreads = 256;

// Four warps lie along i, and two along the channels. The channels are the rows of a warp's
// products, so that eight lanes hold one 128-byte line of a pair; its residues are kRowTiles of 8.
template <class T>
struct Tile {
  static constexpr int kRowWarps = 4, kRowTiles = sizeof(T) == 2 ? 2 : 4, kRun = 16 / sizeof(T);
  static constexpr int kRows = 8 * kRowTiles * kRowWarps,
                       kChannels = 8 * kRun * kThreads / 32 / kRowWarps;

  struct alignas(16) Stage {
    T a[kRows * kHidden];
    T folded[kChannels * kHidden];
    Accumulator<T> terms[kRows + 1];  // each row's count term, and then the column's
  };
  // More stages hide more latency, but all the blocks must fit a multiprocessor.
  static constexpr int kBlocks = 2, kStages = sizeof(T) == 2 ? 4 : sizeof(T) == 4 ? 3 : 2;
};

struct PairTasks {
  Folded folded;
  int row_tiles, channel_tiles, runs;
};

// A thread's share of copying `Rows` rows into each stage. Those past `count` repeat the end of the
// last, and are never stored. Rows that are `Apart` are read together, so they go to different
// banks.
template <class T, int Rows, int Apart = 0>
class RowCopier {
 public:
  __device__ RowCopier(const T* from, int count) : from_(from) {
    SCIFUSE_UNROLL
    for (int k = 0; k < kCopies; ++k)
      offset_[k] = smaller<unsigned>(own(k), smaller(count, Rows) * kHidden - kVector);
  }

  __device__ void copy_and_move(T* to, int64_t step) {
    SCIFUSE_UNROLL
    for (int k = 0; k < kCopies; ++k)
      copy_async<16>(to + place(own(k) / kHidden, own(k) % kHidden), from_ + offset_[k]);
    from_ += step;
  }

  static __device__ unsigned place(unsigned row, unsigned column) {
    return sizeof(T) == 2 && Apart > 0 ? (row ^ (row & Apart ? 1 : 0)) * kHidden + column
                                       : row * kHidden + column;
  }

 private:
  static constexpr int kVector = 16 / sizeof(T), kCopies = Rows * kHidden / (kThreads * kVector);
  static_assert(kCopies > 0);
  static __device__ unsigned own(int k) { return (k * kThreads + threadIdx.x) * kVector; }

  const T* from_;
  unsigned offset_[kCopies];
};

template <class T>
__global__ void __launch_bounds__(kThreads, Tile<T>::kBlocks)
    pairs(const __grid_constant__ Problem p, const PairTasks tasks) {
  using Shape = Tile<T>;
  using Real = Accumulator<T>;
  constexpr int kRun = Shape::kRun, kRowTiles = Shape::kRowTiles, kStages = Shape::kStages;
  using FoldedRows = RowCopier<T, Shape::kChannels, kRun>;
  extern __shared__ __align__(16) unsigned char memory[];
  auto* const ring = reinterpret_cast<typename Shape::Stage*>(memory);

  const Projected &a = p.side[0], &b = p.side[1];
  Digits task{blockIdx.x};
  const int first_channel = task.take(tasks.channel_tiles) * Shape::kChannels,
            begin = task.take(tasks.runs);
  const int first_row = task.take(tasks.row_tiles) * Shape::kRows,
            item = static_cast<int>(task.rest);
  const int end = tasks.folded.columns, rows = a.count - first_row;
  const int warp = uniform_warp_index();
  const int g = quad_index(), t = lane_in_quad(),
            warp_row = warp % Shape::kRowWarps * 8 * kRowTiles;
  const int own_channel = (warp / Shape::kRowWarps * 8 + g) * kRun;

  const int cell_size = p.padded_pair_channels * kHidden, first_column = tasks.folded.first_column;
  const int64_t first_cell = int64_t{item} * p.depth,
                folded_stride = int64_t{tasks.folded.columns} * cell_size;
  const int thread = static_cast<int>(threadIdx.x);
  RowCopier<T, Shape::kRows> a_rows(
      static_cast<const T*>(a.values) + item * a.item_stride + first_row * kHidden, rows);
  FoldedRows folded_rows(static_cast<const T*>(tasks.folded.values) + first_cell * folded_stride +
                             int64_t{begin} * cell_size + first_channel * kHidden,
                         p.pair_channels - first_channel);
  const bool has_column = thread == Shape::kRows;
  const int term_stride = has_column ? b.padded : a.padded;
  const Real* term = static_cast<const Real*>(has_column ? b.counts : a.counts) +
                     first_cell * term_stride +
                     (has_column ? first_column + begin : first_row + smaller(thread, rows - 1));

  int next_j = begin, next_s = 0;
  const auto request = [&](unsigned slot) {
    if (next_j < end) {
      // After a column's last row come the next column's first.
      const bool wraps = next_s + 1 == p.depth;
      const int move = wraps ? -next_s : 1;
      a_rows.copy_and_move(ring[slot].a, move * a.depth_stride);
      folded_rows.copy_and_move(
          ring[slot].folded, move * folded_stride + (wraps ? int64_t{tasks.runs} * cell_size : 0));
      if (thread <= Shape::kRows) copy_async<sizeof(Real)>(ring[slot].terms + thread, term);
      term += move * term_stride + (wraps && has_column ? tasks.runs : 0);
      if (p.residual && next_s == 0) {
        constexpr int kSector = 32 / sizeof(T), kAcross = Shape::kChannels / kSector;
        const int c = first_channel + thread % kAcross * kSector;
        SCIFUSE_NO_UNROLL
        for (int row = thread / kAcross; row < smaller(rows, Shape::kRows) && c < p.pair_channels;
             row += kThreads / kAcross)
          prefetch_residual(p, p.result_offset(item, first_row + row, first_column + next_j) + c);
      }
      next_s += move;
      next_j += wraps ? tasks.runs : 0;
    }
    commit_copies();
  };
  await_previous_kernel();
  SCIFUSE_NO_UNROLL
  for (int slot = 0; slot + 1 < kStages; ++slot) request(slot);

  const int channel = first_channel + own_channel;
  const auto bias = load_out_bias<T, kRun>(p, channel);
  const bool plain = rows >= Shape::kRows && p.pair_channels % Shape::kChannels == 0 &&
                     p.result_type == p.operand_type;
  const int64_t pitch = int64_t{b.count} * p.pair_channels;
  // The lane's residues are 2 t and 2 t + 1 of each tile.
  int64_t first_pair = p.result_offset(item, first_row + warp_row + 2 * t, first_column + begin);
  unsigned step = 0;
  for (int j = begin; j < end;
       j += tasks.runs, first_pair += int64_t{tasks.runs} * p.pair_channels) {
    Real sum[kRowTiles][kRun / 2][4] = {}, count[kRowTiles][2] = {};
    SCIFUSE_NO_UNROLL
    for (int s = 0; s < p.depth; ++s, ++step) {
      await_commits<kStages - 2>();
      __syncthreads();
      request((step + kStages - 1) % kStages);
      const auto& stage = ring[step % kStages];
      Operand<T> row[kRowTiles];
      SCIFUSE_UNROLL
      for (int r = 0; r < kRowTiles; ++r) {
        row[r] = Operand<T>(load_vector<T>(stage.a, (warp_row + 8 * r + g) * kHidden + 8 * t));
        const auto terms = load_vector<Real, 2>(stage.terms, warp_row + 8 * r + 2 * t);
        SCIFUSE_UNROLL
        for (int e = 0; e < 2; ++e) count[r][e] += terms.element[e] * stage.terms[Shape::kRows];
      }
      SCIFUSE_UNROLL
      for (int c = 0; c < kRun; c += 2) {
        const Operand<T> top(
            load_vector<T>(stage.folded, FoldedRows::place(own_channel + c, 8 * t))),
            bottom(load_vector<T>(stage.folded, FoldedRows::place(own_channel + c + 1, 8 * t)));
        SCIFUSE_UNROLL
        for (int r = 0; r < kRowTiles; ++r) mma(sum[r][c / 2], top, bottom, row[r]);
      }
    }

    Vector<Real, kRun> runs[2 * kRowTiles];
    SCIFUSE_UNROLL
    for (int k = 0; k < 2 * kRowTiles; ++k) {
      SCIFUSE_UNROLL
      for (int c = 0; c < kRun; ++c) runs[k].element[c] = sum[k / 2][c / 2][c % 2 * 2 + k % 2];
      runs[k] = finish_channels(runs[k], bias, factors_of<T>(p, count[k / 2][k % 2]));
    }
    const auto row_of_run = [](int k) { return k / 2 * 8 + k % 2; };
    const auto pair = [&](int k) { return first_pair + row_of_run(k) * pitch; };
    if (!plain) {
      SCIFUSE_UNROLL
      for (int k = 0; k < 2 * kRowTiles; ++k) {
        if (warp_row + 2 * t + row_of_run(k) < rows)
          write_channels<T>(p, pair(k), channel, runs[k]);
      }
      continue;
    }
    if (p.residual) {
      SCIFUSE_UNROLL
      for (int k = 0; k < 2 * kRowTiles; ++k) add_residual<T, true>(p, pair(k), channel, runs[k]);
    }
    SCIFUSE_UNROLL
    for (int k = 0; k < 2 * kRowTiles; ++k)
      store_vector(p.result, pair(k) + channel, round_to<T>(runs[k]));
  }
}

}  // namespace

void launch_pairs(const Queue& queue, const Problem& p, const Folded& folded) {
  with_floating(p.operand_type, [&]<class T>() {
    using Shape = Tile<T>;
    const int columns = folded.columns, multiprocessors = queue.properties.multiprocessors;
    PairTasks tasks{folded, ceil_div(p.side[0].count, Shape::kRows),
                    ceil_div(p.pair_channels, Shape::kChannels)};
    const int64_t per_column = int64_t{p.items} * tasks.row_tiles * tasks.channel_tiles;
    // As few runs as let every block be resident at once.
    const int64_t runs = larger<int64_t>(Shape::kBlocks * multiprocessors / per_column, 1);
    tasks.runs = static_cast<int>(smaller<int64_t>(runs, columns));

    cuda::launch<pairs<T>>(
        queue, {per_column * tasks.runs, kThreads, Shape::kStages * sizeof(typename Shape::Stage)},
        p, tasks);
  });
}

}  // namespace scifuse::opm
