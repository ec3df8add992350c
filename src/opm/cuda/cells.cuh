// The GPU's first pass, for every path: a block normalises some groups of 16 cells of one row of
// the alignment, and its warps project them. Eight lanes share a cell. Channels pass through shared
// memory a slab at a time, so any number fits; those after the first slab are read a second time.
#pragma once

#include "opm/cuda/mma.cuh"
#include "opm/problem.h"

namespace scifuse::opm {

inline constexpr int kCellThreads = 256;

SCIFUSE_INLINE int cell_groups(const Projected& side) { return ceil_div(side.padded, 16); }

// `In` is the alignment's type.
template <class T, class In, int Groups>
class Cells {
 public:
  using Real = Accumulator<T>;
  static constexpr int kCells = 16 * Groups, kSlab = 64;

  struct Shared {
    // The padding keeps neighbouring cells in different banks.
    Eight<T> normalised[kCells][kSlab / 8 + (sizeof(T) == 2 ? 4 : 0)];
    Real weight[kCells];
  };

  const int item, s;  // `item` counts within the round

  // `row` counts over [item, padded_depth], and `first` within the side. Nothing is loaded yet.
  __device__ Cells(const Problem& p, Shared& shared, const Projected& side, unsigned row, int first)
      : item(p.items > 1 ? static_cast<int>(row / p.padded_depth) : 0),
        s(static_cast<int>(row) - item * p.padded_depth),
        p_(p),
        shared_(shared),
        real_(s < p.depth ? side.count - first : 0) {
    // Padding reads the nearest real cell, and gives it no weight.
    const auto index = [&](int cell) { return side.first + smaller(first + cell, side.count - 1); };
    const int depth = smaller(s, p.depth - 1);
    const In* msa = p.msa.at<In>(p.batch, p.first_item + item) + depth * p.msa.stride[0];
    vectors_ = p.msa.stride[2] == 1 && p.channels % 8 == 0 && is_aligned(msa, 16) &&
               p.msa.stride[1] % (16 / sizeof(In)) == 0;
    SCIFUSE_UNROLL
    for (int k = 0; k < kOwn; ++k) row_[k] = msa + index(own_cell(k)) * p.msa.stride[1];
    mask_at_ = p.mask.offset(p.batch, p.first_item + item) + depth * p.mask.stride[0] +
               index(mask_cell()) * p.mask.stride[1];
  }

  // By the whole block, once, before project().
  __device__ void measure() {
    if (has_cells()) {
      SCIFUSE_UNROLL
      for (int k = 0; k < kOwn; ++k) first_slab_[k] = load(k, own_channel());
    }
    if (mask_cell() < kCells) {
      const Real weight =
          p_.mask.data ? load_element<Real>(p_.mask.data, p_.mask_type, mask_at_) : 1;
      shared_.weight[mask_cell()] = mask_cell() < real_ ? weight : 0;
    }
    if (!has_cells()) return;
    SCIFUSE_UNROLL
    for (int k = 0; k < kOwn; ++k) measure(k);
  }

  // By the whole block. Each `active` warp projects residues g and g + 8 of its group, and a lane
  // receives 2 Tiles consecutive hidden channels, of the 8 Tiles from `first`.
  template <int Tiles>
  __device__ void project(bool active, Side which, int group, int first,
                          Vector<T, 2 * Tiles> (&projected)[2]) const {
    constexpr int kRun = 2 * Tiles;
    const int g = quad_index(), t = lane_in_quad(), top = 16 * group + g;
    const void* weights = p_.weights.weight[static_cast<int>(which)];
    const auto bias = load_bias<T, kRun>(p_.weights.bias[static_cast<int>(which)],
                                         smaller(first + kRun * t, p_.padded_hidden - kRun));
    Real sum[Tiles][4] = {};
    SCIFUSE_NO_UNROLL
    for (int slab = 0; slab < p_.padded_channels; slab += kSlab) {
      Eight<T> rows[2][Tiles];
      const auto load_weights = [&](int half) {
        SCIFUSE_UNROLL
        for (int tile = 0; tile < Tiles; ++tile) {
          const int h = smaller(first + interleaved_column<Tiles>(tile, g), p_.padded_hidden - 1);
          rows[half][tile] =
              load_vector<T>(weights, h * p_.padded_channels + slab + 32 * half + 8 * t);
        }
      };
      // Where registers allow, the weights arrive while the cells are normalised.
      constexpr bool kEarly = Tiles * sizeof(T) <= 4;
      if (kEarly && active) load_weights(0), load_weights(1);
      if (slab > 0) __syncthreads();
      if (has_cells()) normalise(slab);
      __syncthreads();
      if (!active) continue;
      SCIFUSE_UNROLL
      for (int half = 0; half < 2; ++half) {
        if (!kEarly) load_weights(half);
        const Operand<T> upper(shared_.normalised[top][4 * half + t]),
            lower(shared_.normalised[top + 8][4 * half + t]);
        SCIFUSE_UNROLL
        for (int tile = 0; tile < Tiles; ++tile)
          mma(sum[tile], upper, lower, Operand<T>(rows[half][tile]));
      }
    }
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Real weight = shared_.weight[top + 8 * half];
      Vector<Real, kRun> row = row_of<Tiles>(sum, half);
      // A masked cell may hold anything, NaN included.
      SCIFUSE_UNROLL
      for (int k = 0; k < kRun; ++k)
        row.element[k] = weight == 0 ? 0 : (row.element[k] + bias.element[k]) * weight;
      projected[half] = round_to<T>(row);
    }
  }

  // After project().
  __device__ Real count_term(Side which, int cell) const {
    return cell < real_ ? opm::count_term(p_.normalise.convention, which, shared_.weight[cell]) : 0;
  }

  // By one warp, for a group that starts at `residue` of the side, in the layout of Projected.
  __device__ void write_count_terms(Side which, int group, int residue) const {
    const Projected& side = p_.side[static_cast<int>(which)];
    if (lane_index() >= smaller(16, side.padded - residue)) return;
    Real* terms =
        static_cast<Real*>(side.counts) + (int64_t{item} * p_.padded_depth + s) * side.padded;
    terms[residue + lane_index()] = count_term(which, 16 * group + lane_index());
  }

 private:
  static constexpr int kOwn = ceil_div(kCells * 8, kCellThreads);

  static __device__ int own_cell(int k) {
    return static_cast<int>(threadIdx.x / 8) + k * kCellThreads / 8;
  }
  static __device__ int own_channel() { return static_cast<int>(threadIdx.x % 8) * 8; }
  static __device__ bool has_cells() {
    return kCells * 8 >= kCellThreads || threadIdx.x < kCells * 8;
  }
  // From the end of the block, which may have nothing else to do.
  static __device__ int mask_cell() { return kCellThreads - 1 - static_cast<int>(threadIdx.x); }

  // As words, or the compiler would give each 16-bit element a register of its own.
  using Packed = Vector<uint32_t, 2 * sizeof(In)>;

  static __device__ Eight<Real> unpack(const Packed& words) {
    return widen(reinterpret_cast<const Eight<In>&>(words));
  }

  // Channels past the end read as zero.
  __device__ Packed load(int k, int first) const {
    Packed words{};
    if (vectors_)
      return first < p_.channels ? *reinterpret_cast<const Packed*>(row_[k] + first) : words;
    const In* from = row_[k] + first * p_.msa.stride[2];
    SCIFUSE_UNROLL
    for (int e = 0; e < 8; ++e, from += p_.msa.stride[2]) {
      if (first + e >= p_.channels) continue;
      if constexpr (sizeof(In) == 2) {
        words.element[e / 2] |= uint32_t{*reinterpret_cast<const uint16_t*>(from)} << (e % 2 * 16);
      } else {
        reinterpret_cast<In*>(words.element)[e] = *from;
      }
    }
    return words;
  }

  static __device__ Real cell_sum(Real x) {
    SCIFUSE_UNROLL
    for (int step = 4; step > 0; step /= 2) x += __shfl_xor_sync(kFullWarp, x, step);
    return x;
  }

  // One pass, about the mean of the first slab, so that a large offset cancels nothing.
  __device__ void measure(int k) {
    const Eight<Real> first = unpack(first_slab_[k]);
    const Real* x = first.element;
    const Real guess = cell_sum(((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]))) *
                       static_cast<Real>(p_.first_slab_share);
    Real sum = 0, squares = 0;
    const auto add = [&](const Eight<Real>& values, int count) {
      const auto add_first = [&](int used) {
        SCIFUSE_UNROLL
        for (int e = 0; e < 8; ++e) {
          const Real gap = e < used ? values.element[e] - guess : 0;
          sum += gap;
          squares += gap * gap;
        }
      };
      if (count >= 8) return add_first(8);
      add_first(count);
    };
    add(first, p_.channels - own_channel());
#pragma unroll 3
    for (int c = kSlab + own_channel(); c < p_.channels; c += kSlab)
      add(unpack(load(k, c)), p_.channels - c);
    const auto share = static_cast<Real>(p_.channel_share);
    const Real drift = cell_sum(sum) * share;
    const Real spread =
        larger(cell_sum(squares) * share - drift * drift, Real(0)) + static_cast<Real>(p_.norm_eps);
    mean_[k] = guess + drift;
    scale_[k] = rsqrt(spread);
    // One Newton step brings the card's approximation to the accuracy of float32.
    if constexpr (sizeof(T) == 4)
      scale_[k] += scale_[k] * (0.5F - 0.5F * spread * scale_[k] * scale_[k]);
  }

  __device__ void normalise(int slab) const {
    const int c = slab + own_channel();
    const auto gain = widen(load_vector<T>(p_.weights.norm_weight, c));
    const auto shift = load_bias<T>(p_.weights.norm_bias, c);
    SCIFUSE_UNROLL
    for (int k = 0; k < kOwn; ++k) {
      Eight<Real> x = unpack(slab == 0 ? first_slab_[k] : load(k, c));
      SCIFUSE_UNROLL
      for (int e = 0; e < 8; ++e)
        x.element[e] = (x.element[e] - mean_[k]) * scale_[k] * gain.element[e] + shift.element[e];
      store_shared(&shared_.normalised[own_cell(k)][threadIdx.x % 8], round_to<T>(x));
    }
  }

  const Problem& p_;
  Shared& shared_;
  int real_;  // how many of the cells are not padding
  bool vectors_;
  int64_t mask_at_;
  const In* row_[kOwn];
  Packed first_slab_[kOwn];
  Real mean_[kOwn], scale_[kOwn];
};

// Which cells a block takes when all of both sides are projected: four groups, with a warp for each
// group and side. If the sides are different residues, each has its own blocks.
struct CellTask {
  static constexpr int kGroups = kCellThreads / 32 / 2;

  unsigned row;
  int first;  // residue of the block, within its side
  Side cells;
  Side side;  // the warp's
  int group;  // likewise, within the block
  bool active;

  static SCIFUSE_INLINE bool sides_agree(const Problem& p) {
    return p.side[0].first == p.side[1].first && p.side[0].count == p.side[1].count;
  }
  static SCIFUSE_INLINE int per_side(const Problem& p) {
    return ceil_div(larger(cell_groups(p.side[0]), cell_groups(p.side[1])), kGroups);
  }
  static int64_t blocks(const Problem& p) {
    return int64_t{per_side(p)} * (sides_agree(p) ? 1 : 2) * p.items * p.padded_depth;
  }

  __device__ CellTask(const Problem& p, unsigned block) {
    const int warp = uniform_warp_index();
    side = static_cast<Side>(warp % 2);
    group = warp / 2;
    cells = sides_agree(p) ? Side::a : static_cast<Side>(block % 2);
    if (!sides_agree(p)) block /= 2;
    row = block / per_side(p);
    first = static_cast<int>(block - row * per_side(p)) * 16 * kGroups;
    active = (sides_agree(p) || side == cells) && residue() < p.side[warp % 2].padded;
  }

  __device__ int residue() const { return first + 16 * group; }  // the warp's first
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
