// Finds a warp's 16 cells of a CellJob, and reads the two sides' gradients for them.
#pragma once

#include "opm/backward_jobs.h"
#include "opm/cuda/cells.cuh"

namespace scifuse::opm {

// Each lane finds one cell, and its place in one side's gradient.
class CellPlaces {
 public:
  CellPlaces() = default;
  __device__ CellPlaces(const Problem& p, const CellJob& job, int first) {
    const Cell cell = job.cell(p, first + lane_index() % 16);
    msa_ = p.offset_of(p.msa, cell);
    mask_ = p.offset_of(p.mask, cell);
    side_ = job.side_offset(p, lane_index() / 16, cell);
  }

  // As far as 256 channels, and 32 hidden ones.
  template <class T, class In>
  __device__ void prefetch(const Problem& p, const CellJob& job) const {
    constexpr int kSector = 32 / sizeof(In);
    const int side = lane_index() / 16;
    const In* channels = static_cast<const In*>(p.msa.data) + msa_;
    SCIFUSE_NO_UNROLL
    for (int c = side * kSector; c < smaller(p.channels, 256) && p.msa_in_vectors; c += 2 * kSector)
      prefetch_to_l2(channels + c);
    if (p.mask.data) prefetch_to_l2(static_cast<const char*>(p.mask.data) + mask_ * p.mask_bytes);
    if (side_ < 0) return;
    // Where residues are the last axis, eight cells share a sector of each hidden channel.
    const int bytes = job.side_type[side] == p.operand_type ? sizeof(T) : sizeof(Accumulator<T>);
    const int64_t stride = p.side[side].hidden_stride * bytes;
    const int h = stride == bytes ? 0 : lane_index() % 8;
    const char* from = static_cast<const char*>(job.side[side]) + side_ * bytes + h * stride;
    SCIFUSE_UNROLL
    for (int k = 0; k < kHidden; k += 8, from += 8 * stride) {
      if (k >= p.padded_hidden) break;
      prefetch_to_l2(from);
      if (job.side_parts[side] > 1) prefetch_to_l2(from + job.part_stride[side] * bytes);
    }
  }

  // The rest are for the quad's two neighbouring cells.
  template <class AnyCells>
  __device__ AnyCells cells(const Problem& p) const {
    return {p, {of(msa_, 0), of(msa_, 1)}, {of(mask_, 0), of(mask_, 1)}};
  }
  __device__ int64_t in_side(int side, int half) const { return of(side_, 16 * side + half); }

 private:
  static __device__ int64_t of(int64_t own, int place) {
    return __shfl_sync(kFullWarp, own, 2 * quad_index() + place);
  }

  int64_t msa_, mask_, side_;
};

// A lane takes eight of every 32 hidden channels.
template <class T>
class SideGradients {
 public:
  using Real = Accumulator<T>;

  __device__ SideGradients(const Problem& p, const CellJob& job, const CellPlaces& places)
      : p_(p), job_(job) {
    SCIFUSE_UNROLL
    for (int k = 0; k < 4; ++k) first_[k / 2][k % 2] = places.in_side(k / 2, k % 2);
  }

  static __device__ int own_hidden(int first) { return first + 8 * lane_in_quad(); }

  // The lane's of the 32 from `hidden`, times the cells' weights.
  __device__ void load(int side, int hidden, const Real (&weight)[2], Eight<T> (&to)[2]) const {
    const int h = own_hidden(hidden);
    Eight<Real> x[2] = {part(side, 0, 0, h), part(side, 1, 0, h)};
    if constexpr (std::is_same_v<T, BFloat16>) {
      SCIFUSE_NO_UNROLL
      for (int index = 1; index < job_.side_parts[side]; ++index) {
        const Eight<Real> more[2] = {part(side, 0, index, h), part(side, 1, index, h)};
        SCIFUSE_UNROLL
        for (int e = 0; e < 16; ++e) x[e / 8].element[e % 8] += more[e / 8].element[e % 8];
      }
    }
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      SCIFUSE_UNROLL
      for (Real& value : x[half].element) value = weight[half] == 0 ? 0 : value * weight[half];
      to[half] = round_to<T>(x[half]);
    }
  }

 private:
  __device__ Eight<Real> part(int side, int half, int index, int h) const {
    if (first_[side][half] < 0 || h >= p_.padded_hidden) return {};
    const int64_t stride = p_.side[side].hidden_stride,
                  first = first_[side][half] + index * job_.part_stride[side];
    if (stride == 1) {
      return job_.side_type[side] == p_.operand_type
                 ? widen(load_vector<T>(job_.side[side], first + h))
                 : load_vector<Real>(job_.side[side], first + h);
    }
    // Only an accumulated gradient has residues as its last axis.
    const Real* from = static_cast<const Real*>(job_.side[side]) + first + h * stride;
    Eight<Real> x;
    SCIFUSE_UNROLL
    for (int e = 0; e < 8; ++e, from += stride) x.element[e] = *from;
    return x;
  }

  const Problem& p_;
  const CellJob& job_;
  int64_t first_[2][2];  // side, half
};

}  // namespace scifuse::opm
