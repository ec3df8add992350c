// Scales a pair's channels, adds the bias, and writes them to the result.
#pragma once

#include "opm/cuda/mma.cuh"
#include "opm/problem.h"

namespace scifuse::opm {

// Channels `first` to `first + N - 1` of the pair at `pair`, as far as they exist. `Whole` promises
// that they do, and are aligned.
template <bool Whole = false, class T, class Real, int N>
__device__ void write_channels(const Problem& p, T* pair, int first, Vector<Real, N> products,
                               const Vector<Real, N>& bias, const PairFactors<Real>& factors) {
  SCIFUSE_UNROLL
  for (int k = 0; k < N; ++k) {
    products.element[k] = products.element[k] * factors.scale + bias.element[k] * factors.bias;
  }
  const Vector<T, N> rounded = round_to<T>(products);
  if (Whole || p.pair_channels % N == 0) {
    if (Whole || first < p.pair_channels) store_vector(pair, first, rounded);
  } else {
    SCIFUSE_UNROLL
    for (int k = 0; k < N; ++k) {
      if (first + k < p.pair_channels) pair[first + k] = rounded.element[k];
    }
  }
}

template <class T, int N>
__device__ Vector<Accumulator<T>, N> load_out_bias(const Problem& p, int first) {
  return load_bias<T, N>(p.weights.out_bias, smaller(first, p.padded_pair_channels - N));
}

}  // namespace scifuse::opm
