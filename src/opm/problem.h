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
};

struct PackJobs {
  PackJob job[8];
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
  void* counts;  // [items, padded_depth, padded], in the accumulator's type
  int first;
  int count;
  int padded;

  // Where `values` keeps an entry, on all but the fused path. Residues come in groups.
  int group;
  int64_t item_stride, depth_stride, group_stride, residue_stride, hidden_stride;

  SCIFUSE_INLINE int64_t offset(int64_t item, int s, int residue) const {
    return item * item_stride + s * depth_stride + residue / group * group_stride +
           residue % group * residue_stride;
  }
};

struct Problem {
  BatchShape batch;
  Strided msa;   // [S, N, c]
  Strided mask;  // [S, N], or null
  DType msa_type, mask_type, result_type;
  int64_t first_item;  // a round covers the items [first_item, first_item + items)
  int items;

  int depth, channels, hidden, pair_channels;
  int padded_depth, padded_channels, padded_hidden, padded_pair_channels;
  double norm_eps;
  double channel_share, first_slab_share;  // one over all the channels, and over the first 64
  Normalisation normalise;
  CleanWeights weights;
  Projected side[2];

  void* result;  // [batch, side[0].count, result_columns, pair_channels]
  int result_columns;

  // The index of a pair's first channel in `result`; `item` counts within the round.
  SCIFUSE_INLINE int64_t result_offset(int64_t item, int i, int j) const {
    return (((first_item + item) * side[0].count + i) * result_columns + j) * pair_channels;
  }
};

// Pairs whose products with the last weight await their scale and bias.
struct Unfinished {
  const void* products;   // [items, rows, pitch, padded_pair_channels], in the accumulator's type
  const void* counts;     // [items, rows, pitch]
  int first_item, items;  // within the round
  int first_row, rows;
  int first_column, columns, pitch;
};

// The fused kernel's tile, which also fixes the layout of its operands.
inline constexpr int kHidden = 32;    // the only H of the shallow and fused kernels; less is padded
inline constexpr int kTileRows = 16;  // residues i
inline constexpr int kTileColumns = 8;  // residues j
inline constexpr int kTileChannels = 128;
inline constexpr int kClusterTiles = 2;  // tiles along i that share each load of b and of W
// Deeper stages need fewer barriers, but pad S further and leave fewer stages in flight.
inline constexpr int kStageDepth = 32;

}  // namespace scifuse::opm
