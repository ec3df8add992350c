// The fused kernel's operands are stored exactly as its shared memory holds them, so that a stage
// is two plain bulk copies. A line is 128 bytes: eight units of eight elements, where unit u of
// line l sits at place u ^ (l % 8), which is wgmma's 128-byte swizzle. Axes, outermost first:
//
//   a   item, tile of 16 i, quarter of h, stage, half of the i, s in the stage, line (8 i x 8 h)
//   b   item, tile of 8 j, stage, two of the j, s in the stage, line (2 j x 32 k)
//   W   quarter of h, quarter of k, channel (interleaved in 32s), line (8 h x 8 k)
//
// Each side's count terms are floats: item, 16 residues, s, residue in a half, half.
#pragma once

#include "opm/problem.h"

namespace scifuse::opm {

inline constexpr int kLine = 64;  // elements
inline constexpr int kQuarters = 4;
inline constexpr int kSlab = kStageDepth * kLine;
inline constexpr int kStageOfA = 2 * kSlab;
inline constexpr int kStageOfB = 4 * kSlab;
inline constexpr int kStageOfW = kTileChannels * kLine;

SCIFUSE_INLINE int swizzled(int line, int unit) { return line * kLine + (unit ^ (line % 8)) * 8; }

SCIFUSE_INLINE int stages_of(const Problem& p) { return p.padded_depth / kStageDepth; }

// Where a tile's first stage starts.
SCIFUSE_INLINE int64_t a_tile_offset(const Problem& p, int item, int tile, int quarter) {
  return item * p.side[0].item_stride +
         int64_t{tile * kQuarters + quarter} * stages_of(p) * kStageOfA;
}

SCIFUSE_INLINE int64_t terms_offset(const Problem& p, const Projected& side, int item, int group) {
  return (int64_t{item} * ceil_div(side.padded, 16) + group) * p.padded_depth * 16;
}

SCIFUSE_INLINE int64_t b_tile_offset(const Problem& p, int item, int tile) {
  return item * p.side[1].item_stride + int64_t{tile} * stages_of(p) * kStageOfB;
}

}  // namespace scifuse::opm
