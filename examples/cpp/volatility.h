#pragma once

#include <scifuse/smc/struct_model.h>

namespace fn = scifuse::smc::fn;

// Returns whose log-variance is a stationary autoregression about mu.
struct Volatility {
  using Real = float;
  static constexpr int kStateSize = 1, kObservationSize = 1;
  Real mu, rho, sigma;

  template <class V>
  SCIFUSE_METHOD void initial(V* x, auto& rng) const {
    x[0] = mu + sigma / fn::sqrt(1 - rho * rho) * rng.normal();
  }

  template <class V>
  SCIFUSE_METHOD void transition(V* x, const auto& /*now*/, auto& rng) const {
    x[0] = mu + rho * (x[0] - mu) + sigma * rng.normal();
  }

  template <class V>
  SCIFUSE_METHOD V log_likelihood(const V* x, const auto& now) const {
    return -0.5F * (x[0] + now.y[0] * now.y[0] * fn::exp(-x[0])) - Real(fn::kLogRootTwoPi);
  }
};
