// Prepares the built-in model for one step, so that a particle's log-density is a plain sum of
// squares of precision * (intercept + C x). If R is correlated, C and the intercept are whitened by
// the factor of its observed part. A missing component has precision zero.
#pragma once

#include "scifuse/smc/covariance.h"
#include "scifuse/smc/linear_gaussian_layout.h"
#include "scifuse/smc/model.h"

namespace scifuse::smc {

template <class Real, int Width, class Team>
class LinearGaussianPreparation {
 public:
  using Params = LinearGaussianParams;

  SCIFUSE_INLINE LinearGaussianPreparation(const Params& params, const BatchShape& batch,
                                           const Occasion& occasion, Real* scratch)
      : params_(params), batch_(batch), occasion_(occasion), at_(params), scratch_(scratch) {}

  SCIFUSE_INLINE void run(int part) const {
    if (part == Params::kMeasurement) return measurement();
    if (part == Params::kDrift) return drift();
    const bool is_A = part == Params::kTransition;
    const int first = is_A ? at_.A : at_.Q;
    fetch(is_A ? params_.A : params_.Q, at_.state_size, at_.pitch(),
          [&](int row, int column) { return first + column * at_.pitch() + row; });
    Team::await();
    if (!is_A) return process_noise();
    if constexpr (Layout::kSkipsZeros) {
      const bool coupled = has_off_diagonal(scratch_ + at_.A);
      if (Team::rank() == 0) scratch_[Layout::kCoupled] = coupled ? 1 : 0;
    }
  }

 private:
  using Layout = LinearGaussianLayout<Width>;
  // A large matrix goes in runs of a column, which lie together in the scratch.
  static constexpr int kAtOnce = Width > 0 ? 1 : 8;

  template <class Visit>
  static SCIFUSE_INLINE void for_each(int count, Visit visit) {
    SCIFUSE_NO_UNROLL
    for (int k = Team::rank(); k < count; k += Team::size()) visit(k);
  }

  static SCIFUSE_INLINE Real root(Real x) {
    if constexpr (sizeof(Real) == 4) return ::sqrtf(x);
    return static_cast<Real>(::sqrt(static_cast<double>(x)));
  }

  SCIFUSE_INLINE const Real* now(const Strided& array) const {
    return array.at<Real>(batch_, occasion_.item) + occasion_.step * array.stride[0];
  }

  // A matrix with a column for each component of the state.
  template <class Place>
  SCIFUSE_INLINE void fetch(const Strided& array, int rows, int padded_rows, Place place) const {
    const Real* from = now(array);
    const int columns = array.data ? at_.state_size : 0;
    for_each(padded_rows * at_.pitch() / kAtOnce, [&](unsigned e) {
      const int top = static_cast<int>(e / at_.pitch()) * kAtOnce,
                column = static_cast<int>(e % at_.pitch());
      Real held[kAtOnce];
      SCIFUSE_UNROLL
      for (int k = 0, row = top; k < kAtOnce; ++k, ++row) {
        Real* to = Width > 0 ? scratch_ + place(row, column) : held + k;
        if (row < rows && column < columns) {
          Team::fetch(to, from + row * array.stride[1] + column * array.stride[2]);
        } else {
          *to = 0;
        }
      }
      if constexpr (Width == 0)
        *reinterpret_cast<Vector<Real, kAtOnce>*>(scratch_ + place(top, column)) =
            bit_cast<Vector<Real, kAtOnce>>(held);
    });
  }

  SCIFUSE_INLINE void drift() const {
    for_each(at_.pitch(), [&](int d) {
      Real sum = 0;
      if (d < at_.state_size && params_.state_offset.data)
        sum = now(params_.state_offset)[d * params_.state_offset.stride[1]];
      if (d < at_.state_size && params_.input_size > 0) {
        const Real *row = now(params_.B) + d * params_.B.stride[1], *inputs = now(params_.inputs);
        SCIFUSE_NO_UNROLL
        for (int u = 0; u < params_.input_size; ++u) {
          sum = Math<Real>::mul_add(row[u * params_.B.stride[2]],
                                    inputs[u * params_.inputs.stride[1]], sum);
        }
      }
      scratch_[at_.drift + d] = sum;
    });
  }

  SCIFUSE_INLINE bool has_off_diagonal(const Real* matrix) const {
    bool found = false;
    for_each(at_.pitch() * at_.pitch() / kAtOnce, [&](unsigned first) {
      const auto& entries = reinterpret_cast<const Vector<Real, kAtOnce>*>(matrix)[first];
      SCIFUSE_UNROLL
      for (unsigned k = 0; k < kAtOnce; ++k)
        found |= (entries.element[k] != 0) & ((first * kAtOnce + k) % (at_.pitch() + 1) != 0);
    });
    return Team::any(found);
  }

  SCIFUSE_INLINE void process_noise() const {
    const SquareMatrix<Real> Q{scratch_ + at_.Q, at_.state_size, at_.pitch()};
    const bool correlated = params_.Q.data && has_off_diagonal(Q.data);
    bool failed = false;
    for_each(Q.pitch, [&](int d) {
      failed |= !is_variance(Q(d, d), false);
      const auto scale = static_cast<Real>(d < Q.size ? params_.process_scale : 0);
      scratch_[at_.deviation + d] = params_.Q.data ? root(Q(d, d)) : scale;
    });
    failed = Team::any(failed) ||
             (correlated && !factorise_process(Q, scratch_ + at_.process_temporary));
    if (Team::rank() > 0) return;
    scratch_[Layout::kProcessCorrelated] = correlated ? 1 : 0;
    scratch_[Layout::kProcessFailure] = failed ? quiet_nan<Real>() : Real(0);
  }

  static SCIFUSE_COLD bool factorise_process(SquareMatrix<Real> Q, Real* temporary) {
    return factorise(Q, temporary, false, Team{}, [](int) {});
  }

  SCIFUSE_INLINE bool is_missing(int o) const { return is_nan(scratch_[at_.y + o]); }

  SCIFUSE_INLINE Real intercept(int o) const {
    const Real offset = params_.observation_offset.data ? scratch_[at_.offset + o] : 0;
    return is_missing(o) ? 0 : offset - scratch_[at_.y + o];
  }

  SCIFUSE_INLINE void measurement() const {
    const int n = at_.observation_size;
    const Strided &y = params_.observation, &offset = params_.observation_offset;
    for_each(n, [&](int o) {
      const Real* from = now(y) + o * y.stride[1];
      Team::fetch(scratch_ + at_.y + o, from);
      Team::prefetch(from + 4 * y.stride[0]);
      if (offset.data) Team::fetch(scratch_ + at_.offset + o, now(offset) + o * offset.stride[1]);
    });
    bool renew = occasion_.fresh || params_.sensor_varies, correlated = false;
    if (!renew) {
      Team::await();
      correlated = scratch_[Layout::kSensorCorrelated] != 0;
      if (correlated) {
        for_each(n, [&](int o) { renew |= is_missing(o) != (scratch_[at_.precision(o)] == 0); });
        renew = Team::any(renew);
      }
    }
    if (renew) correlated = sensor();

    for_each(at_.padded_observation, [&](int o) {
      Real value = 0, precision = 0;
      if (o < n && !is_missing(o)) {
        value = correlated ? whitened_intercept(o) : intercept(o);
        precision = scratch_[at_.inverse_root + o];
        if (correlated && !is_nan(precision)) precision = 1;
      }
      scratch_[at_.intercept(o)] = value;
      scratch_[at_.precision(o)] = precision;
    });
  }

  SCIFUSE_INLINE Real whitened_intercept(int o) const {
    const int n = at_.observation_size;
    Real sum = 0;
    SCIFUSE_NO_UNROLL
    for (int k = 0; k < n; ++k)
      sum = Math<Real>::mul_add(scratch_[at_.whitener + o * n + k], intercept(k), sum);
    return sum;
  }

  // Returns whether R is correlated. If it is no covariance, the inverse roots are NaN.
  SCIFUSE_INLINE bool sensor() const {
    const int n = at_.observation_size;
    const SquareMatrix<Real> R{scratch_ + at_.R, n, n};
    const Strided& given = params_.R;
    const auto for_each_entry = [&](auto visit) {
      if constexpr (Width == 0) return for_each(n * n, [&](int e) { visit(e / n, e % n); });
      for_each(n, [&](int column) {
        SCIFUSE_NO_UNROLL
        for (int row = 0; row < n; ++row) visit(row, column);
      });
    };
    if (given.data) {
      const Real* from = now(given);
      for_each_entry([&](int row, int column) {
        Team::fetch(&R(row, column), from + row * given.stride[1] + column * given.stride[2]);
      });
    }
    fetch(params_.C, n, at_.padded_observation, [&](int o, int d) { return at_.C(o, d); });
    Team::await();

    bool correlated = false;
    if (given.data) {
      for_each_entry(
          [&](int row, int column) { correlated |= row != column && R(row, column) != 0; });
      correlated = Team::any(correlated);
    }
    const bool valid = !correlated || whiten(params_, scratch_);
    for_each(n, [&](int o) {
      auto inverse = static_cast<Real>(params_.observation_precision);
      if (given.data) {
        inverse = valid && is_variance(R(o, o), true) ? 1 / (correlated ? R(o, o) : root(R(o, o)))
                                                      : quiet_nan<Real>();
      }
      scratch_[at_.inverse_root + o] = inverse;
    });
    if (Team::rank() == 0) scratch_[Layout::kSensorCorrelated] = correlated ? 1 : 0;
    return correlated;
  }

  // Eliminates in [C | I] as R is factorised. A missing component is first cut loose from the rest.
  static SCIFUSE_COLD bool whiten(const Params& params, Real* scratch) {
    const Layout at(params);
    const int n = at.observation_size, width = at.state_size + n;
    const SquareMatrix<Real> R{scratch + at.R, n, n};
    const auto entry = [&](int o, int k) -> Real& {
      return scratch[k < n ? at.whitener + o * n + k : at.C(o, k - n)];
    };
    for_each(n * n, [&](int e) {
      const int row = e / n, column = e % n;
      entry(row, column) = row == column ? 1 : 0;
      if (is_nan(scratch[at.y + row]) || is_nan(scratch[at.y + column]))
        R(row, column) = entry(row, column);
    });
    Team::sync();
    return factorise(R, scratch + at.sensor_temporary, true, Team{}, [&](int p) {
      for_each(width, [&](int k) { entry(p, k) /= R(p, p); });
      Team::sync();
      for_each(n * width, [&](int e) {
        const int o = e / width, k = e % width;
        if (o != p) entry(o, k) -= R(p, o) * entry(p, k);
      });
    });
  }

  const Params& params_;
  const BatchShape& batch_;
  Occasion occasion_;
  Layout at_;
  Real* scratch_;
};

}  // namespace scifuse::smc
