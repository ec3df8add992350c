// Finds a warp's 16 cells of a CellJob, and reads the two sides' gradients for them.
#pragma once

#include "opm/backward_jobs.h"
#include "opm/cuda/cells.cuh"

namespace scifuse::opm {

// Each lane finds one cell, and its place in one side's gradient.
class CellPlaces {
 public:
  __device__ CellPlaces(const Problem& p, const CellJob& job, int first) {
    const Cell cell = job.cell(p, first + lane_index() % 16);
    msa_ = p.offset_of(p.msa, cell);
    mask_ = p.offset_of(p.mask, cell);
    side_ = job.side_offset(p, lane_index() / 16, cell);
  }

  // These are for the quad's two neighbouring cells.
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

  // The lane's of the 32 from `hidden`: two cells of one side, and then of the other.
  __device__ void load(int hidden, Eight<Real> (&x)[4]) const {
    const int h = own_hidden(hidden);
    SCIFUSE_UNROLL
    for (int k = 0; k < 4; ++k) x[k] = part(k / 2, k % 2, 0, h);
    if constexpr (std::is_same_v<T, BFloat16>) {
      SCIFUSE_NO_UNROLL
      for (int index = 1; index < larger(job_.side_parts[0], job_.side_parts[1]); ++index) {
        Eight<Real> more[4];
        SCIFUSE_UNROLL
        for (int k = 0; k < 4; ++k)
          more[k] = index < job_.side_parts[k / 2] ? part(k / 2, k % 2, index, h) : Eight<Real>{};
        SCIFUSE_UNROLL
        for (int e = 0; e < 32; ++e) x[e / 8].element[e % 8] += more[e / 8].element[e % 8];
      }
    }
  }

  static __device__ Eight<T> unmask(Eight<Real> x, Real weight) {
    SCIFUSE_UNROLL
    for (Real& value : x.element) value = weight == 0 ? 0 : value * weight;
    return round_to<T>(x);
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
