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
#include "runtime/tensor_map.h"

namespace scifuse::opm::hopper {

namespace gmma = cute::SM90::GMMA;
using Barrier = cutlass::arch::ClusterTransactionBarrier;

// An address in shared memory, in the 16-byte units of a descriptor.
class Place {
 public:
  Place() = default;
  // The shuffle tells the compiler that the warp shares it.
  __device__ explicit Place(const void* shared)
      : units_(__shfl_sync(kFullWarp, (shared_address(shared) & 0x3ffff) >> 4, 0)) {}

  __device__ Place operator+(unsigned bytes) const {
    Place moved = *this;
    moved.units_ += bytes / 16;
    return moved;
  }

  __device__ uint64_t with(const cute::GmmaDescriptor& form) const {
    return uint64_t{form.reg32_[1]} << 32 | (form.reg32_[0] + units_);
  }

 private:
  uint32_t units_;
};

// A matrix in 128-byte swizzled lines, eight lines to 1024 bytes. Where lines run along M or N,
// `slab_bytes` separates each 64 of those from the next.
__device__ inline uint64_t describe(Place place, int slab_bytes) {
  cute::GmmaDescriptor descriptor;
  descriptor.bitfield.leading_byte_offset_ = slab_bytes >> 4;
  descriptor.bitfield.stride_byte_offset_ = 1024 >> 4;
  descriptor.bitfield.layout_type_ = static_cast<uint8_t>(gmma::LayoutType::B128);
  return place.with(descriptor);
}

// A matrix in 64-byte swizzled lines along K, eight lines to 512 bytes.
__device__ inline uint64_t describe_narrow(Place place) {
  cute::GmmaDescriptor descriptor;
  descriptor.bitfield.leading_byte_offset_ = 1;
  descriptor.bitfield.stride_byte_offset_ = 512 >> 4;
  descriptor.bitfield.layout_type_ = static_cast<uint8_t>(gmma::LayoutType::B64);
  return place.with(descriptor);
}

template <class Instruction, class Sum, int N, class... Operands>
__device__ void issue(Sum (&sum)[N], bool accumulate, const Operands&... operands) {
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

// 64 x 128 x 16, with both operands in shared memory.
template <class T, gmma::Major Lines = gmma::Major::MN>
using NarrowProduct =
    std::conditional_t<std::is_same_v<T, Float16>, gmma::MMA_64x128x16_F32F16F16_SS<Lines, Lines>,
                       gmma::MMA_64x128x16_F32BF16BF16_SS<Lines, Lines>>;

// 64 x 256 x 32, with both operands in shared memory and lines along K.
using IntegerProduct = gmma::MMA_64x256x32_S32S8S8_SS_TN;

// 64 x 128 x 16, with A in registers.
template <class T, gmma::Major Lines = gmma::Major::K>
using RegisterProduct =
    std::conditional_t<std::is_same_v<T, Float16>,
                       gmma::MMA_64x128x16_F32F16F16_RS<gmma::Major::K, Lines>,
                       gmma::MMA_64x128x16_F32BF16BF16_RS<gmma::Major::K, Lines>>;

// Stops the compiler from moving accesses to these registers across an asynchronous product.
template <class T, int N>
__device__ void pin(T (&registers)[N]) {
  SCIFUSE_UNROLL
  for (int k = 0; k < N; ++k) cute::warpgroup_fence_operand(registers[k]);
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

inline constexpr auto kUsualCaching = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);

// The same two for the box of a map that starts `at`.
__device__ inline void box_copy(void* shared, const CUtensorMap& map, int4 at, Barrier& barrier) {
  cute::SM90_TMA_LOAD_4D::copy(&map, reinterpret_cast<uint64_t*>(&barrier), kUsualCaching, shared,
                               at.x, at.y, at.z, at.w);
}

__device__ inline void box_multicast(void* shared, const CUtensorMap& map, int4 at,
                                     Barrier& barrier, int blocks) {
  cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&map, reinterpret_cast<uint64_t*>(&barrier),
                                         (1 << blocks) - 1, kUsualCaching, shared, at.x, at.y, at.z,
                                         at.w);
}

}  // namespace scifuse::opm::hopper
