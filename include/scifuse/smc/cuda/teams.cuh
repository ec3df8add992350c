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

// Tells the compiler that the whole warp shares x, which can then stay out of each thread's own
// registers.
__device__ inline uint32_t uniform(uint32_t x) { return __reduce_or_sync(kFullWarp, x); }

// Otherwise the compiler derives the address anew at each use, or spills it.
template <class T>
__device__ T* uniform_shared(T* shared) {
  return static_cast<T*>(__cvta_shared_to_generic(uniform(shared_address(shared))));
}

__device__ inline double from_lane(double x, int lane) { return __shfl_sync(kFullWarp, x, lane); }
__device__ inline Limbs from_lane(const Limbs& x, int lane) {
  return {from_lane(x.high, lane), from_lane(x.low, lane)};
}

// As a factor it takes one instruction to choose, where a choice of doubles takes two.
__device__ inline double one_if(bool holds) { return __hiloint2double(holds ? 0x3ff00000 : 0, 0); }

// The sums before and through each lane, by three small matrix products, which take far fewer
// instructions and cycles than five rounds of shuffles. Lane l is entry (l / 4, l % 4) of a left
// factor and (l % 4, l / 4) of a right one, and receives entries 2 l and 2 l + 1 of the product.
__device__ inline Vector<double, 2> warp_sums(double x) {
  const auto multiply_add = [](double a, double b, Vector<double, 2> c) {
    asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+d"(c.element[0]), "+d"(c.element[1])
                 : "d"(a), "d"(b));
    return c;
  };
  const int row = lane_index() / 4, column = lane_index() % 4 * 2;
  const double first = one_if(column < row), second = one_if(column + 1 < row);
  const auto rows = multiply_add(1, x, {}), within_row = multiply_add(x, first, {});
  return multiply_add(fma(rows.element[1], second, rows.element[0] * first), 1, within_row);
}

// Inclusive.
__device__ inline double warp_scan(double x) { return warp_sums(x).element[1]; }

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
