// The built-in model: x' = A x + N(0, Q) and y = C x' + N(0, R).
//
// prepare() leaves in scratch, zero-padded: A transposed, a factor of Q, and C and y whitened by
// the factor of R's observed part, so that the log-density is a plain sum of squares.
#pragma once

#include "scifuse/smc/step.h"

namespace scifuse::smc {

struct LinearGaussianParams {
  Strided A;            // [D, D]
  Strided C;            // [O, D]
  Strided Q;            // [D, D], or null for process_scale^2 I
  Strided R;            // [O, O], or null for observation_scale^2 I
  Strided observation;  // [O]
  double process_scale;
  double observation_scale;
  int state_size;
  int observation_size;
};

// With more observed components than this, R no longer fits in a block's shared memory.
inline constexpr int kMaxResidentObservation = 32;

template <class RealType, int Width>
class LinearGaussian {
 public:
  using Real = RealType;
  using Params = LinearGaussianParams;
  static constexpr int kWidth = Width;
  // More lanes share each parameter load, but cost registers.
  static constexpr int kLanes = Width * sizeof(Real) > 64 ? 1 : 2;

  static SCIFUSE_INLINE int scratch_size(const Params& params) { return Layout(params).end; }

  template <class Team>
  static SCIFUSE_INLINE void prepare(const Params& params, const BatchShape& batch, int64_t item,
                                     Real* scratch, Team team) {
    const Layout at(params);
    const Correlated mine = copy_in(params, batch, item, scratch, team);
    const bool process_correlated = team.any(mine.process);
    const bool observation_correlated = team.any(mine.observation);
    const bool process_ok = factorise_process(params, process_correlated, scratch, team);
    const bool observation_ok = whiten(params, observation_correlated, scratch, team);
    const bool failed = team.any(!process_ok || !observation_ok);
    if (team.rank() == 0) {
      scratch[at.flags] = process_correlated ? 1 : 0;
      scratch[at.flags + 1] = failed ? quiet_nan<Real>() : Real(0);
    }
  }

  SCIFUSE_INLINE LinearGaussian(const Params& params, const Real* scratch)
      : at_(params), scratch_(static_cast<const Real*>(__builtin_assume_aligned(scratch, 16))) {}

  template <class State, class Noise>
  SCIFUSE_INLINE void transition(const State& x, State& next, const Noise& noise) const {
    using V = typename State::Number;
    using M = Math<V>;
    const int pitch = at_.pitch();
    const bool correlated = scratch_[at_.flags] != 0;
    SCIFUSE_NO_UNROLL
    for (int first = 0; first < pitch; first += kRows) {
      V sum[kRows];
      SCIFUSE_UNROLL
      for (int r = 0; r < kRows; ++r) sum[r] = M::splat(0);
      const Real* factor = scratch_ + at_.Q + first;
      V z[4];
      if (correlated) {
        SCIFUSE_NO_UNROLL
        for (int k = 0; k < at_.state_size; k += 4) {
          noise.normals(k / 4, z);
          SCIFUSE_UNROLL
          for (int g = 0; g < kGroup; ++g) add_scaled(sum, factor + (k + g) * pitch, z[g]);
        }
      } else {
        SCIFUSE_UNROLL
        for (int r = 0; r < kRows; r += 4) {
          if (r > 0 && first + r >= at_.state_size) break;
          noise.normals((first + r) / 4, z);
          SCIFUSE_UNROLL
          for (int g = 0; g < kGroup; ++g) {
            sum[r + g] = M::splat(scratch_[at_.process_deviation + first + r + g]) * z[g];
          }
        }
      }
      add_product(sum, scratch_ + at_.A + first, pitch, x);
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
    V squares = M::splat(scratch_[at_.flags + 1]);
    SCIFUSE_NO_UNROLL
    for (int first = 0; first < at_.observation_size; first += kPanel) {
      V residual[kPanel];
      SCIFUSE_UNROLL
      for (int r = 0; r < kPanel; ++r) residual[r] = M::splat(scratch_[at_.minus_y + first + r]);
      add_product(residual, scratch_ + at_.C + first * at_.pitch(), kPanel, x);
      SCIFUSE_UNROLL
      for (int r = 0; r < kPanel; ++r) squares = M::mul_add(residual[r], residual[r], squares);
    }
    return squares * M::splat(-0.5);
  }

  SCIFUSE_INLINE double log_constant() const {
    constexpr double kRootTwoPi = 2.5066282746310002;
    double sum = 0;
    SCIFUSE_NO_UNROLL
    for (int o = 0; o < at_.observation_size; ++o) {
      if (is_nan(scratch_[at_.y + o])) continue;
      sum -= ::log(kRootTwoPi * scratch_[at_.R + o * (at_.observation_size + 1)]);
    }
    return sum;
  }

 private:
  // Components of the next state, and of the residual, that are accumulated together.
  static constexpr int kRows = Width > 0 ? Width : 16;
  static constexpr int kPanel = Width > 0 ? 2 : 8;
  static constexpr int kGroup = kRows < 4 ? kRows : 4;

  // Offsets into scratch. What has a fixed place comes first.
  struct Layout {
    int state_size, observation_size, padded_observation;
    int flags;  // whether Q is correlated; NaN if a covariance is bad, else 0
    int A, Q, process_deviation, C, minus_y, y, R, temporary, end;

    SCIFUSE_INLINE explicit Layout(const Params& params)
        : state_size(params.state_size),
          observation_size(params.observation_size),
          padded_observation(round_up(observation_size, kPanel)),
          flags(0),
          A(4),
          Q(A + pitch() * pitch()),
          process_deviation(Q + pitch() * pitch()),
          C(process_deviation + round_up(pitch(), 4)),
          minus_y(C + padded_observation * pitch()),
          y(minus_y + padded_observation),
          R(y + padded_observation),
          temporary(R + observation_size * observation_size),
          end(round_up(temporary + larger(state_size, observation_size), 4)) {}

    SCIFUSE_INLINE int pitch() const { return Width > 0 ? Width : round_up(state_size, kRows); }

    // Entry (o, d) of [C | -y]. C is stored in panels of kPanel rows, column by column.
    SCIFUSE_INLINE int augmented(int o, int d) const {
      return d == pitch() ? minus_y + o : C + (o / kPanel * pitch() + d) * kPanel + o % kPanel;
    }
  };

  struct Correlated {
    bool process = false;
    bool observation = false;
  };

  template <class V, int N>
  static SCIFUSE_INLINE void add_scaled(V (&sum)[N], const Real* column, const V& x) {
    constexpr int kAlignment = N * sizeof(Real) < 16 ? 8 : 16;
    const auto* entry = static_cast<const Real*>(__builtin_assume_aligned(column, kAlignment));
    SCIFUSE_UNROLL
    for (int r = 0; r < N; ++r) sum[r] = Math<V>::mul_add(Math<V>::splat(entry[r]), x, sum[r]);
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

  // One loop with one load, so that a block waits for memory once rather than once an array.
  template <class Team>
  static SCIFUSE_INLINE Correlated copy_in(const Params& params, const BatchShape& batch,
                                           int64_t item, Real* scratch, Team team) {
    const Layout at(params);
    const int pitch = at.pitch();
    Correlated correlated;
    SCIFUSE_NO_UNROLL
    for (int e = at.A + team.rank(); e < at.temporary; e += team.size()) {
      const Strided* source = &params.observation;
      int row = 0, column = 0, rows = at.observation_size, columns = at.state_size;
      if (e < at.process_deviation) {
        source = e < at.Q ? &params.A : &params.Q;
        row = (e - at.A) % pitch;
        column = (e - at.A) / pitch % pitch;
        rows = at.state_size;
      } else if (e < at.C) {
        rows = 0;
      } else if (e < at.minus_y) {
        source = &params.C;
        row = (e - at.C) / (kPanel * pitch) * kPanel + (e - at.C) % kPanel;
        column = (e - at.C) / kPanel % pitch;
      } else if (e < at.R) {
        row = e - (e < at.y ? at.minus_y : at.y);
      } else {
        source = &params.R;
        row = (e - at.R) / rows;
        column = (e - at.R) % rows;
        columns = rows;
      }
      Real value = 0;
      if (source->data && row < rows && column < columns) {
        value = source->at<Real>(batch, item)[row * source->stride[0] + column * source->stride[1]];
      }
      scratch[e] = e >= at.minus_y && e < at.y ? -value : value;
      const bool off_diagonal = row != column && value != 0;
      correlated.process |= off_diagonal && e >= at.Q && e < at.process_deviation;
      correlated.observation |= off_diagonal && e >= at.R;
    }
    return correlated;
  }

  static SCIFUSE_INLINE Real root(Real x) {
    if constexpr (sizeof(Real) == 4) return ::sqrtf(x);
    return static_cast<Real>(::sqrt(static_cast<double>(x)));
  }

  template <class Team>
  static SCIFUSE_INLINE bool factorise_process(const Params& params, bool correlated, Real* scratch,
                                               Team team) {
    const Layout at(params);
    const SquareMatrix<Real> Q{scratch + at.Q, at.state_size, at.pitch()};
    if (correlated) return factorise(Q, scratch + at.temporary, false, team, [](int) {});
    bool ok = true;
    SCIFUSE_NO_UNROLL
    for (int d = team.rank(); d < Q.size; d += team.size()) {
      ok &= is_variance(Q(d, d), false);
      scratch[at.process_deviation + d] =
          params.Q.data ? root(Q(d, d)) : static_cast<Real>(params.process_scale);
    }
    return ok;
  }

  // Leaves the factor's diagonal on R's. A missing component gets a zero row and unit variance.
  template <class Team>
  static SCIFUSE_INLINE bool whiten(const Params& params, bool correlated, Real* scratch,
                                    Team team) {
    const Layout at(params);
    const int n = at.observation_size, width = at.pitch() + 1;
    const SquareMatrix<Real> R{scratch + at.R, n, n};
    const auto missing = [&](int o) { return is_nan(scratch[at.y + o]); };
    const auto entry = [&](int o, int d) -> Real& { return scratch[at.augmented(o, d)]; };

    if (!correlated) {
      bool ok = true;
      SCIFUSE_NO_UNROLL
      for (int o = team.rank(); o < n; o += team.size()) {
        const bool skip = missing(o);
        ok &= skip || !params.R.data || is_variance(R(o, o), true);
        R(o, o) = params.R.data ? root(R(o, o)) : static_cast<Real>(params.observation_scale);
        const Real precision = 1 / R(o, o);
        SCIFUSE_UNROLL
        for (int d = 0; d < width; ++d) entry(o, d) = skip ? Real(0) : entry(o, d) * precision;
      }
      return ok;
    }

    SCIFUSE_NO_UNROLL
    for (int e = team.rank(); e < n * n; e += team.size()) {
      if (missing(e / n) || missing(e % n)) R(e / n, e % n) = e / n == e % n ? 1 : 0;
    }
    SCIFUSE_NO_UNROLL
    for (int e = team.rank(); e < n * width; e += team.size()) {
      if (missing(e / width)) entry(e / width, e % width) = 0;
    }
    team.sync();
    return factorise(R, scratch + at.temporary, true, team, [&](int p) {
      SCIFUSE_NO_UNROLL
      for (int d = team.rank(); d < width; d += team.size()) entry(p, d) /= R(p, p);
      team.sync();
      SCIFUSE_NO_UNROLL
      for (int e = team.rank(); e < n * width; e += team.size()) {
        const int o = e / width, d = e % width;
        if (o != p) entry(o, d) -= R(p, o) * entry(p, d);
      }
    });
  }

  Layout at_;
  const Real* scratch_;
};

}  // namespace scifuse::smc
