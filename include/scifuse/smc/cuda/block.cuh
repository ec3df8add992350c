// Reductions and scans over a warp and over a block of up to 32 warps.
#pragma once

#include "scifuse/device.cuh"
#include "scifuse/smc/resampling.h"

namespace scifuse::smc::cuda {

struct BlockTeam {
  static __device__ int rank() { return static_cast<int>(threadIdx.x); }
  static __device__ int size() { return static_cast<int>(blockDim.x); }
  static __device__ void sync() { __syncthreads(); }
  static __device__ bool any(bool vote) { return __syncthreads_or(vote) != 0; }
};

// No value may be NaN.
__device__ inline float warp_max(float x) {
  // Flipping a negative number's magnitude makes floats order like integers, and undoes itself.
  const auto ordered = [](int bits) { return bits ^ ((bits >> 31) & 0x7fffffff); };
  return __int_as_float(ordered(__reduce_max_sync(kFullWarp, ordered(__float_as_int(x)))));
}

__device__ inline double warp_max(double x) {
  SCIFUSE_UNROLL
  for (int step = 16; step > 0; step /= 2) x = larger(x, __shfl_xor_sync(kFullWarp, x, step));
  return x;
}

__device__ inline double from_lane(double x, int lane) { return __shfl_sync(kFullWarp, x, lane); }
__device__ inline Limbs from_lane(const Limbs& x, int lane) {
  return {from_lane(x.high, lane), from_lane(x.low, lane)};
}

// Inclusive, over the first `Lanes` lanes.
template <int Lanes = 32>
__device__ double warp_scan(double x) {
  SCIFUSE_UNROLL
  for (int step = 1; step < Lanes; step *= 2) {
    const double before = __shfl_up_sync(kFullWarp, x, step);
    if (lane_index() >= step) x += before;
  }
  return x;
}

template <int Lanes = 32>
__device__ Limbs warp_scan(const Limbs& x) {
  return {warp_scan<Lanes>(x.high), warp_scan<Lanes>(x.low)};
}

// Collectives come in two halves, so that several can share one barrier: every thread calls
// offer(), then the block synchronises, then any whole warp may read the result.
template <class T, int Warps>
struct BlockMax {
  T partial[Warps];

  __device__ void offer(T x) {
    x = warp_max(x);
    if (lane_index() == 0) partial[warp_index()] = x;
  }
  __device__ T result() const { return warp_max(partial[smaller(lane_index(), warp_count() - 1)]); }
};

template <class T>
struct Scanned {
  T through;  // the sum up to and including this thread
  T total;
};

template <class T, int Warps>
struct BlockScan {
  alignas(T) unsigned char storage[Warps * sizeof(T)];  // shared memory runs no constructors

  __device__ T offer(const T& x) {
    const T in_warp = warp_scan(x);
    if (lane_index() == 31) reinterpret_cast<T*>(storage)[warp_index()] = in_warp;
    return in_warp;
  }
  __device__ Scanned<T> result(const T& in_warp) const {
    const T* partial = reinterpret_cast<const T*>(storage);
    const T mine = lane_index() < warp_count() ? partial[lane_index()] : T{};
    const T through = warp_scan<Warps>(mine);
    return {from_lane(through - mine, warp_index()) + in_warp, from_lane(through, Warps - 1)};
  }
};

}  // namespace scifuse::smc::cuda
