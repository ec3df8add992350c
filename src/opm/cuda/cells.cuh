// The layer norm and the projections of a warp's 16 cells, for every path and for the backward
// pass. They are loaded as the operands of mma.cuh: quad g has two cells, and its lane t has eight
// of every 32 channels. The usual widths are a fixed number of such `Runs`, which all stay in
// registers. With Runs = 0 there may be any number, at any strides, and all but the first two are
// read again from the L1 cache. Both give the same bits.
#pragma once

#include "opm/cuda/staging.cuh"
#include "opm/problem.h"

namespace scifuse::opm {

// `In` is the alignment's type. `Dense` promises whole runs, in vectors.
template <class T, class In, int Runs, bool Dense = (Runs > 0)>
class Cells {
 public:
  using Real = Accumulator<T>;

  Real weight[2];  // the mask's
  Real scale[2];   // one over the standard deviation

  // From each cell's offsets in the alignment and in the mask.
  __device__ Cells(const Problem& p, const int64_t (&in_msa)[2], const int64_t (&in_mask)[2])
      : p_(p) {
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      row_[half] = static_cast<const In*>(p.msa.data) + in_msa[half] +
                   own_channel(0) * (Dense ? 1 : p.msa.stride[2]);
      mask_at_[half] = in_mask[half];
    }
  }

  static __device__ Cells at(const Problem& p, const Cell& top, const Cell& bottom) {
    return {p,
            {p.offset_of(p.msa, top), p.offset_of(p.msa, bottom)},
            {p.offset_of(p.mask, top), p.offset_of(p.mask, bottom)}};
  }

  // To the cells 16 residues on.
  __device__ void move_on() {
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      row_[half] += 16 * p_.msa.stride[1];
      mask_at_[half] += 16 * p_.mask.stride[1];
    }
  }

  // Starts to fetch the cells `ahead` residues on, which must exist, as far as 256 channels.
  __device__ void prefetch(int ahead) const {
    constexpr int kSector = 32 / sizeof(In);
    if (!Dense && !p_.msa_in_vectors) return;
    const int own = lane_in_quad() * kSector;
    SCIFUSE_UNROLL
    for (const In* row : row_) {
      const In* from = row + ahead * p_.msa.stride[1] + (own - own_channel(0));
      for (int c = 0; c < smaller(padded_channels(), 256); c += 4 * kSector) {
        if (Runs > 0 || c + own < p_.channels) prefetch_to_l2(from + c);
      }
    }
    if (p_.mask.data)
      prefetch_to_l2(static_cast<const char*>(p_.mask.data) +
                     ((lane_index() % 2 ? mask_at_[1] : mask_at_[0]) + ahead * p_.mask.stride[1]) *
                         p_.mask_bytes);
  }

  // Before anything else is asked of these cells. One that is not real is not read, and has no
  // weight.
  __device__ void measure(bool top_is_real, bool bottom_is_real) {
    real_[0] = top_is_real;
    real_[1] = bottom_is_real;
    SCIFUSE_UNROLL
    for (int k = 0; k < kHeld; ++k) held_[k] = load(32 * k);
    if (!Dense && p_.channels > 64 && real_[1]) prefetch(0);
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) weight[half] = real_[half] ? 1 : 0;
    if (p_.mask.data) {
      with_any_type(p_.mask_type, [&]<class Mask>() {
        Mask given[2];
        SCIFUSE_UNROLL
        for (int half = 0; half < 2; ++half)
          given[half] = static_cast<const Mask*>(p_.mask.data)[real_[half] ? mask_at_[half] : 0];
        SCIFUSE_UNROLL
        for (int half = 0; half < 2; ++half)
          weight[half] = real_[half] ? convert<Real>(given[half]) : 0;
      });
    }
    // One pass, about a guess at the mean, so that a large offset cancels nothing.
    Real sum[2] = {}, squares[2] = {};
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) mean_[half] = guess(half);
    for_each_run([&](int first, const Run& run) {
      Eight<Real> x[2] = {run[0], run[1]};
      pad(x, first, mean_);
      SCIFUSE_UNROLL
      for (int e = 0; e < 16; ++e) {
        const Real gap = x[e % 2].element[e / 2] - mean_[e % 2];
        sum[e % 2] += gap;
        squares[e % 2] = fma(gap, gap, squares[e % 2]);
      }
    });
    const auto share = static_cast<Real>(p_.channel_share);
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Real total = quad_sum(sum[half]);
      const Real spread = fma(fmax(fma(-total * share, total, quad_sum(squares[half])), Real(0)),
                              share, static_cast<Real>(p_.norm_eps));
      mean_[half] = fma(total, share, mean_[half]);
      scale[half] = rsqrt(spread);
      // One Newton step brings the card's approximation to the accuracy of float32.
      if constexpr (sizeof(T) == 4)
        scale[half] =
            fma(scale[half], fma(-0.5F * spread * scale[half], scale[half], 0.5F), scale[half]);
    }
  }

  // Calls visit(first, x) for each run of 32 channels, with the lane's eight of both cells, at mean
  // 0 and variance 1. A masked cell's, and those past the last channel, may be anything.
  template <class Visit>
  __device__ void standardise(Visit visit) const {
    for_each_run([&](int first, const Run& run) {
      Eight<Real> x[2] = {run[0], run[1]};
      SCIFUSE_UNROLL
      for (int e = 0; e < 16; ++e) {
        Real& value = x[e / 8].element[e % 8];
        const Real mean = mean_[e / 8], factor = scale[e / 8];
        // Only a 16-bit input leaves float32 the spare digits for the shorter form.
        value = sizeof(In) == 2 ? fma(value, factor, -mean * factor) : (value - mean) * factor;
      }
      // These have no gain, but could overflow float16, and infinity times zero is NaN.
      if constexpr (std::is_same_v<T, Float16>) pad(x, first, {});
      visit(first, x);
    });
  }

  // For `Sides` sides from `side`, the lane receives 2 Tiles consecutive hidden channels of both
  // cells, out of the 8 Tiles from `first`.
  template <int Sides, int Tiles, class Matrices>
  __device__ void project(const Matrices& matrices, int side, int first,
                          Vector<Real, 2 * Tiles> (&projected)[Sides][2]) const {
    constexpr int kRun = 2 * Tiles;
    // Hidden channels are padded to eights, so a quad's rows all exist or all repeat the last ones.
    const int own_rows =
        smaller(first + quad_index() / 2 * kRun, p_.padded_hidden - kRun) + quad_index() % 2;

    Real sum[Sides][Tiles][4];
    SCIFUSE_UNROLL
    for (int k = 0; k < Sides; ++k) {
      const auto bias =
          load_bias<T, kRun>(p_.weights.bias[side + k],
                             smaller(first + kRun * lane_in_quad(), p_.padded_hidden - kRun));
      SCIFUSE_UNROLL
      for (int e = 0; e < 4 * Tiles; ++e) sum[k][e / 4][e % 4] = bias.element[e / 4 * 2 + e % 2];
    }
    standardise([&](int run, const Eight<Real>(&x)[2]) {
      Eight<T> rows[Sides * Tiles];
      SCIFUSE_UNROLL
      for (int k = 0; k < Sides * Tiles; ++k)
        rows[k] = matrices.load(side + k / Tiles, own_rows + k % Tiles * 2, own_channel(run));
      const Eight<T> gain = load_vector<T>(p_.weights.norm_weight, own_channel(run));
      const Eight<T> shift = p_.weights.norm_bias
                                 ? load_vector<T>(p_.weights.norm_bias, own_channel(run))
                                 : round_to<T>(Eight<Real>{});
      const Operand<T> top(mul_add(round_to<T>(x[0]), gain, shift)),
          bottom(mul_add(round_to<T>(x[1]), gain, shift));
      SCIFUSE_UNROLL
      for (int k = 0; k < Sides * Tiles; ++k)
        mma(sum[k / Tiles][k % Tiles], top, bottom, Operand<T>(rows[k]));
    });
    const bool masked = __any_sync(kFullWarp, weight[0] != 1 || weight[1] != 1);
    SCIFUSE_UNROLL
    for (int k = 0; k < 2 * Sides; ++k) projected[k / 2][k % 2] = row_of<Tiles>(sum[k / 2], k % 2);
    if (!masked) return;
    SCIFUSE_UNROLL
    for (int k = 0; k < 2 * Sides; ++k) {
      SCIFUSE_UNROLL
      for (Real& value : projected[k / 2][k % 2].element)
        value = weight[k % 2] == 0 ? 0 : value * weight[k % 2];
    }
  }

  __device__ Vector<Real, 2> count_terms(int side) const {
    const auto term = [&](int half) {
      return real_[half]
                 ? count_term(p_.normalise.convention, static_cast<Side>(side), weight[half])
                 : 0;
    };
    return {{term(0), term(1)}};
  }

  static __device__ int own_channel(int first) { return first + 8 * lane_in_quad(); }

 private:
  struct Run {
    Packed<In> words[2];

    __device__ Eight<Real> operator[](int half) const {
      return widen(reinterpret_cast<const Eight<In>&>(words[half]));
    }
  };

  static constexpr int kHeld = Runs > 0 ? Runs : 2;

  __device__ int padded_channels() const { return Runs > 0 ? 32 * Runs : p_.padded_channels; }

  // Channels past the end read as zero.
  __device__ Run load(int first) const {
    Run run{};
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int count = real_[half] ? p_.channels - own_channel(first) : 0;
      if constexpr (Dense) {
        // Padding has no weight, so any cell will do.
        run.words[half] = *reinterpret_cast<const Packed<In>*>(
            (real_[half] ? row_[half] : static_cast<const In*>(p_.msa.data)) + first);
      } else if (!p_.msa_in_vectors) {
        run.words[half] =
            gather_channels(row_[half] + first * p_.msa.stride[2], p_.msa.stride[2], count);
      } else if (count > 0) {
        run.words[half] = *reinterpret_cast<const Packed<In>*>(row_[half] + first);
      }
    }
    return run;
  }

  // Gives each cell's channels past the last this value.
  __device__ void pad(Eight<Real> (&x)[2], int first, const Real (&value)[2]) const {
    if (!Dense && first + 32 > p_.channels) {
      SCIFUSE_UNROLL
      for (int e = 0; e < 16; ++e) {
        if (own_channel(first) + e % 8 >= p_.channels) x[e / 8].element[e % 8] = value[e / 8];
      }
    }
  }

  // Any one channel is near enough, but for float32, which has no digits to spare.
  __device__ Real guess(int half) const {
    const Eight<Real> values = held_[0][half];
    const Real* x = values.element;
    if (sizeof(T) != 4) return __shfl_sync(kFullWarp, x[0], 0, 4);
    return __fmul_rn(static_cast<float>(quad_sum(((x[0] + x[1]) + (x[2] + x[3])) +
                                                 ((x[4] + x[5]) + (x[6] + x[7])))),
                     p_.first_run_share);
  }

  template <class Visit>
  __device__ void for_each_run(Visit visit) const {
    if constexpr (Runs > 0) {
      SCIFUSE_UNROLL
      for (int k = 0; k < Runs; ++k) {
        visit(32 * k, held_[k]);
      }
    } else {
      Run next = held_[0], after = held_[1];
      SCIFUSE_NO_UNROLL
      for (int first = 0; first < p_.padded_channels; first += 32) {
        const Run run = next;
        next = after;
        if (first + 64 < p_.padded_channels) after = load(first + 64);
        visit(first, run);
      }
    }
  }

  const Problem& p_;
  const In* row_[2];  // at the lane's first channel
  int64_t mask_at_[2];
  bool real_[2];
  Run held_[kHeld];
  Real mean_[2];
};

// The kernels that walk through many cells have one block to a multiprocessor, with as many threads
// as the cells' registers allow.
template <class T, class In, int Runs>
inline constexpr int kCellThreads = sizeof(T) > 2 || Runs > 4 ? 256
                                    : sizeof(In) == 2         ? 512
                                                              : 384;

// Calls body.template operator()<T, In, Runs>(), with Runs of at most `Most`. Eight leave half the
// warps, and gain only in a projection.
template <int Most, class Body>
void with_cell_form(const Problem& p, const Body& body) {
  with_types(p.operand_type, p.msa_type, [&]<class T, class In>() {
    const auto is = [&](int runs) {
      return p.msa_in_vectors && p.channels == 32 * runs && p.padded_hidden <= kHidden;
    };
    if constexpr (sizeof(T) <= 4) {
      if (is(2)) return body.template operator()<T, In, 2>();
    }
    if constexpr (sizeof(T) == 2 && Most >= 4) {
      if (is(4)) return body.template operator()<T, In, 4>();
    }
    if constexpr (sizeof(T) == 2 && Most == 8) {
      if (is(8)) return body.template operator()<T, In, 8>();
    }
    body.template operator()<T, In, 0>();
  });
}

}  // namespace scifuse::opm
