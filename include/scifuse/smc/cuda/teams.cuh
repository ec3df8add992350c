// A warp and a block as teams (team.h).
#pragma once

#include "scifuse/device.cuh"
#include "scifuse/smc/weights.h"

namespace scifuse::smc::cuda {

// No value may be NaN. Flipping a negative number's magnitude makes floating numbers order like
// integers, and undoes itself.
__device__ inline float warp_max(float x) {
  const auto ordered = [](int bits) { return bits ^ ((bits >> 31) & 0x7fffffff); };
  return __int_as_float(ordered(__reduce_max_sync(kFullWarp, ordered(__float_as_int(x)))));
}

__device__ inline double warp_max(double x) {
  const int flip = __double2hiint(x) >> 31, high = __double2hiint(x) ^ (flip & 0x7fffffff);
  const int top = __reduce_max_sync(kFullWarp, high), unflip = top >> 31;
  const unsigned low = high == top ? __double2loint(x) ^ flip : 0;
  return __hiloint2double(top ^ (unflip & 0x7fffffff),
                          static_cast<int>(__reduce_max_sync(kFullWarp, low)) ^ unflip);
}

template <class T>
__device__ T warp_sum(T x) {
  SCIFUSE_UNROLL
  for (int step = 16; step > 0; step /= 2) x += __shfl_xor_sync(kFullWarp, x, step);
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
    // A factor of 0 or 1 takes one instruction to choose, where a choice of doubles takes two.
    x = fma(__shfl_up_sync(kFullWarp, x, step),
            __hiloint2double(lane_index() >= step ? 0x3ff00000 : 0, 0), x);
  }
  return x;
}

__device__ inline Limbs warp_scan(const Limbs& x) { return {warp_scan(x.high), warp_scan(x.low)}; }

// It fetches into shared memory.
struct WarpTeam {
  static constexpr bool kSmallSums = true;

  static __device__ int rank() { return lane_index(); }
  static __device__ int size() { return 32; }
  static __device__ void sync() { __syncwarp(); }
  static __device__ bool any(bool vote) {
    __syncwarp();
    return __any_sync(kFullWarp, vote);
  }
  static __device__ double max(double x) { return warp_max(x); }

  template <class T>
  static __device__ Scanned<T> scan(const T& x) {
    const T through = warp_scan(x);
    return {through, from_lane(through, 31)};
  }
  static __device__ double from(double x, int member) { return from_lane(x, member); }

  template <class T>
  static __device__ void fetch(T* to, const T* from) {
    copy_async<sizeof(T)>(to, from);
  }
  static __device__ void await() {
    await_copies();
    __syncwarp();
  }
  static __device__ void prefetch(const void* global) { prefetch_to_l1(global); }
};

struct BlockTeam {
  static constexpr bool kSmallSums = false;

  static __device__ int rank() { return static_cast<int>(threadIdx.x); }
  static __device__ int size() { return static_cast<int>(blockDim.x); }
  static __device__ void sync() { __syncthreads(); }
  static __device__ bool any(bool vote) { return __syncthreads_or(vote) != 0; }
  static __device__ double max(double x) {
    return warp_max(exchange(warp_max(x), -infinity<double>()));
  }

  template <class T>
  static __device__ Scanned<T> scan(const T& x) {
    const T in_warp = warp_scan(x), through = warp_scan(exchange(in_warp, T{}));
    const T before = from_lane(through, larger(warp_index() - 1, 0));
    return {warp_index() > 0 ? before + in_warp : in_warp, from_lane(through, 31)};
  }

  template <class T>
  static __device__ void fetch(T* to, const T* from) {
    *to = *from;
  }
  static __device__ void await() { __syncthreads(); }
  static __device__ void prefetch(const void*) {}

 private:
  // Lane w receives what the last lane of warp w brought.
  template <class T>
  static __device__ T exchange(const T& x, const T& absent) {
    __shared__ __align__(
        16) unsigned char storage[32 * sizeof(T)];  // shared memory runs no constructors
    T* const values = reinterpret_cast<T*>(storage);
    if (lane_index() == 31) values[warp_index()] = x;
    __syncthreads();
    const T received = lane_index() < warp_count() ? values[lane_index()] : absent;
    __syncthreads();
    return received;
  }
};

}  // namespace scifuse::smc::cuda
