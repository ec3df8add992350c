// The fused kernel's warp that names each tile to the consumers, and counts its pairs. Beside
// 16-bit operands, masks of 0 and 1 are counted as bits, since that leaves the tensor cores alone.
#pragma once

#include "opm/cuda/fused/shared.cuh"
#include "opm/cuda/result.cuh"

namespace scifuse::opm::fused {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Lane l receives bit l of every lane's word.
__device__ inline uint32_t transpose_bits(uint32_t word) {
  uint32_t low = 0x0000ffff;
  SCIFUSE_UNROLL
  for (int step = 16; step > 0; step /= 2, low ^= low << step) {
    const uint32_t other = __shfl_xor_sync(kFullWarp, word, step);
    word = lane_index() & step ? (word & ~low) | (other >> step & low)
                               : (word & low) | (other << step & ~low);
  }
  return word;
}

// A stage's part of the counts, from terms of any value. On the tensor cores this warp queues
// behind the consumers, and a deep tile then waits for its counts.
template <class F>
__device__ void count_any_terms(const float* a, const float* b, float (&sum)[4]) {
  const int g = quad_index(), t = lane_in_quad();
  if constexpr (F::kPlanes > 1) {
    float part[4] = {};
#pragma unroll 4
    for (int k = 0; k < 16 * kStageDepth; k += 16) {
      SCIFUSE_UNROLL
      for (int e = 0; e < 4; ++e) part[e] += a[k + 2 * g + e / 2] * b[k + 4 * t + e % 2 * 2];
    }
    SCIFUSE_UNROLL
    for (int e = 0; e < 4; ++e) sum[e] += part[e];
  } else {
    // TF32 holds the terms at least as well as the operands hold their mask.
    constexpr int kLoads = kStageDepth / 4;
    float top[kLoads], bottom[kLoads], column[kLoads];
    SCIFUSE_UNROLL
    for (int k = 0; k < kLoads; ++k) {
      const auto both = load_vector<float, 2>(a, 64 * k + 16 * t + 2 * g);
      top[k] = both.element[0];
      bottom[k] = both.element[1];
      column[k] = b[64 * k + 16 * t + 2 * g];
    }
    __syncwarp();
    SCIFUSE_UNROLL
    for (int k = 0; k < kLoads; k += 2) mma_tf32(sum, top + k, bottom + k, column + k);
  }
}

// The counts of rows g and g + 8 with columns 2 t and 2 t + 1.
template <class F>
__device__ void count_pairs(const Problem& p, const Tile& tile, float (&sum)[4]) {
  float *const a = terms_of(p, 0, tile.item, tile.row), *const b = terms_of(p, 1, tile.item,
                                                                            tile.column / 2);
  const int half = tile.column % 2;
  const auto load_bits = [&](float* terms, int s) {
    return F::kPlanes == 1 && s < tile.depth ? __ldcg(term_bits(p, terms) + s + lane_index())
                                             : kNotPlain;
  };
  uint32_t rows = load_bits(a, 0), columns = load_bits(b, 0);
  SCIFUSE_NO_UNROLL
  for (int s = 0; s < tile.depth; s += kStageDepth) {
    const bool plain = __all_sync(kFullWarp, (rows | columns) < kNotPlain);
    const uint32_t both = rows | (columns >> 8 * half) << 16;
    if (!plain) count_any_terms<F>(a + 16 * s, b + 16 * s + half, sum);
    rows = load_bits(a, s + kStageDepth);
    columns = load_bits(b, s + kStageDepth);
    if (!plain) continue;
    const uint32_t along_depth = transpose_bits(both);
    SCIFUSE_UNROLL
    for (int e = 0; e < 4; ++e) {
      sum[e] += __popc(__shfl_sync(kFullWarp, along_depth, quad_index() + e / 2 * 8) &
                       __shfl_sync(kFullWarp, along_depth, 16 + 2 * lane_in_quad() + e % 2));
    }
  }
}

// By a warp.
__device__ inline void prefetch_residuals(const Problem& p, const Tile& tile) {
  const int i = tile.row * kTileRows + lane_index() / 2, j = tile.column * kTileColumns;
  if (i >= p.side[0].count) return;
  const int size = smaller(kTileColumns, p.side[1].count - j) * p.pair_channels;
  SCIFUSE_NO_UNROLL
  for (int k = lane_index() % 2 * 16; k < size; k += 2 * 16)
    prefetch_residual(p, p.result_offset(tile.item, i, j) + k);
}

template <class F>
__device__ void write_ledgers(const Problem& p, const Job& job, Shared<F>& shared) {
  Cursor<2> cursor;
  for (int c = 16 * lane_index(); p.weights.out_bias && c < p.pair_channels; c += 16 * 32)
    prefetch_to_l1(static_cast<const typename F::T*>(p.weights.out_bias) + c);
  const auto name = [&](const Tile& tile) -> Ledger<F>& {
    shared.ledgers.empty[cursor.slot()].wait(cursor.phase() ^ 1);
    if (lane_index() == 0) {
      shared.ledger[cursor.slot()].tile = tile;
      shared.named[cursor.slot()].arrive();
    }
    return shared.ledger[cursor.slot()];
  };
  for_each_tile(p, job.band, [&](const Tile& tile) {
    Ledger<F>& ledger = name(tile);
    if (p.residual) prefetch_residuals(p, tile);
    float sum[4] = {};
    count_pairs<F>(p, tile, sum);
    if constexpr (F::kInt8) {
      const auto fetch = [&](int side, int first, int residues, Quantisation* to) {
        const Quantisation* from =
            job.space.columns[side] + (int64_t{tile.item} * p.side[side].padded + first) * kHidden;
        for (int k = 2 * lane_index(); k < residues * kHidden && tile.depth > 0; k += 64)
          copy_async<16>(to + k, from + k);
      };
      fetch(0, tile.row * kTileRows, kTileRows, ledger.columns[0]);
      fetch(1, tile.column * kTileColumns, kTileColumns, ledger.columns[kTileRows]);
      await_copies();
    }
    SCIFUSE_UNROLL
    for (int e = 0; e < 4; ++e) {
      const int pair = (quad_index() + e / 2 * 8) * kTileColumns + 2 * lane_in_quad() + e % 2;
      PairFactors<float> factors = factors_of<typename F::T>(p, sum[e]);
      if (F::kShrinks) {
        ledger.shrink[pair] = __fdividef(1, larger(fabsf(sum[e]), 1.0F));
        factors.scale /= static_cast<float>(ledger.shrink[pair]);
      }
      // Residues that share no row have no product, but quantising leaves them some noise.
      if (F::kInt8 && sum[e] == 0) factors.scale = 0;
      ledger.factors[pair] = factors;
    }
    shared.ledgers.full[cursor.slot()].arrive();
    ++cursor.count;
  });
  name({.depth = -1});
}

#endif

}  // namespace scifuse::opm::fused
