// Factorises a covariance that may be singular, and finds out whether it is one.
#pragma once

#include "scifuse/smc/team.h"

namespace scifuse::smc {

template <class Real>
struct SquareMatrix {
  Real* data;
  int size;
  int pitch;

  SCIFUSE_INLINE Real& operator()(int row, int column) const { return data[row * pitch + column]; }
};

template <class Real>
SCIFUSE_INLINE bool is_variance(Real x, bool definite) {
  return x < infinity<Real>() && (definite ? x > 0 : x >= 0);
}

// The next variable to eliminate, or -1 if what remains is rounding error. Variables go in order,
// which gives Cholesky's factor, unless one has so little variance left that dividing by it would
// amplify that error. `deviation` is positive for the variables that remain.
template <class Real>
SCIFUSE_INLINE int choose_pivot(const SquareMatrix<Real>& m, const Real* deviation) {
  constexpr auto kEpsilon = static_cast<Real>(sizeof(Real) == 4 ? 0x1p-23 : 0x1p-52);
  int pivot = -1;
  Real to_beat = kEpsilon * static_cast<Real>(m.size);
  SCIFUSE_NO_UNROLL
  for (int k = 0; k < m.size; ++k) {
    const Real variance = deviation[k] * deviation[k];
    if (deviation[k] > 0 && m(k, k) > to_beat * variance) {
      pivot = k;
      to_beat = 16 * m(k, k) / variance;
    }
  }
  return pivot;
}

// Takes the outer product of row p from each row that `remains`.
template <class Real, class Team, class Remains>
SCIFUSE_INLINE void eliminate(const SquareMatrix<Real>& m, int p, Team team, Remains remains) {
  const int n = m.size;
  SCIFUSE_NO_UNROLL
  for (int e = team.rank(); e < n * n; e += team.size()) {
    const int row = e / n, column = e % n;
    if (remains(row)) m(row, column) -= m(p, row) * m(p, column);
  }
}

// One thread goes by rows, which vectorises and can skip the zeros.
template <class Real, class Remains>
SCIFUSE_INLINE void eliminate(const SquareMatrix<Real>& m, int p, SoloTeam, Remains remains) {
  for (int row = 0; row < m.size; ++row) {
    const Real factor = m(p, row);
    if (factor == 0 || !remains(row)) continue;
    for (int column = 0; column < m.size; ++column) m(row, column) -= factor * m(p, column);
  }
}

// Overwrites `m` with F, where F' F = m, and returns whether `m` was a covariance. `deviation` is
// scratch of m.size. eliminated(p) runs once row p of F is final; that row is zero at the variables
// eliminated before it.
template <class Real, class Team, class Callback>
SCIFUSE_INLINE bool factorise(const SquareMatrix<Real>& m, Real* deviation, bool definite,
                              Team team, Callback&& eliminated) {
  // As a correlation. The float64 bound admits matrices that were computed in float32.
  constexpr auto kTolerance = static_cast<Real>(sizeof(Real) == 4 ? 1e-4 : 1e-5);
  constexpr Real kDone = -1;
  const int n = m.size;
  const auto negligible = [&](Real x, int row, int column) {
    return larger(x, -x) <= kTolerance * deviation[row] * deviation[column];
  };

  bool bad = false;
  SCIFUSE_NO_UNROLL
  for (int k = team.rank(); k < n; k += team.size()) {
    bad |= !is_variance(m(k, k), definite);
    deviation[k] = static_cast<Real>(::sqrt(static_cast<double>(m(k, k))));
  }
  team.sync();
  SCIFUSE_NO_UNROLL
  for (int e = team.rank(); e < n * n; e += team.size()) {
    bad |= !negligible(m(e / n, e % n) - m(e % n, e / n), e / n, e % n);
  }
  if (team.any(bad)) return false;

  SCIFUSE_NO_UNROLL
  for (int p = choose_pivot(m, deviation); p >= 0; p = choose_pivot(m, deviation)) {
    const auto root = static_cast<Real>(::sqrt(static_cast<double>(m(p, p))));
    team.sync();
    SCIFUSE_NO_UNROLL
    for (int k = team.rank(); k < n; k += team.size()) {
      m(p, k) = deviation[k] == kDone ? Real(0) : m(p, k) / root;
      if (k == p) deviation[k] = kDone;
    }
    team.sync();
    eliminate(m, p, team, [&](int row) { return deviation[row] != kDone; });
    eliminated(p);
    team.sync();
  }

  team.sync();
  SCIFUSE_NO_UNROLL
  for (int e = team.rank(); e < n * n; e += team.size()) {
    const int row = e / n, column = e % n;
    if (deviation[row] == kDone) continue;
    bad |= definite || (deviation[column] != kDone && !negligible(m(row, column), row, column));
    m(row, column) = 0;
  }
  return !team.any(bad);
}

}  // namespace scifuse::smc
