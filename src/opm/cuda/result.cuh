// Scales a pair's channels, adds the bias, and writes them to the result.
#pragma once

#include "opm/cuda/mma.cuh"
#include "opm/problem.h"

namespace scifuse::opm {

template <class T, class Real, int N>
__device__ Vector<T, N> finish_channels(Vector<Real, N> products, const Vector<Real, N>& bias,
                                        const PairFactors<Real>& factors) {
  SCIFUSE_UNROLL
  for (int k = 0; k < N; ++k)
    products.element[k] = products.element[k] * factors.scale + bias.element[k] * factors.bias;
  return round_to<T>(products);
}

// Channels `first` to `first + N - 1` of the pair at `pair`, as far as they exist.
template <class T, int N>
__device__ void store_channels(const Problem& p, T* pair, int first, const Vector<T, N>& channels) {
  if (p.pair_channels % N == 0) {
    if (first < p.pair_channels) store_vector(pair, first, channels);
    return;
  }
  SCIFUSE_UNROLL
  for (int k = 0; k < N; ++k) {
    if (first + k < p.pair_channels) pair[first + k] = channels.element[k];
  }
}

template <class T, class Real, int N>
__device__ void write_channels(const Problem& p, T* pair, int first,
                               const Vector<Real, N>& products, const Vector<Real, N>& bias,
                               const PairFactors<Real>& factors) {
  store_channels(p, pair, first, finish_channels<T>(products, bias, factors));
}

// By a whole warp, whose quads have rows `pitch` apart. A lane brings 16 bytes for `to`, and 16 for
// 64 bytes on. Neighbouring quads trade halves, since L2 takes whole lines much faster than half
// ones.
template <class T, int N>
__device__ void store_lines(T* to, int64_t pitch, const Vector<T, N>& low,
                            const Vector<T, N>& high) {
  const bool odd = quad_index() % 2 != 0;
  const uint4 first = reinterpret_cast<const uint4&>(low),
              second = reinterpret_cast<const uint4&>(high);
  const auto trade = [](unsigned word) { return __shfl_xor_sync(kFullWarp, word, 4); };
  const uint4 given = odd ? first : second,
              taken{trade(given.x), trade(given.y), trade(given.z), trade(given.w)};
  if (odd) to += 4 * N - pitch;
  __stwb(reinterpret_cast<uint4*>(to), odd ? taken : first);
  __stwb(reinterpret_cast<uint4*>(to + pitch), odd ? second : taken);
}

template <class T, int N>
__device__ Vector<Accumulator<T>, N> load_out_bias(const Problem& p, int first) {
  return load_bias<T, N>(p.weights.out_bias, smaller(first, p.padded_pair_channels - N));
}

}  // namespace scifuse::opm
