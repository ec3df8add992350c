// The steps of the backward pass that are not matrix products, as both devices see them.
#pragma once

#include "opm/element.h"
#include "opm/problem.h"

namespace scifuse::opm {

// Multiplies a block of the result's gradient by each pair's scale, and sums the bias's gradient.
struct ScaleJob {
  Strided gradient;  // [rows, columns, c_z]
  DType type;
  bool in_vectors;
  PairBlock block;
  int padded_rows;
  void* scaled;      // [items, padded_rows, pitch, padded c_z], zero-padded, as operands; or null
  bool tiled;        // `scaled` lies as in gradient_tiles.h
  float* widened;    // the same beside float16, or null
  void* bias_parts;  // [parts, padded c_z], or null
  int parts;
  bool accumulate;  // adds to `bias_parts`
};

// For one row of the alignment, in 16 bits on a GPU: a ScaleJob over all the pairs that writes no
// scaled gradient, but takes both its products (backward.cpp).
struct SingleRowJob {
  static constexpr int kLeastWarps = 4, kMostWarps = 12, kWarpBytes = 16 << 10;

  ScaleJob scale;  // the bias has a part for each item and padded column
  void* folded;    // F, and then dF
  float* a_parts;  // [blocks, items, H, padded rows], or null
  int warps;       // in a block; each takes 64 channels of one column
  int blocks;      // for each item; 0 if the job does not serve the call
};

// On Hopper, in bfloat16: a block's share of W's gradient, without its outer products being stored.
struct WeightGradientJob {
  // A cluster takes two k of this many rows at a time, and has a part for each of its warpgroups.
  static constexpr int kGroups = kHidden / 2, kClusterRows = 8, kPartsOfCluster = 2 * kClusterTiles;
  static constexpr int kPartSize = kTileChannels * kHidden * kHidden;

  PairBlock block;     // of whole rows
  const void* scaled;  // as ScaleJob leaves it
  float* to;           // [parts, 128 channels, k, h]
  int parts;
  bool accumulate;
};

// In 16 bits, a GPU's block holds a round of CellJob's two arrays in shared memory, 16 cells for
// each warp, and sums its own part of the moments.
struct CellRounds {
  static constexpr int kMostWarps = 16, kChannelsPerWarp = 16;
  // Odd multiples of 16 bytes spread a column over the banks.
  static constexpr int kUnmaskedPitch = 2 * kHidden + 8, kExtraColumns = 8;

  int blocks;  // 0 if rounds do not serve the call
  float* moment_parts;

  // The moments lie as a product's lanes hold them, in tiles of 16 rows x 8 columns.
  static SCIFUSE_INLINE int index(int row, int column, int rows) {
    const int tile = column / 8 * (rows / 16) + row / 16, lane = row % 8 * 4 + column % 8 / 2;
    return (32 * tile + lane) * 4 + row % 16 / 8 * 2 + column % 2;
  }

  // Two smaller blocks overlap each other's barriers, but each needs the weights.
  static int warps(int padded_channels) {
    return padded_channels <= kMostWarps / 2 * kChannelsPerWarp ? kMostWarps / 2 : kMostWarps;
  }
  static int shared_bytes(int padded_channels) {
    const int cell = kUnmaskedPitch + padded_channels + kExtraColumns;
    return 2 * (2 * kHidden * padded_channels + 16 * warps(padded_channels) * cell);
  }
};

// Takes some cells back through the mask, the projections and the norm. They are counted over
// [item, s, residue], and those from `count` to `padded` count as masked.
struct CellJob {
  const void* side[2];  // each projection's gradient, in its layout; or null for zero
  DType side_type[2];
  int side_parts[2];  // that are added up, if it has the accumulator's type
  int64_t part_stride[2];
  const void* transposed[2];  // GPU: [padded c, padded H to a multiple of 32]
  int64_t first;
  int count, padded;
  void* msa_gradient;  // or null
  void* unmasked;      // [padded, 2, padded H]: the gradients times the mask
  void* standardised;  // [padded, pitch]: cells of mean 0 and variance 1, and after padded c a one
  int pitch;
  bool wants_moments;  // if not, the two arrays are only scratch

  bool accumulate;  // adds to the moments
  CellRounds rounds;

  // A round has at most 2^32 cells.
  SCIFUSE_INLINE Cell cell(const Problem& p, int index) const {
    const auto at = static_cast<uint32_t>(first + smaller(index, count - 1));
    const uint32_t row = at / p.residues, item = row / p.depth;
    return {static_cast<int>(item), static_cast<int>(row - item * p.depth),
            static_cast<int>(at - row * p.residues)};
  }

  // Where side `which` has the cell's first hidden channel, or -1.
  SCIFUSE_INLINE int64_t side_offset(const Problem& p, int which, const Cell& at) const {
    const int residue = at.residue - p.side[which].first;
    const bool has = side[which] && residue >= 0 && residue < p.side[which].count;
    return has ? p.side[which].offset(at.item, at.s, residue) : -1;
  }

  SCIFUSE_INLINE int64_t msa_offset(const Problem& p, int index) const {
    return (p.first_item * p.depth * p.residues + first + index) * p.channels;
  }
};

// Adds up arrays in the accumulator's type, in a fixed order, into a contiguous one.
struct SumJob {
  const void* from;
  void* to;  // null if there is nothing to do
  DType to_type;
  int parts;
  int64_t part_stride;
  int size[3];
  int64_t stride[2];   // the last axis is contiguous
  int blocked_hidden;  // if not 0, the last two axes lie as blocked_index() says
  bool transposes;     // GPU: the result has the last two axes exchanged

  SCIFUSE_INLINE int64_t count() const { return to ? int64_t{size[0]} * size[1] * size[2] : 0; }

  SCIFUSE_INLINE int64_t offset(int64_t row, int z) const {
    const int64_t x = row / size[1];
    const auto y = static_cast<int>(row - x * size[1]);
    return x * stride[0] +
           (blocked_hidden > 0 ? blocked_index(y, z, blocked_hidden) : y * stride[1] + z);
  }
};

struct SumJobs {
  SumJob job[3];
};

// The moments are the product of CellJob's two arrays, `unmasked`' `standardised`. The gradients of
// the norm and of both projections all follow from them.
struct DeriveJob {
  const void* moments;  // [2, padded H, pitch]
  int pitch;
  bool from_rounds;  // they lie as CellRounds::index() says
  void* to[6];       // in the order of Weights; null if not wanted
  DType type[6];

  // What the hidden channels have added to channel c of the norm's two gradients.
  struct Sums {
    double gain = 0, shift = 0;
  };

  // `row` counts the hidden channels of both sides.
  template <class T, class Real>
  SCIFUSE_INLINE void add_entry(const Problem& p, int row, int c, Sums& sums) const {
    const int side = row < p.hidden ? 0 : 1, h = row - side * p.hidden;
    const auto own = [&](int column) {
      const int line = side * p.padded_hidden + h;
      return static_cast<const Real*>(
          moments)[from_rounds ? CellRounds::index(line, column, 2 * p.padded_hidden)
                               : int64_t{line} * pitch + column];
    };
    const auto read = [](const void* array, int64_t index) {
      return array ? convert<Real>(static_cast<const T*>(array)[index]) : Real(0);
    };
    const Real moment = own(c), total = own(p.padded_channels);
    const Real weight = read(p.weights.weight[side], int64_t{h} * p.padded_channels + c);
    sums.gain += weight * moment;
    sums.shift += weight * total;
    write(2 + 2 * side, int64_t{h} * p.channels + c,
          moment * read(p.weights.norm_weight, c) + total * read(p.weights.norm_bias, c));
    if (c == 0) write(3 + 2 * side, h, total);
  }

  SCIFUSE_INLINE void write_norm(int c, const Sums& sums) const {
    write(0, c, sums.gain);
    write(1, c, sums.shift);
  }

  template <class Real>
  SCIFUSE_INLINE void write(int which, int64_t index, Real value) const {
    if (to[which]) store_element(to[which], type[which], index, value);
  }
};

}  // namespace scifuse::opm
