// The GPU's first pass, for every path: a warp normalises 16 cells of one row of the alignment and
// projects them for one side. A quad of lanes holds residues g and g + 8. The cells are read twice,
// for their statistics and then from L1 for the product, so any number of channels fits.
#pragma once

#include "opm/cuda/mma.cuh"
#include "opm/problem.h"

namespace scifuse::opm {

inline constexpr int kCellWarps = 4;

SCIFUSE_INLINE int cell_groups(const Projected& side) { return ceil_div(side.padded, 16); }

// `In` is the alignment's type.
template <class T, class In>
class Cells {
 public:
  using Real = Accumulator<T>;

  const int item, s;  // `item` counts within the round

  // `row` counts over [item, padded_depth]. Nothing is loaded before read().
  __device__ Cells(const Problem& p, Side which, unsigned row, int group)
      : item(static_cast<int>(row / p.padded_depth)),
        s(static_cast<int>(row % p.padded_depth)),
        p_(p),
        which_(which),
        first_(16 * group + quad_index()) {
    const In* msa = p.msa.at<In>(p.batch, p.first_item + item);
    const int64_t mask = p.mask.offset(p.batch, p.first_item + item);
    vectors_ = p.msa.stride[2] == 1 && p.channels % 32 == 0 && is_aligned(msa, 16) &&
               (p.msa.stride[0] | p.msa.stride[1]) % (16 / sizeof(In)) == 0;
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      // Padding reads the nearest real cell, and gives it no weight.
      const int64_t depth = smaller(s, p.depth - 1);
      const int64_t n = side().first + smaller(residue(half), side().count - 1);
      row_[half] = msa + depth * p.msa.stride[0] + n * p.msa.stride[1];
      mask_at_[half] = mask + depth * p.mask.stride[0] + n * p.mask.stride[1];
    }
  }

  __device__ void read() {
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      prefetch_row(row_[half]);
      weight_[half] = p_.mask.data ? load_element<Real>(p_.mask.data, p_.mask_type, mask_at_[half]) : 1;
    }
    if (vectors_) {
      measure<true>();
    } else {
      measure<false>();
    }
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) weight_[half] = is_real(half) ? weight_[half] : 0;
  }

  __device__ const Projected& side() const { return p_.side[static_cast<int>(which_)]; }
  __device__ int residue(int half) const { return first_ + 8 * half; }
  __device__ bool is_stored(int half) const { return residue(half) < side().padded; }

  // Calls write(half, term) in one lane for each of the cells.
  template <class Write>
  __device__ void visit_count_terms(Write write) const {
    const int half = lane_in_quad();
    if (half > 1) return;
    const Real term = count_term(p_.normalise.convention, which_, half ? weight_[1] : weight_[0]);
    write(half, is_real(half) ? term : 0);
  }

  __device__ void write_count_terms() const {
    Real* terms = static_cast<Real*>(side().counts) + (int64_t{item} * p_.padded_depth + s) * side().padded;
    visit_count_terms([&](int half, Real term) {
      if (is_stored(half)) terms[residue(half)] = term;
    });
  }

  // The lane's 2 Tiles consecutive hidden channels, of the 8 Tiles from `first`, for both residues.
  template <int Tiles>
  __device__ void project(int first, Vector<T, 2 * Tiles> (&projected)[2]) const {
    constexpr int kOwn = 2 * Tiles;
    const int h = smaller(first + kOwn * lane_in_quad(), p_.padded_hidden - kOwn);
    const auto bias = load_bias<T, kOwn>(p_.weights.bias[static_cast<int>(which_)], h);
    Real sum[Tiles][4] = {};
    if (vectors_) {
      multiply<true>(first, sum);
    } else {
      multiply<false>(first, sum);
    }
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      Vector<Real, kOwn> row = row_of<Tiles>(sum, half);
      // A masked cell may hold anything, NaN included.
      SCIFUSE_UNROLL
      for (int k = 0; k < kOwn; ++k) {
        row.element[k] = weight_[half] == 0 ? 0 : (row.element[k] + bias.element[k]) * weight_[half];
      }
      projected[half] = round_to<T>(row);
    }
  }

 private:
  __device__ bool is_real(int half) const { return s < p_.depth && residue(half) < side().count; }

  // So that the wait for the mask, and for each step of measure(), is one wait.
  __device__ void prefetch_row(const In* row) const {
    constexpr int kStep = 32 / sizeof(In);
    const int end = vectors_ ? smaller(p_.channels, 512) : 0;
    for (int c = lane_in_quad() * kStep; c < end; c += 4 * kStep) prefetch_to_l1(row + c);
  }

  // Channels past the end read as `filler`.
  template <bool Vectors>
  __device__ Eight<Real> load(int half, int first, Real filler) const {
    if constexpr (Vectors) {
      return widen(load_vector<In>(row_[half], first));
    } else {
    Eight<Real> x;
    SCIFUSE_UNROLL
    for (int k = 0; k < 8; ++k) {
      const int c = first + k;
      x.element[k] = c < p_.channels ? convert<Real>(row_[half][c * p_.msa.stride[2]]) : filler;
    }
    return x;
    }
  }

  static __device__ Real quad_sum(Real x) {
    x += __shfl_xor_sync(kFullWarp, x, 1);
    return x + __shfl_xor_sync(kFullWarp, x, 2);
  }

  // One pass, about the mean of the first channels, so that a large offset cancels nothing.
  template <bool Vectors>
  __device__ void measure() {
    const int begin = 8 * lane_in_quad();
    Real sum[2] = {}, squares[2] = {};
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Eight<Real> x = load<Vectors>(half, begin, 0);
      Real first = 0;
      SCIFUSE_UNROLL
      for (const Real value : x.element) first += value;
      mean_[half] = quad_sum(first) / static_cast<Real>(Vectors ? 32 : smaller(p_.channels, 32));
    }
#pragma unroll(Vectors ? 2 : 1)
    for (int c = begin; c < p_.padded_channels; c += 32) {
      SCIFUSE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Eight<Real> x = load<Vectors>(half, c, mean_[half]);
        SCIFUSE_UNROLL
        for (const Real value : x.element) {
          sum[half] += value - mean_[half];
          squares[half] += (value - mean_[half]) * (value - mean_[half]);
        }
      }
    }
    const Real share = Real(1) / static_cast<Real>(p_.channels);
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Real drift = quad_sum(sum[half]) * share;
      const Real variance = larger(quad_sum(squares[half]) * share - drift * drift, Real(0));
      mean_[half] += drift;
      const Real spread = variance + static_cast<Real>(p_.norm_eps);
      scale_[half] = sizeof(T) == 2 ? rsqrt(spread) : 1 / sqrt(spread);
    }
  }

  template <bool Vectors, int Tiles>
  __device__ void multiply(int first, Real (&sum)[Tiles][4]) const {
    const CleanWeights& w = p_.weights;
    int rows[Tiles];
    SCIFUSE_UNROLL
    for (int tile = 0; tile < Tiles; ++tile) {
      const int h = smaller(first + interleaved_column<Tiles>(tile, quad_index()), p_.padded_hidden - 1);
      rows[tile] = h * p_.padded_channels;
    }
#pragma unroll(Vectors && sizeof(T) < 8 ? 2 : 1)
    for (int c = 8 * lane_in_quad(); c < p_.padded_channels; c += 32) {
      const auto gain = widen(load_vector<T>(w.norm_weight, c));
      const auto shift = load_bias<T>(w.norm_bias, c);
      Operand<T> normalised[2];
      SCIFUSE_UNROLL
      for (int half = 0; half < 2; ++half) {
        Eight<Real> x = load<Vectors>(half, c, mean_[half]);
        SCIFUSE_UNROLL
        for (int k = 0; k < 8; ++k) {
          x.element[k] = (x.element[k] - mean_[half]) * scale_[half] * gain.element[k] + shift.element[k];
        }
        normalised[half] = Operand<T>(round_to<T>(x));
      }
      SCIFUSE_UNROLL
      for (int tile = 0; tile < Tiles; ++tile) { const Operand<T> weight(load_vector<T>(w.weight[static_cast<int>(which_)], rows[tile] + c));
        mma(sum[tile], normalised[0], normalised[1], weight);
      }
    }
  }

  const Problem& p_;
  Side which_;
  int first_;
  bool vectors_;
  const In* row_[2];
  int64_t mask_at_[2];
  Real weight_[2], mean_[2], scale_[2];
};

// Which cells a warp takes. Both sides of a row are neighbours, so they share its trip from memory.
struct CellTask {
  Side side;
  unsigned row;
  int group;

  static SCIFUSE_INLINE int64_t per_row(const Problem& p) {
    return 2 * larger(cell_groups(p.side[0]), cell_groups(p.side[1]));
  }
  static int64_t blocks(const Problem& p) {
    return ceil_div(per_row(p) * p.items * p.padded_depth, kCellWarps);
  }

  __device__ CellTask(const Problem& p, unsigned block) {
    const unsigned task = block * kCellWarps + warp_index(), width = per_row(p);
    side = static_cast<Side>(task % 2);
    row = task / width;
    group = static_cast<int>(task % width / 2);
  }
  __device__ bool exists(const Problem& p) const {
    return row < p.items * p.padded_depth && group < cell_groups(p.side[static_cast<int>(side)]);
  }
};

// Calls body.template operator()<T, In>() with the operands' and the alignment's types.
template <class Body>
void with_cell_types(const Problem& p, const Body& body) {
  with_floating(p.result_type, [&]<class T>() {
    if constexpr (sizeof(T) == 2) {
      if (p.msa_type == DType::float32) return body.template operator()<T, float>();
    }
    body.template operator()<T, T>();
  });
}

}  // namespace scifuse::opm
