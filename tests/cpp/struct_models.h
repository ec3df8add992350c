// Models whose answers are known, and which between them use all that a struct may.
#pragma once

#include "scifuse/smc/struct_model.h"

namespace models {

namespace fn = scifuse::smc::fn;

// Independent random walks that are pushed by the input, and whose sum is observed. The proposal
// draws twice as widely as the transition.
template <class T, int D, bool Guided>
struct Walks {
  using Real = T;
  static constexpr int kStateSize = D, kObservationSize = 1, kInputSize = 1;
  static constexpr bool kGuided = Guided, kStartsBeforeData = Guided;
  Real spread;

  template <class V>
  SCIFUSE_METHOD V move(V* x, Real push, Real scale, auto& rng) const {
    V z[D], squares(0);
    rng.normals(z);
    for (int d = 0; d < D; ++d) {
      x[d] += push + scale * z[d];
      squares += z[d] * z[d];
    }
    return squares;
  }

  template <class V>
  SCIFUSE_METHOD void initial(V* x, auto& rng) const {
    for (int d = 0; d < D; ++d) x[d] = V(0);
    move(x, 0, spread, rng);
  }

  template <class V>
  SCIFUSE_METHOD void transition(V* x, const auto& now, auto& rng) const {
    move(x, now.u[0], spread, rng);
  }

  template <class V>
  SCIFUSE_METHOD V proposal(V* x, const auto& now, auto& rng) const {
    return D * Real(scifuse::smc::kLn2) - Real(1.5) * move(x, now.u[0], 2 * spread, rng);
  }

  template <class V>
  SCIFUSE_METHOD V log_likelihood(const V* x, const auto& now) const {
    V error(now.y[0]);
    for (int d = 0; d < D; ++d) error -= x[d];
    return Real(-0.5) * error * error - Real(fn::kLogRootTwoPi);
  }
};

// Each step draws afresh from every sampler. Its members have several types, and one is derived.
struct Draws {
  using Real = double;
  static constexpr int kStateSize = 6, kObservationSize = 2;
  static constexpr bool kHeavy = true;
  int trials;
  const double* table;  // [trials + 1]
  double rate;

  SCIFUSE_METHOD void prepare(const auto& now) { rate *= now.t + 1; }

  template <class V>
  SCIFUSE_METHOD void initial(V* x, auto& rng) const {
    x[0] = rng.poisson(rate);
    x[1] = rng.binomial(trials, 0.25);
    x[2] = rng.gamma(3);
    x[3] = fn::cos(rng.von_mises(2));
    x[4] = rng.uniform() * rng.uniform();
    x[5] = fn::each_lane([&](double k) { return table[static_cast<int>(k)]; }, x[1]);
  }

  template <class V>
  SCIFUSE_METHOD void transition(V* x, const auto&, auto& rng) const {
    initial(x, rng);
  }

  template <class V>
  SCIFUSE_METHOD V log_likelihood(const V*, const auto& now) const {
    return V(now.y[0] - 2 * now.y[1]);
  }
};

// Its observation is too long for a GPU's shared memory.
struct Scan {
  using Real = float;
  static constexpr int kStateSize = 1, kObservationSize = 1 << 15;

  SCIFUSE_METHOD void initial(auto* x, auto&) const { x[0] = 2; }
  SCIFUSE_METHOD void transition(auto*, const auto&, auto&) const {}
  SCIFUSE_METHOD auto log_likelihood(const auto* x, const auto& now) const {
    return x[0] * now.y[kObservationSize - 1];
  }
};

using Guided = Walks<float, 3, true>;
using Wide = Walks<float, 17, false>;

}  // namespace models
