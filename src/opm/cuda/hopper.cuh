// The Hopper instructions of the fused kernel: CuTe's, over plain arrays, and bulk copies.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "opm/cuda/mma.cuh"

namespace scifuse::opm::hopper {

namespace gmma = cute::SM90::GMMA;
using Barrier = cutlass::arch::ClusterTransactionBarrier;

// A matrix in 128-byte swizzled lines, eight lines to 1024 bytes. Where lines run along M or N,
// `slab_bytes` separates each 64 of those from the next.
__device__ inline uint64_t describe(uint32_t address, int slab_bytes) {
  cute::GmmaDescriptor descriptor;
  descriptor.bitfield.leading_byte_offset_ = slab_bytes >> 4;
  descriptor.bitfield.stride_byte_offset_ = 1024 >> 4;
  descriptor.bitfield.layout_type_ = static_cast<uint8_t>(gmma::LayoutType::B128);
  return descriptor.desc_ | (address & 0x3ffff) >> 4;
}

template <class Instruction, int N, class... Operands>
__device__ void issue(float (&sum)[N], bool accumulate, const Operands&... operands) {
  [&]<int... K>(std::integer_sequence<int, K...>) {
    Instruction::fma(operands..., sum[K]...,
                     accumulate ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
  }(std::make_integer_sequence<int, N>{});
}

// 64 x 256 x 16, with both operands in shared memory and lines along M and N.
template <class T>
using WideProduct =
    std::conditional_t<std::is_same_v<T, Float16>,
                       gmma::MMA_64x256x16_F32F16F16_SS<gmma::Major::MN, gmma::Major::MN>,
                       gmma::MMA_64x256x16_F32BF16BF16_SS<gmma::Major::MN, gmma::Major::MN>>;

// 64 x 128 x 16, with A in registers and B's lines along K.
template <class T>
using RegisterProduct =
    std::conditional_t<std::is_same_v<T, Float16>,
                       gmma::MMA_64x128x16_F32F16F16_RS<gmma::Major::K, gmma::Major::K>,
                       gmma::MMA_64x128x16_F32BF16BF16_RS<gmma::Major::K, gmma::Major::K>>;

// Stops the compiler from moving accesses to these registers across an asynchronous product.
template <class T, int N>
__device__ void pin(T (&registers)[N]) {
  SCIFUSE_UNROLL
  for (T& value : registers) cute::warpgroup_fence_operand(value);
}

__device__ inline void bulk_copy(void* shared, const void* global, int bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

// To the same place, and completing on the same barrier, in each of the cluster's first `blocks`.
__device__ inline void bulk_multicast(void* shared, const void* global, int bytes, Barrier& barrier,
                                      int blocks) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], "
      "[%1], %2, [%3], %4;" ::"r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(shared_address(&barrier)),
      "h"(static_cast<uint16_t>((1 << blocks) - 1))
      : "memory");
}

}  // namespace scifuse::opm::hopper
