// The shallow path's fold and pairs in one kernel, for a result too small to fill the card with the
// tiles of pairs.cu. A block owns 32 residues i, four residues j and eight channels, and takes
// eight rows of the alignment at a time. Two warps fold each channel into shared memory, and after
// a barrier multiply one row. At the end the block adds up its warps' sums.
#include "opm/cuda/kernels.h"
#include "opm/cuda/result.cuh"

namespace scifuse::opm {
namespace {

constexpr int kTeams = 8, kThreads = 2 * 32 * kTeams, kRows = kSmallRows, kColumns = kSmallColumns,
              kChannels = kSmallChannels;
static_assert(kChannels == kTeams && kTeams * kColumns == 32 && kRows == 32);

template <class T>
struct Shared {
  // The padding keeps neighbouring cells, and rows, in different banks.
  Vector<T, 16 / sizeof(T)> folded[kTeams * kColumns]
                                  [kChannels * kHidden * sizeof(T) / 16 + (sizeof(T) == 2 ? 4 : 1)];
  float sums[kTeams][kRows][kColumns * kChannels + 8];
};

// With `Once` the depth is at most eight, and nothing need be kept in registers for a second round.
template <class T, bool Once>
__global__ void __maxnreg__(sizeof(T) == 2 ? 80 : 96)
    pairs_small(const __grid_constant__ Problem p) {
  extern __shared__ __align__(16) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared<T>*>(memory);
  const Projected &a = p.side[0], &b = p.side[1];
  const int team = uniform_warp_index() / 2, m = uniform_warp_index() % 2, g = quad_index(),
            t = lane_in_quad();
  Digits task{blockIdx.x};
  const int first_column = task.take(ceil_div(b.count, kColumns)) * kColumns;
  const int first_row = a.count > kRows ? task.take(ceil_div(a.count, kRows)) * kRows : 0;
  const int item = static_cast<int>(task.rest),
            first_channel = static_cast<int>(blockIdx.y) * kChannels;
  const auto cell_of = [&](const Projected& side, int s, int residue) {
    return (item * p.depth + smaller(s, p.depth - 1)) * side.padded +
           smaller(residue, side.count - 1);
  };

  // The kernel before this one has waited for whatever wrote the weights.
  Operand<T> weights[2];
  SCIFUSE_UNROLL
  for (int tile = 0; tile < 2; ++tile) {
    const int row = (first_channel + team) * kHidden + 16 * m + interleaved_column<2>(tile, g);
    weights[tile] = Operand<T>(load_vector<T>(p.weights.out_weight, row * kHidden + 8 * t));
  }
  // What the thread writes in the end: two channels of one pair.
  const int own_row = static_cast<int>(threadIdx.x / 16),
            own_column = static_cast<int>(threadIdx.x % 16) * 2;
  const int i = first_row + own_row, j = first_column + own_column / kChannels;
  const int channel = first_channel + own_column % kChannels;
  const int64_t pair = p.result_offset(item, i, j);
  const auto bias = load_out_bias<T, 2>(p, channel);
  if constexpr (sizeof(T) == 4 && Once) {
    settle(weights[0].low);
    settle(weights[1].low);
  }
  prefetch_argument(p);
  await_previous_kernel();

  float sum[kColumns][4] = {}, count = 0;
  PairFactors<float> factors{};
  SCIFUSE_NO_UNROLL
  for (int first = 0; first < (Once ? 1 : p.depth); first += kTeams) {
    Eight<T> cells[4], rows[2];
    SCIFUSE_UNROLL
    for (int k = 0; k < 4; ++k)
      cells[k] = load_vector<T>(
          b.values,
          cell_of(b, first + (8 * k + g) / kColumns, first_column + g % kColumns) * kHidden +
              8 * t);
    const auto load_rows = [&] {
      SCIFUSE_UNROLL
      for (int half = 0; half < 2; ++half)
        rows[half] = load_vector<T>(
            a.values,
            cell_of(a, first + team, first_row + 16 * m + 8 * half + g) * kHidden + 8 * t);
    };
    if (Once) load_rows();
    // A pair's four threads share its count between them.
    float terms[2][2];
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int s = first + 4 * half + t;
      terms[half][0] = static_cast<const float*>(a.counts)[cell_of(a, s, i)];
      terms[half][1] = s < p.depth ? static_cast<const float*>(b.counts)[cell_of(b, s, j)] : 0;
    }
    SCIFUSE_UNROLL
    for (int k = 0; k < 4; k += 2) {
      const Operand<T> top(cells[k]), bottom(cells[k + 1]);
      float folded[2][4] = {};
      SCIFUSE_UNROLL
      for (int tile = 0; tile < 2; ++tile) mma(folded[tile], top, bottom, weights[tile]);
      SCIFUSE_UNROLL
      for (int half = 0; half < 2; ++half)
        store_vector(shared.folded[8 * (k + half) + g], team * kHidden + 16 * m + 4 * t,
                     round_to<T>(row_of<2>(folded, half)));
      if (!Once && k == 0) load_rows();  // now that there are registers for them
    }
    count += terms[0][0] * terms[0][1] + terms[1][0] * terms[1][1];
    // These fill the wait for the other warps.
    const Operand<T> upper(rows[0]), lower(rows[1]);
    if (Once) factors = factors_of<T>(p, quad_sum(count));
    __syncthreads();
    if (first + team < p.depth) {
      SCIFUSE_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        mma(sum[column], upper, lower,
            Operand<T>(
                load_vector<T>(shared.folded[kColumns * team + column], g * kHidden + 8 * t)));
      }
    }
    if (!Once && first + kTeams < p.depth) __syncthreads();
  }

  SCIFUSE_UNROLL
  for (int k = 0; k < 2 * kColumns; ++k) {
    const int half = k % 2, column = k / 2;
    store_vector(shared.sums[team][16 * m + 8 * half + g], column * kChannels + 2 * t,
                 row_of<1>(sum + column, half));
  }
  if (!Once) factors = factors_of<T>(p, quad_sum(count));
  __syncthreads();
  Vector<float, 2> total{};
  SCIFUSE_UNROLL
  for (const auto& sums : shared.sums) {
    const auto part = load_vector<float, 2>(sums[own_row], own_column);
    SCIFUSE_UNROLL
    for (int e = 0; e < 2; ++e) total.element[e] += part.element[e];
  }
  if (i < a.count && j < b.count)
    write_channels<T>(p, pair, channel, finish_channels(total, bias, factors));
}

}  // namespace

void launch_pairs_small(const Queue& queue, const Problem& p) {
  const int64_t blocks =
      int64_t{p.items} * ceil_div(p.side[0].count, kRows) * ceil_div(p.side[1].count, kColumns);
  const cuda::Grid grid{.blocks = blocks,
                        .threads = kThreads,
                        .shared_bytes = size_of(p.operand_type) == 2 ? int{sizeof(Shared<Float16>)}
                                                                     : int{sizeof(Shared<float>)},
                        .rows = p.padded_pair_channels / kChannels};
  with_floating(p.operand_type, [&]<class T>() {
    if constexpr (sizeof(T) <= 4) {
      if (p.depth <= kTeams) return cuda::launch<pairs_small<T, true>>(queue, grid, p);
      cuda::launch<pairs_small<T, false>>(queue, grid, p);
    }
  });
}

}  // namespace scifuse::opm
