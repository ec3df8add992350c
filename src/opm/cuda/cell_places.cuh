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

// The quad's two cells' gradients from both sides. A lane takes eight of every 32 hidden channels.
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

  // Starts to read the 32 from `hidden`.
  __device__ void load(int hidden) {
    const int h = own_hidden(hidden);
    SCIFUSE_UNROLL
    for (int side = 0; side < 2; ++side) load_part(side, 0, h, loaded_[side]);
    if constexpr (std::is_same_v<T, BFloat16>) {
      SCIFUSE_NO_UNROLL
      for (int index = 1; index < larger(job_.side_parts[0], job_.side_parts[1]); ++index) {
        Eight<Real> more[2][2] = {};
        SCIFUSE_UNROLL
        for (int side = 0; side < 2; ++side) {
          if (index < job_.side_parts[side]) load_part(side, index, h, more[side]);
        }
        SCIFUSE_UNROLL
        for (int e = 0; e < 32; ++e)
          loaded_[e / 16][e / 8 % 2].element[e % 8] += more[e / 16][e / 8 % 2].element[e % 8];
      }
    }
  }

  // Calls visit(side, half, what was loaded times the cell's weight).
  template <class Visit>
  __device__ void unmask(const Real (&weight)[2], Visit visit) const {
    SCIFUSE_UNROLL
    for (int k = 0; k < 4; ++k) {
      const int side = k / 2, half = k % 2;
      Eight<Real> x = loaded_[side][half];
      if (is_narrow(side)) x = widen(reinterpret_cast<const Eight<T>&>(x));
      SCIFUSE_UNROLL
      for (Real& value : x.element) value = weight[half] == 0 ? 0 : value * weight[half];
      visit(side, half, round_to<T>(x));
    }
  }

 private:
  // Only a's gradient can be. Widening it as it is loaded would hold up the later loads.
  __device__ bool is_narrow(int side) const {
    return sizeof(T) == 2 && side == 0 && job_.side_type[0] == p_.operand_type;
  }

  __device__ void load_part(int side, int index, int h, Eight<Real> (&x)[2]) const {
    const int64_t stride = p_.side[side].hidden_stride,
                  offset = index * job_.part_stride[side] + h * stride;
    const auto for_each_cell = [&](auto read) {
      SCIFUSE_UNROLL
      for (int half = 0; half < 2; ++half) {
        x[half] = {};
        if (first_[side][half] >= 0 && h < p_.padded_hidden)
          read(first_[side][half] + offset, x[half]);
      }
    };
    if (is_narrow(side)) {
      for_each_cell([&](int64_t at, Eight<Real>& to) {
        reinterpret_cast<Packed<T>&>(to) =
            *reinterpret_cast<const Packed<T>*>(static_cast<const T*>(job_.side[side]) + at);
      });
    } else if (stride == 1) {
      for_each_cell(
          [&](int64_t at, Eight<Real>& to) { to = load_vector<Real>(job_.side[side], at); });
    } else {
      for_each_cell([&](int64_t at, Eight<Real>& to) {
        const Real* from = static_cast<const Real*>(job_.side[side]) + at;
        SCIFUSE_UNROLL
        for (int e = 0; e < 8; ++e, from += stride) to.element[e] = *from;
      });
    }
  }

  const Problem& p_;
  const CellJob& job_;
  int64_t first_[2][2];  // side, half
  Eight<Real> loaded_[2][2];
};

}  // namespace scifuse::opm
