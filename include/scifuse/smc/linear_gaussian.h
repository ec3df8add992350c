// The built-in model: x' = A x + drift + N(0, Q) and y = C x' + offset + N(0, R).
#pragma once

#include "scifuse/smc/linear_gaussian_prepare.h"

namespace scifuse::smc {

template <class RealType, int Width>
class LinearGaussian {
 public:
  using Real = RealType;
  using Params = LinearGaussianParams;
  static constexpr int kWidth = Width;
  static constexpr bool kHeavy = false;
  static constexpr int kLanes = lanes_for<Real>(Width);

  static SCIFUSE_INLINE int scratch_size(const Params& params) { return Layout(params).end; }

  static SCIFUSE_INLINE int parts(const Params& params, const Occasion& occasion) {
    return occasion.fresh ? int{Params::kParts} : params.varying_parts;
  }

  template <class Team>
  static SCIFUSE_INLINE void prepare(int part, const Params& params, const BatchShape& batch,
                                     const Occasion& occasion, Real* scratch) {
    LinearGaussianPreparation<Real, Width, Team>(params, batch, occasion, scratch).run(part);
  }

  SCIFUSE_INLINE LinearGaussian(const Params& params, const Real* scratch)
      : at_(params), scratch_(scratch) {}

  template <class State, class Next, class Noise>
  SCIFUSE_INLINE void transition(const State& x, Next& next, const Noise& noise) const {
    using V = typename State::Number;
    using M = Math<V>;
    const int pitch = at_.pitch();
    const bool correlated = scratch_[Layout::kProcessCorrelated] != 0;
    SCIFUSE_NO_UNROLL
    for (int first = 0; first < pitch; first += kRows) {
      V sum[kRows], z[4];
      if (correlated) {
        const auto& drift = read<kRows>(scratch_ + at_.drift + first);
        SCIFUSE_UNROLL
        for (int r = 0; r < kRows; ++r) sum[r] = M::splat(drift.element[r]);
        SCIFUSE_NO_UNROLL
        for (int k = 0; k < (Width > 0 && Width <= 4 ? 1 : at_.state_size); k += 4) {
          noise.normals(k >> 2, z);
          SCIFUSE_UNROLL
          for (int g = 0; g < kGroup; ++g)
            add_scaled(sum, scratch_ + at_.Q + first + (k + g) * pitch, z[g]);
        }
      } else {
        SCIFUSE_UNROLL
        for (int r = 0; r < kRows; r += 4) {
          // Past the state's size the deviation is zero, so any draws will do. A state fills more
          // than half of its width, and draws with no branch between them overlap.
          if (r <= Width / 2 || first + r < at_.state_size) noise.normals((first + r) >> 2, z);
          const auto &deviation = read<kGroup>(scratch_ + at_.deviation + first + r),
                     &drift = read<kGroup>(scratch_ + at_.drift + first + r);
          SCIFUSE_UNROLL
          for (int g = 0; g < kGroup; ++g)
            sum[r + g] =
                M::mul_add(M::splat(deviation.element[g]), z[g], M::splat(drift.element[g]));
        }
      }
      if (!Layout::kSkipsZeros || scratch_[Layout::kCoupled] != 0) {
        add_product(sum, scratch_ + at_.A + first, pitch, x);
      } else {
        SCIFUSE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const int d = Width > 0 ? r : smaller(first + r, at_.state_size - 1);
          sum[r] = M::mul_add(M::splat(scratch_[at_.A + d * (pitch + 1)]), x[d], sum[r]);
        }
      }
      SCIFUSE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        if (Width > 0 || first + r < at_.state_size) next.set(first + r, sum[r]);
      }
    }
  }

  template <class State>
  SCIFUSE_INLINE auto log_likelihood(const State& x) const {
    using V = typename State::Number;
    using M = Math<V>;
    V squares = M::splat(scratch_[Layout::kProcessFailure]);
    const auto add_panel = [&](int first) __attribute__((always_inline)) {
      const Real* panel = scratch_ + at_.panels + first * (at_.pitch() + 2);
      const auto& known = read<kPanel * (2 + Width)>(panel);
      V residual[kPanel];
      SCIFUSE_UNROLL
      for (int r = 0; r < kPanel; ++r) residual[r] = M::splat(known.element[r]);
      SCIFUSE_UNROLL
      for (int e = 0; e < kPanel * Width; ++e) {
        residual[e % kPanel] = M::mul_add(M::splat(known.element[2 * kPanel + e]), x[e / kPanel],
                                          residual[e % kPanel]);
      }
      if constexpr (Width == 0) add_product(residual, panel + 2 * kPanel, kPanel, x);
      SCIFUSE_UNROLL
      for (int r = 0; r < kPanel; ++r) {
        const V scaled = residual[r] * M::splat(known.element[kPanel + r]);
        squares = M::mul_add(scaled, scaled, squares);
      }
    };
    // The first stands apart, so that a small model is straight-line code.
    constexpr bool kPeels = Width > 0 && Width <= 4;
    if constexpr (kPeels) add_panel(0);
    SCIFUSE_NO_UNROLL
    for (int first = kPeels ? kPanel : 0; first < at_.observation_size; first += kPanel)
      add_panel(first);
    return squares * M::splat(-0.5);
  }

  SCIFUSE_INLINE WeightSum constant() const {
    constexpr double kInverseRootTwoPi = 0.3989422804014327;
    WeightSum product{0, kWeightUnit};
    SCIFUSE_NO_UNROLL
    for (int o = 0; o < at_.observation_size; ++o) {
      if (!is_nan(scratch_[at_.y + o]))
        product.scale(kInverseRootTwoPi * scratch_[at_.inverse_root + o]);
    }
    return product;
  }

 protected:
  using Layout = LinearGaussianLayout<Width>;
  Layout at_;
  const Real* scratch_;

 private:
  static constexpr int kRows = Layout::kRows, kPanel = Layout::kPanel;
  static constexpr int kGroup = kRows < 4 ? kRows : 4;

  // A GPU loads a copy in a few wide accesses, while the CPU broadcasts each value from its place.
  template <int N>
  static SCIFUSE_INLINE decltype(auto) read(const Real* aligned) {
    const auto& values = *reinterpret_cast<const Vector<Real, N>*>(aligned);
#ifdef __CUDA_ARCH__
    return Vector<Real, N>(values);
#else
    return values;
#endif
  }

  template <class V, int N>
  static SCIFUSE_INLINE void add_scaled(V (&sum)[N], const Real* column, const V& x) {
    const auto& factor = read<N>(column);
    SCIFUSE_UNROLL
    for (int r = 0; r < N; ++r)
      sum[r] = Math<V>::mul_add(Math<V>::splat(factor.element[r]), x, sum[r]);
  }

  template <class V, int N, class State>
  SCIFUSE_INLINE void add_product(V (&sum)[N], const Real* columns, int pitch,
                                  const State& x) const {
    if constexpr (Width > 0) {
      SCIFUSE_UNROLL
      for (int d = 0; d < Width; ++d) add_scaled(sum, columns + d * pitch, x[d]);
    } else {
      for (int d = 0; d < at_.state_size; ++d) add_scaled(sum, columns + d * pitch, x[d]);
    }
  }
};

}  // namespace scifuse::smc
