// The general path for one block of pairs, on either device: library products only.
//
// With a as [s, (i, h)] and the block's b as [s, (k, j)], one product gives the outer products as
// [i, (h, k), j]. That is already a matrix for each i, so nothing is permuted before W is applied.
#pragma once

#include "opm/gemm.h"
#include "opm/layout.h"

namespace scifuse::opm {

inline int64_t row_blocks(const Call& call) {
  return ceil_div(call.problem.side[0].count, call.plan.block.rows);
}

inline int64_t blocks_per_item(const Call& call) {
  return row_blocks(call) * ceil_div(call.problem.side[1].count, call.plan.block.columns);
}

inline Unfinished block_at(const Call& call, const Scratch& scratch, int first_item, int items,
                           int64_t index) {
  const auto rows = static_cast<int>(call.plan.block.rows);
  const auto columns = static_cast<int>(call.plan.block.columns);
  const int first_row = static_cast<int>(index % row_blocks(call)) * rows;
  const int first_column = static_cast<int>(index / row_blocks(call)) * columns;
  return {.products = scratch.products,
          .counts = scratch.counts,
          .first_item = first_item,
          .items = items,
          .first_row = first_row,
          .rows = smaller(rows, call.problem.side[0].count - first_row),
          .first_column = first_column,
          .columns = smaller(columns, call.problem.side[1].count - first_column),
          .pitch = columns};
}

inline Gemm count_product(const Call& call, const Unfinished& block) {
  const Problem& p = call.problem;
  const auto terms = [&](const Projected& side, int first, bool transposed) {
    const int64_t item_stride = int64_t{p.depth} * side.padded;
    return Matrix{side.counts, call.types.accumulator, side.padded, item_stride, transposed}
        .shifted(block.first_item * item_stride + first);
  };
  return {block.rows,
          block.pitch,
          p.depth,
          terms(p.side[0], block.first_row, true),
          terms(p.side[1], block.first_column, false),
          {block.counts, call.types.accumulator, block.pitch, int64_t{block.rows} * block.pitch},
          block.items};
}

template <class Multiply>
void multiply_block(const Call& call, const Unfinished& block, void* outer, Multiply multiply) {
  const Problem& p = call.problem;
  const Types& types = call.types;
  const int64_t H = p.padded_hidden, c_z = p.padded_pair_channels, columns = block.pitch;
  const auto projection = [&](const Projected& side, int first, bool transposed) {
    return Matrix{side.values, types.operand, side.depth_stride, side.item_stride, transposed}
        .shifted(side.offset(block.first_item, 0, first));
  };
  multiply(count_product(call, block));
  multiply(Gemm{block.rows * H,
                H * columns,
                p.depth,
                projection(p.side[0], block.first_row, true),
                projection(p.side[1], block.first_column, false),
                {outer, types.intermediate, H * columns, block.rows * H * H * columns},
                block.items,
                call.allow_tf32});
  const bool tf32 = call.allow_tf32 || types.operand == DType::float16;
  const bool in_runs = on_cuda(call.plan) && types.operand == DType::float32 && !tf32;
  const Gemm last{columns,
                  c_z,
                  H * H,
                  {outer, types.intermediate, columns, H * H * columns, true},
                  {p.weights.out_weight, types.intermediate, H * H, 0, true},
                  {block.products, types.accumulator, c_z, columns * c_z},
                  int64_t{block.items} * block.rows,
                  tf32};
  multiply_in_runs(last, in_runs ? round_up(ceil_div(H * H, 6), 64) : H * H, multiply);
}

}  // namespace scifuse::opm
