// One call as the kernels and CPU loops see it: plain structs, filled once by lay_out().
#pragma once

#include "scifuse/dtype.h"
#include "scifuse/opm_convention.h"
#include "scifuse/strided.h"

namespace scifuse::opm {

// Copies a weight into the workspace: converted, contiguous and zero-padded.
struct PackJob {
  const void* from;  // null if there is nothing to do
  void* to;
  int64_t stride[3];
  int size[3];
  int padded[3];
  DType from_type;
  DType to_type;
  bool tiled;  // as gradient_tiles.h has W, from the axes (k, h, c)
};

// The eight weights and, for a GPU's backward pass, the transposes of the two projections'.
struct PackJobs {
  PackJob job[10];
};

// Contiguous and zero-padded, in the operands' type. Biases may be null.
struct CleanWeights {
  const void* norm_weight;  // [padded_channels]
  const void* norm_bias;
  const void* weight[2];   // [padded_hidden, padded_channels], for each Side
  const void* bias[2];     // [padded_hidden]
  const void* out_weight;  // [padded_pair_channels, padded_hidden^2]; transposed for the CPU's fold
  const void* out_bias;    // [padded_pair_channels]
};

// One side's masked projection and count terms, for the residues [first, first + count). The
// padding, up to `padded` residues and the padded depth, is zero.
struct Projected {
  void* values;
  void* counts;  // [items, padded_depth, padded], or as cuda/fused/tiles.cuh says
  int first;
  int count;
  int padded;

  // Where `values` keeps an entry, on all but the fused path. Residues come in groups.
  int group;
  int64_t item_stride, depth_stride, group_stride, residue_stride, hidden_stride;
  // The same as gradient_tiles.h has them, or null. If this is `values`, only their gradient lies
  // at those strides.
  void* tiles;

  SCIFUSE_INLINE int64_t offset(int64_t item, int s, int residue) const {
    const int whole = residue < group ? 0 : residue / group;
    return item * item_stride + s * depth_stride + whole * group_stride +
           (residue - whole * group) * residue_stride;
  }
};

// What is left of an alignment without its padding.
struct Live {
  int depth;     // the rows that have an unmasked cell
  int residues;  // one past the last column that has one
};

// A cell of the alignment. `item` counts within the round.
struct Cell {
  int item, s, residue;
};

struct Problem {
  BatchShape batch;
  Strided msa;          // [S, N, c]
  Strided mask;         // [S, N], or null
  bool msa_in_vectors;  // every cell is contiguous, 16-byte aligned and a multiple of 8 long
  DType msa_type, mask_type, operand_type, result_type;
  int mask_bytes;
  DType term_type;     // the operands' for a library, and the accumulator's for our kernels
  int64_t first_item;  // a round covers the items [first_item, first_item + items)
  int items;

  int depth, residues, channels, hidden, pair_channels;
  int padded_depth, padded_channels, padded_hidden, padded_pair_channels;
  double norm_eps;
  double channel_share;   // one over the channels
  float first_run_share;  // one over those of the first 32
  Normalisation normalise;
  CleanWeights weights;
  Projected side[2];

  // Null unless padding is skipped. The projections then hold the live rows only, in order.
  Live* live;      // [items]
  int* live_rows;  // [items, depth]

  void* result;          // [batch, side[0].count, side[1].count, pair_channels]
  const void* residual;  // the same, or null

  // The index of a pair's first channel in `result`; `item` counts within the round.
  SCIFUSE_INLINE int64_t result_offset(int64_t item, int i, int j) const {
    return (((first_item + item) * side[0].count + i) * side[1].count + j) * pair_channels;
  }

  SCIFUSE_INLINE int64_t offset_of(const Strided& array, const Cell& cell) const {
    return array.offset(batch, static_cast<uint32_t>(first_item + cell.item)) +
           cell.s * array.stride[0] + cell.residue * array.stride[1];
  }

  SCIFUSE_INLINE Live live_part(int item) const {
    return live ? live[item] : Live{depth, residues};
  }

  // The row of the alignment that row `s` of the projections comes from.
  SCIFUSE_INLINE int source_row(int item, int s) const {
    return live ? live_rows[int64_t{item} * depth + s] : s;
  }
};

// How many of a side's residues come before the padding.
SCIFUSE_INLINE int live_count(const Projected& side, const Live& live) {
  return larger(smaller(live.residues - side.first, side.count), 0);
}

// A block of pairs, and their counts.
struct PairBlock {
  int first_item, items;  // within the round
  int first_row, rows;
  int first_column, columns, pitch;
  void*
      counts;  // [items, side a's padded rows, pitch] from the first row, in the accumulator's type
};

// The shallow GPU path's W b for a block of columns: [items, S, columns, padded c_z, kHidden].
struct Folded {
  void* values;
  int first_column, columns;
};

// The most hidden channels of the shallow and fused kernels. Fewer are padded.
inline constexpr int kHidden = 32;

// A block's share of a small result on the shallow path.
inline constexpr int kSmallRows = 32, kSmallColumns = 4, kSmallChannels = 8;

// The fused kernel's tile, which also fixes the layout of its operands.
inline constexpr int kTileRows = 16;    // residues i
inline constexpr int kTileColumns = 8;  // residues j
inline constexpr int kTileChannels = 128;
inline constexpr int kClusterTiles = 2;  // tiles along i that share each load of b and of W
inline constexpr int kClusterRows = kClusterTiles * kTileRows;
// Deeper stages need fewer barriers, but pad S further and leave fewer stages in flight.
inline constexpr int kStageDepth = 32;

// Hopper's products read lines of 128 bytes: eight units of eight 16-bit elements, where unit u of
// line l sits at place u ^ (l % 8).
inline constexpr int kLine = 64;  // elements
SCIFUSE_INLINE int swizzled(int line, int unit) { return line * kLine + (unit ^ (line % 8)) * 8; }

// Count terms take this many words for each 16 residues of a row.
inline constexpr int kTermsPitch = 17;

// The fused path holds a float32 as the sum of three bfloat16 numbers.
SCIFUSE_INLINE constexpr int planes_of(int element_bytes) { return element_bytes == 4 ? 3 : 1; }

// The fused kernel writes a pair's outer product in blocks of 8 h x 8 k.
SCIFUSE_INLINE constexpr int blocked_index(int h, int k, int hidden) {
  return (h / 8 * (hidden / 8) + k / 8) * 64 + h % 8 * 8 + k % 8;
}

// An 8-bit column stands for mean + scale * value. Side a's mean is multiplied by the live depth.
struct alignas(8) Quantisation {
  float scale, mean;
};

// The fused path's other arrays.
struct FusedSpace {
  void* weight;              // W, in stages
  void* kept;                // or null: [batch, padded rows, padded columns, H^2]
  float* parked;             // a tile for each block and each 128 channels after the first 256
  Quantisation* columns[2];  // [items, padded, kHidden] for each side; null unless it is 8-bit
};

}  // namespace scifuse::opm
