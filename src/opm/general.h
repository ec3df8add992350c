// The general path's products for one block of pairs, on either device.
//
// With a as [s, (i, h)] and the block's b as [s, (k, j)], one product gives the outer products as
// [i, (h, k), j]. That is already a matrix for each i, so nothing is permuted before W is applied.
#pragma once

#include <cstring>

#include <utility>

#include "opm/gemm.h"
#include "opm/layout.h"
#include "runtime/threads.h"

namespace scifuse::opm {

inline int64_t row_blocks(const Problem& p, const Block& size) {
  return ceil_div(p.side[0].count, size.rows);
}

inline int64_t blocks_per_item(const Problem& p, const Block& size) {
  return row_blocks(p, size) * ceil_div(p.side[1].count, size.columns);
}

// Blocks are counted down each strip of columns.
inline PairBlock block_at(const Problem& p, const Block& size, int64_t index, void* counts) {
  const auto rows = static_cast<int>(size.rows), columns = static_cast<int>(size.columns);
  const int first_row = static_cast<int>(index % row_blocks(p, size)) * rows;
  const int first_column = static_cast<int>(index / row_blocks(p, size)) * columns;
  return {.first_item = 0,
          .items = p.items,
          .first_row = first_row,
          .rows = smaller(rows, p.side[0].count - first_row),
          .first_column = first_column,
          .columns = smaller(columns, p.side[1].count - first_column),
          .pitch = columns,
          .counts = counts};
}

inline Gemm count_product(const Setup& setup, const PairBlock& block, int depth) {
  const Problem& p = setup.problem;
  const DType type = setup.types.accumulator;
  const auto terms = [&](const Projected& side, int first, bool transposed) {
    const int64_t item_stride = int64_t{p.padded_depth} * side.padded;
    return Matrix{side.counts, p.term_type, side.padded, item_stride, transposed}.shifted(
        block.first_item * item_stride + first);
  };
  return {block.rows,
          block.pitch,
          depth,
          terms(p.side[0], block.first_row, true),
          terms(p.side[1], block.first_column, false),
          {block.counts, type, block.pitch, int64_t{block.rows} * block.pitch},
          block.items};
}

// The same block of a round, with its counts. A strip's first block computes them for all its rows.
// That includes the padding: at an odd size cuBLASLt falls back to a far slower kernel.
template <class Multiply>
PairBlock with_counts(const Setup& setup, PairBlock block, Multiply multiply) {
  if (block.first_row == 0) {
    PairBlock strip = block;
    strip.rows = setup.problem.side[0].padded;
    multiply(count_product(setup, strip, setup.problem.padded_depth));
  }
  block.counts = static_cast<std::byte*>(block.counts) +
                 int64_t{block.first_row} * block.pitch * size_of(setup.types.accumulator);
  return block;
}

// A block's part of one side, with a row for each s.
inline Matrix projection(const Setup& setup, const PairBlock& block, Side which) {
  const Projected& side = setup.problem.side[std::to_underlying(which)];
  const int first = which == Side::a ? block.first_row : block.first_column;
  return Matrix{side.values, setup.types.operand, side.depth_stride, side.item_stride}.shifted(
      side.offset(block.first_item, 0, first));
}

inline Gemm outer_product(const Setup& setup, const PairBlock& block, int depth, void* outer) {
  const int64_t H = setup.problem.padded_hidden;
  return {block.rows * H,
          H * block.pitch,
          depth,
          projection(setup, block, Side::a).transpose(),
          projection(setup, block, Side::b),
          {outer, setup.types.outer, H * block.pitch, block.rows * H * H * block.pitch},
          block.items,
          setup.allow_tf32};
}

// Where the general path keeps the outer products of a block, whose pitch is the forward plan's.
inline void* kept_block(const Setup& setup, const Problem& p, const PairBlock& block,
                        const void* kept) {
  const int64_t item =
      block.first_column / block.pitch * setup.batch_items + p.first_item + block.first_item;
  const int64_t pairs = (item * p.side[0].count + block.first_row) * block.pitch;
  return static_cast<std::byte*>(const_cast<void*>(kept)) +
         pairs * p.padded_hidden * p.padded_hidden * size_of(setup.types.outer);
}

inline void* outer_of(const Call& call, const Problem& p, const PairBlock& block, int thread) {
  return call.kept ? kept_block(call, p, block, call.kept) : call.intermediate[thread];
}

// Leaves W O in `products`: [rows, columns, padded_pair_channels].
inline Gemm out_product(const Call& call, int64_t rows, int64_t columns, const void* outer,
                        void* products) {
  const Problem& p = call.problem;
  const Types& types = call.types;
  const int64_t H = p.padded_hidden, c_z = p.padded_pair_channels;
  return {columns,
          c_z,
          H * H,
          {outer, types.outer, columns, H * H * columns, true},
          {p.weights.out_weight, types.outer, H * H, 0, true},
          {products, types.accumulator, c_z, columns * c_z},
          rows,
          call.allow_tf32 || types.outer != types.operand};
}

// The CPU's library packs W anew for each row of pairs. Where rows are this short, it is quicker to
// copy a block's into one long row, [(h, k), (i, j)].
inline bool joins_rows(const Plan& plan, const Problem& p) {
  return !plan.device.is_cuda() && p.side[1].count <= smaller(64, p.pair_channels / 2) &&
         plan.block.columns == p.side[1].count;
}

// From [outer, inner, run] to [inner, outer, run], on the CPU. `run` is in bytes.
inline void swap_axes(const void* from, void* to, int64_t outer, int64_t inner, int64_t run,
                      int threads = 1) {
  const int64_t share = ceil_div(512, outer);
  parallel_for(ceil_div(inner, share), threads, [&](int64_t task, int) {
    for (int64_t y = task * share; y < smaller((task + 1) * share, inner); ++y) {
      for (int64_t x = 0; x < outer; ++x)
        std::memcpy(static_cast<std::byte*>(to) + (y * outer + x) * run,
                    static_cast<const std::byte*>(from) + (x * inner + y) * run, run);
    }
  });
}

}  // namespace scifuse::opm
