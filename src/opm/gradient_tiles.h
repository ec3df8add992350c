// The operands of Hopper's fused backward pass (cuda/fused/gradients.cu), which are stored exactly
// as its shared memory holds them.
//
// Each of the four tensors has an outer axis (i or k), an inner one (h or j), and a long one (s or
// c) that is padded to 128. A tile is 2 outer x 32 inner x 128. Its 64 places come in the order
// (inner / 8, outer, inner % 8), so that each warp of a product has both outers of eight inners.
//
//   a   item, i / 2            a line of 64 places for each s
//   b   item, j / 32, k / 2    the same
//   g   item, i / 2, j / 32    for each 64 channels, a line of them for each place
//   W   k / 2                  the same
#pragma once

#include "opm/problem.h"

namespace scifuse::opm::gradient_tiles {

inline constexpr int kInner = 32, kLong = 128, kTileSize = 2 * kInner * kLong;
// A block's share of a gradient is this many outers of 32 inners.
inline constexpr int kOuters = 8;

SCIFUSE_INLINE int place_of(int outer, int inner) {
  return inner % kInner / 8 * 16 + outer % 2 * 8 + inner % 8;
}

SCIFUSE_INLINE int64_t in_tile(int64_t tile, int line, int element, int lines = kLong) {
  return tile * lines * kLine + swizzled(line, element / 8) + element % 8;
}

// For cuda/fused/weight_gradient.cu a tile of a may have any number of lines.
SCIFUSE_INLINE int64_t index_in_a(const Problem& p, int64_t item, int s, int i, int h) {
  return in_tile((item * p.side[0].padded + i) / 2, s, place_of(i, h), p.padded_depth);
}

SCIFUSE_INLINE int64_t index_in_b(const Projected& b, int64_t item, int s, int j, int k) {
  return in_tile((item * b.padded + j) / kInner * (kHidden / 2) + k / 2, s, place_of(k, j));
}

// For g and W, whose `outer` counts over the items too.
SCIFUSE_INLINE int64_t index_by_channel(int64_t outer, int inner, int inners, int c) {
  return in_tile(outer / 2 * (inners / kInner) + inner / kInner,
                 c / kLine * kLine + place_of(static_cast<int>(outer % 2), inner), c % kLine);
}

}  // namespace scifuse::opm::gradient_tiles
