// The fused kernel's operands are stored exactly as its shared memory holds them, so that a stage
// is two plain bulk copies. A slab is a swizzled line for each s of a stage. A slice of h is 8
// channels, and a slice of k is `parts` times that. Axes, outermost first:
//
//   a   item, tile of 16 i, slice of h, stage, plane, half of the i, slab (8 i x 8 h)
//   b   item, tile of 8 j, slice of k, stage, plane, `parts` slabs (8 j x the slice)
//   W   128 channels, slice of h, 8 of k, plane, channel (interleaved in 32s), line (8 h x 8 k)
//
// In 8 bits a slab is transposed, and covers two stages: see quantise.cu.
// Each side's count terms lie by item and 16 residues. They are floats (s, residue in a half,
// half), and then a word for each s, with a bit for each residue whose term is not zero.
#pragma once

#include "opm/cuda/mma.cuh"
#include "opm/problem.h"

namespace scifuse::opm {

inline constexpr int kSlab = kStageDepth * kLine;
inline constexpr int kStageOfA = 2 * kSlab;
inline constexpr int kStageOfW = kTileChannels * kLine;

// float32 has registers for only half as many sums.
SCIFUSE_INLINE int parts_of(int planes, int padded_hidden) {
  return planes > 1 ? 2 : padded_hidden / 8;
}

struct Tiling {
  const Problem& p;
  int planes, parts;

  SCIFUSE_INLINE int h_slices() const { return p.padded_hidden / 8; }
  SCIFUSE_INLINE int k_slices() const { return planes > 1 ? p.padded_hidden / 16 : 1; }
  SCIFUSE_INLINE int stage_of_b() const { return parts * kSlab; }
  // From one slice's first stage to the next one's.
  SCIFUSE_INLINE int64_t stages() const { return p.padded_depth / kStageDepth * planes; }

  // Where a slice's first stage starts.
  SCIFUSE_INLINE uint16_t* a(int item, int tile, int slice) const {
    const int64_t tiles = int64_t{item} * (p.side[0].padded / kTileRows) + tile;
    return static_cast<uint16_t*>(p.side[0].values) +
           (tiles * h_slices() + slice) * stages() * kStageOfA;
  }
  SCIFUSE_INLINE uint16_t* b(int item, int tile, int slice) const {
    const int64_t tiles = int64_t{item} * (p.side[1].padded / kTileColumns) + tile;
    return static_cast<uint16_t*>(p.side[1].values) +
           (tiles * k_slices() + slice) * stages() * stage_of_b();
  }
};

// Set in a word of terms if any is neither 0 nor 1.
inline constexpr uint32_t kNotPlain = 1U << 31;

SCIFUSE_INLINE float* terms_of(const Problem& p, int side, int item, int group) {
  return static_cast<float*>(p.side[side].counts) +
         (int64_t{item} * ceil_div(p.side[side].padded, 16) + group) * p.padded_depth * kTermsPitch;
}

SCIFUSE_INLINE uint32_t* term_bits(const Problem& p, float* terms) {
  return reinterpret_cast<uint32_t*>(terms + 16 * p.padded_depth);
}

// The type of the tensor cores' operands.
template <class T>
using PlaneType = std::conditional_t<sizeof(T) == 4, BFloat16, T>;

// Returns the next plane of `x`, and leaves what it misses.
template <class T, int N>
__device__ Vector<PlaneType<T>, N> peel(Vector<float, N>& x) {
  const auto plane = round_to<PlaneType<T>>(x);
  const auto taken = widen(plane);
  SCIFUSE_UNROLL
  for (int k = 0; k < N; ++k) x.element[k] -= taken.element[k];
  return plane;
}

}  // namespace scifuse::opm
