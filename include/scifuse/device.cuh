// What the kernels of both operators use.
#pragma once

#include "scifuse/portable.h"

namespace scifuse {

inline constexpr unsigned kFullWarp = 0xffffffff;

__device__ inline int lane_index() { return static_cast<int>(threadIdx.x % 32); }
__device__ inline int warp_index() { return static_cast<int>(threadIdx.x / 32); }
__device__ inline int warp_count() { return static_cast<int>(blockDim.x / 32); }

// Passing through a shuffle tells the compiler that the whole warp shares it, so that branches on
// it need no reconvergence and what follows from it can use the warp's own registers.
__device__ inline int uniform_warp_index() { return __shfl_sync(kFullWarp, warp_index(), 0); }

// What follows from x is then computed where it is used. The compiler would otherwise compute it
// once, perhaps before a long loop, and spill it.
template <class T>
__device__ T afresh(T x) {
  auto words = bit_cast<Vector<uint32_t, sizeof(T) / 4>>(x);
  SCIFUSE_UNROLL
  for (uint32_t& word : words.element) asm volatile("" : "+r"(word));
  return bit_cast<T>(words);
}

// Over each run of `lanes` lanes, a power of two. Runs padded with what is neutral give the same
// bits.
template <class T, class Combine>
__device__ T reduce_lanes(T x, int lanes, Combine combine) {
  SCIFUSE_UNROLL
  for (int step = 16; step > 0; step /= 2) {
    if (step < lanes) x = combine(x, __shfl_xor_sync(kFullWarp, x, step));
  }
  return x;
}

template <class T>
__device__ T warp_sum(T x, int lanes = 32) {
  return reduce_lanes(x, lanes, [](T a, T b) { return a + b; });
}

// Takes a block's index apart, the fastest-moving coordinate first.
struct Digits {
  unsigned rest;

  __device__ int take(unsigned count) {
    const unsigned digit = rest % count;
    rest /= count;
    return static_cast<int>(digit);
  }
};

// Waits until the kernel before this one in the stream has finished, then lets the next be set up.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Has every `Stride`-th word of it read or computed by here, rather than where they are first used.
template <int Stride = 1, class T>
__device__ void settle(const T& value) {
  uint32_t mixed = 0;
  SCIFUSE_UNROLL
  for (unsigned k = 0; k < sizeof value / 4; k += Stride)
    mixed ^= reinterpret_cast<const uint32_t*>(&value)[k];
  if (mixed == 1) __nanosleep(1);  // or the compiler would drop the reads
}

// Brings a kernel's argument into the constant cache. Before await_previous_kernel() that is free,
// while after it each line's miss would add to the kernel's latency.
template <class Argument>
__device__ void prefetch_argument(const Argument& argument) {
  settle<16>(argument);
}

__device__ inline uint32_t shared_address(const void* shared) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
}

// Left to itself, the compiler splits many of these into a store for each element, and those of
// neighbouring threads then meet in a bank.
template <class T, int N>
__device__ void store_shared(T* to, const Vector<T, N>& values) {
  if constexpr (sizeof(values) == 16) {
    const auto words = bit_cast<Vector<uint32_t, 4>>(values);
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(to)),
                 "r"(words.element[0]), "r"(words.element[1]), "r"(words.element[2]),
                 "r"(words.element[3])
                 : "memory");
  } else {
    *reinterpret_cast<Vector<T, N>*>(to) = values;
  }
}

// `Bytes` is 4, 8 or 16; zeros are written unless `read`. It is complete after await_copies().
template <int Bytes>
__device__ void copy_async(void* shared, const void* global, bool read = true) {
  // Through L1, or a gather of one heavy particle would send every read to the same line of L2.
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(shared)),
               "l"(global), "n"(Bytes), "r"(read ? Bytes : 0));
}

__device__ inline void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Copies can also be committed in groups, and awaited until only the last `Pending` groups remain.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;"); }
template <int Pending>
__device__ void await_commits() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

__device__ inline void prefetch_to_l1(const void* global) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(global));
}

__device__ inline void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// By a whole warp, to L2.
__device__ inline void prefetch_range(const void* global, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  if (lane_index() == 0 && is_aligned(global, 16) && bytes >= 16) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes & ~15U));
  }
#else
  for (unsigned k = 64 * lane_index(); k < bytes; k += 64 * 32)
    prefetch_to_l2(static_cast<const char*>(global) + k);
#endif
}

}  // namespace scifuse
