// Scales a pair's channels, adds the bias and the residual, and writes them to the result.
#pragma once

#include "opm/cuda/mma.cuh"
#include "opm/problem.h"

namespace scifuse::opm {

// The card's quick division is near enough for a 16-bit result.
template <class T>
__device__ PairFactors<Accumulator<T>> factors_of(const Problem& p, Accumulator<T> count) {
  if constexpr (sizeof(T) == 2) {
    float scale = p.normalise.divisor(count);
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(scale));
    return p.normalise.with_scale(scale);
  } else {
    return p.normalise(count);
  }
}

// The same for a pair's gradient.
template <class T>
__device__ PairFactors<Accumulator<T>> gradient_factors(const Problem& p, Accumulator<T> count) {
  auto factors = factors_of<T>(p, count);
  // A pair that shares no row passes nothing back, but a large scale could overflow on the way.
  if (std::is_same_v<T, Float16> && count == 0 && factors.scale > 1) factors.scale = 0;
  return factors;
}

template <class Real, int N>
__device__ Vector<Real, N> finish_channels(Vector<Real, N> products, const Vector<Real, N>& bias,
                                           const PairFactors<Real>& factors) {
  SCIFUSE_UNROLL
  for (int k = 0; k < N; ++k)
    products.element[k] = products.element[k] * factors.scale + bias.element[k] * factors.bias;
  return products;
}

// Calls body.template operator()<Out>() with the result's type, which is T or float32.
template <class T, class Body>
__device__ void with_result_type(const Problem& p, const Body& body) {
  if constexpr (sizeof(T) == 2) {
    if (p.result_type == DType::float32) return body.template operator()<float>();
  }
  body.template operator()<T>();
}

// Channels `first` to `first + N - 1` of a row of `size`, as far as they exist.
template <class T, int N>
__device__ void store_channels(T* row, int size, int first, const Vector<T, N>& channels) {
  if (size % N == 0) {
    if (first < size) store_vector(row, first, channels);
    return;
  }
  SCIFUSE_UNROLL
  for (int k = 0; k < N; ++k) {
    if (first + k < size) row[first + k] = channels.element[k];
  }
}

// `pair` is the offset of the pair's first channel. `Whole` promises that N divides their number.
template <class Out, bool Whole = false, class Real, int N>
__device__ void add_residual(const Problem& p, int64_t pair, int first, Vector<Real, N>& channels) {
  const Out* row = static_cast<const Out*>(p.residual) + pair;
  if (Whole || p.pair_channels % N == 0) {
    const auto given = widen(load_vector<Out, N>(row, smaller(first, p.pair_channels - N)));
    SCIFUSE_UNROLL
    for (int k = 0; k < N; ++k) channels.element[k] += given.element[k];
  } else {
    SCIFUSE_UNROLL
    for (int k = 0; k < N; ++k) {
      if (first + k < p.pair_channels) channels.element[k] += convert<Real>(row[first + k]);
    }
  }
}

template <class T, class Real, int N>
__device__ void write_channels(const Problem& p, int64_t pair, int first,
                               Vector<Real, N> channels) {
  with_result_type<T>(p, [&]<class Out>() {
    if (p.residual) add_residual<Out>(p, pair, first, channels);
    store_channels(static_cast<Out*>(p.result) + pair, p.pair_channels, first,
                   round_to<Out>(channels));
  });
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

// To L2: the residual's sector that holds this element.
__device__ inline void prefetch_residual(const Problem& p, int64_t element) {
  prefetch_to_l2(static_cast<const char*>(p.residual) + element * size_of(p.result_type));
}

}  // namespace scifuse::opm
