// The shallow path's fold and pairs in one kernel, for a result too small to fill the card with the
// tiles of pairs.cu. A block owns 32 residues i, four residues j and eight channels, and takes
// eight rows of the alignment at a time. A warp folds one channel into shared memory, and after
// a barrier multiplies one row. More warps would each read and split the same operands. At the end
// the block adds up its warps' sums.
#include "opm/cuda/kernels.h"
#include "opm/cuda/result.cuh"

namespace scifuse::opm {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps, kRows = kSmallRows, kColumns = kSmallColumns,
              kChannels = kSmallChannels;
static_assert(kChannels == kWarps && kWarps * kColumns == 32 && kRows == 32);

template <class T>
struct Shared {
  // The padding keeps neighbouring cells, and rows, in different banks.
  Vector<T, 16 / sizeof(T)> folded[kWarps * kColumns]
                                  [kChannels * kHidden * sizeof(T) / 16 + (sizeof(T) == 2 ? 4 : 1)];
  float sums[kWarps][kRows][kColumns * kChannels + 8];
};

// With `Once` the depth is at most eight, and nothing need be kept in registers for a second round.
template <class T, bool Once>
__global__ void __maxnreg__(sizeof(T) == 2 ? 128 : 192)
    pairs_small(const __grid_constant__ Problem p) {
  extern __shared__ __align__(16) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared<T>*>(memory);
  const Projected &a = p.side[0], &b = p.side[1];
  const int warp = uniform_warp_index(), g = quad_index(), t = lane_in_quad();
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
  Operand<T> weights[4];
  SCIFUSE_UNROLL
  for (int tile = 0; tile < 4; ++tile) {
    const int row =
        (first_channel + warp) * kHidden + tile / 2 * 16 + interleaved_column<2>(tile % 2, g);
    weights[tile] = Operand<T>(load_vector<T>(p.weights.out_weight, row * kHidden + 8 * t));
  }
  // What the thread writes in the end: four channels of one pair.
  const int own_row = static_cast<int>(threadIdx.x / 8),
            own_column = static_cast<int>(threadIdx.x % 8) * 4;
  const int i = first_row + own_row, j = first_column + own_column / kChannels;
  const int channel = first_channel + own_column % kChannels;
  const int64_t pair = p.result_offset(item, i, j);
  const auto bias = load_out_bias<T, 4>(p, channel);
  if constexpr (sizeof(T) == 4 && Once) {
    SCIFUSE_UNROLL
    for (const auto& tile : weights) settle(tile.low);
  }
  prefetch_argument(p);
  await_previous_kernel();

  float sum[2][kColumns][4] = {}, count = 0;
  PairFactors<float> factors{};
  const auto conclude_count = [&] {
    factors = factors_of<T>(p, count + __shfl_xor_sync(kFullWarp, count, 1));
  };
  SCIFUSE_NO_UNROLL
  for (int first = 0; first < (Once ? 1 : p.depth); first += kWarps) {
    Eight<T> cells[4], rows[4];
    SCIFUSE_UNROLL
    for (int k = 0; k < 4; ++k)
      cells[k] = load_vector<T>(
          b.values,
          cell_of(b, first + (8 * k + g) / kColumns, first_column + g % kColumns) * kHidden +
              8 * t);
    const auto load_rows = [&] {
      SCIFUSE_UNROLL
      for (int k = 0; k < 4; ++k)
        rows[k] = load_vector<T>(a.values,
                                 cell_of(a, first + warp, first_row + 8 * k + g) * kHidden + 8 * t);
    };
    if (Once) load_rows();
    // A pair's two threads share its count between them.
    float terms[4][2];
    SCIFUSE_UNROLL
    for (int k = 0; k < 4; ++k) {
      const int s = first + 2 * k + t % 2;
      terms[k][0] = static_cast<const float*>(a.counts)[cell_of(a, s, i)];
      terms[k][1] = s < p.depth ? static_cast<const float*>(b.counts)[cell_of(b, s, j)] : 0;
    }

    SCIFUSE_UNROLL
    for (int k = 0; k < 4; k += 2) {
      const Operand<T> top(cells[k]), bottom(cells[k + 1]);
      float folded[4][4] = {};
      SCIFUSE_UNROLL
      for (int tile = 0; tile < 4; ++tile) mma(folded[tile], top, bottom, weights[tile]);
      SCIFUSE_UNROLL
      for (int e = 0; e < 4; ++e)
        store_vector(shared.folded[8 * (k + e % 2) + g], warp * kHidden + e / 2 * 16 + 4 * t,
                     round_to<T>(row_of<2>(folded + e / 2 * 2, e % 2)));
      if (!Once && k == 0) load_rows();  // now that there are registers for them
    }
    SCIFUSE_UNROLL
    for (const auto& two : terms) count += two[0] * two[1];
    // These fill the wait for the other warps.
    const Operand<T> own[4] = {Operand<T>(rows[0]), Operand<T>(rows[1]), Operand<T>(rows[2]),
                               Operand<T>(rows[3])};
    if (Once) conclude_count();
    __syncthreads();
    if (first + warp < p.depth) {
      SCIFUSE_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        const Operand<T> folded(
            load_vector<T>(shared.folded[kColumns * warp + column], g * kHidden + 8 * t));
        SCIFUSE_UNROLL
        for (int m = 0; m < 2; ++m) mma(sum[m][column], own[2 * m], own[2 * m + 1], folded);
      }
    }
    if (!Once && first + kWarps < p.depth) __syncthreads();
  }

  SCIFUSE_UNROLL
  for (int k = 0; k < 4 * kColumns; ++k) {
    const int eight = k % 4, column = k / 4;
    store_vector(shared.sums[warp][8 * eight + g], column * kChannels + 2 * t,
                 row_of<1>(sum[eight / 2] + column, eight % 2));
  }
  if (!Once) conclude_count();
  __syncthreads();
  Vector<float, 4> total{};
  SCIFUSE_UNROLL
  for (const auto& sums : shared.sums) {
    const auto part = load_vector<float, 4>(sums[own_row], own_column);
    SCIFUSE_UNROLL
    for (int e = 0; e < 4; ++e) total.element[e] += part.element[e];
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
      if (p.depth <= kWarps) return cuda::launch<pairs_small<T, true>>(queue, grid, p);
      cuda::launch<pairs_small<T, false>>(queue, grid, p);
    }
  });
}

}  // namespace scifuse::opm
