// Lets each block of a cluster (Hopper and later) send one message to all of them.
#pragma once

#include "scifuse/smc/cuda/shape.h"
#include "scifuse/smc/cuda/teams.cuh"

namespace scifuse::smc::cuda {

#if __CUDA_ARCH__ >= 900

__device__ inline uint32_t cluster_index() {
  uint32_t index;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}

__device__ inline int rank_in_cluster() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Messages complete on the receiver's barrier, so neither side needs a fence across the device.
struct Mailbox {
  WeightSum sums[2][kMaxClusterTiles];
  uint64_t barrier;

  // By every thread. A block's shared memory may be written only once that block is running.
  __device__ void open(int blocks) {
    if (BlockTeam::rank() == 0) {
      asm volatile(
          "mbarrier.init.shared.b64 [%0], 1; mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
          "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(&barrier)),
          "r"(blocks * 2 * int{sizeof(WeightSum)})
          : "memory");
    }
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }
  static __device__ void await_open() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

  __device__ void send(int block, int which, const WeightSum& sum) {
    asm volatile(
        "{.reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 done, %1, %2;"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f64 [to], {%3, %4}, [done];}" ::"r"(
            shared_address(&sums[which][rank_in_cluster()])),
        "r"(shared_address(&barrier)), "r"(block), "d"(sum.exponent), "d"(sum.total)
        : "memory");
  }

  __device__ void receive() {
    asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra again;}" ::"r"(
                     shared_address(&barrier))
                 : "memory");
  }
};

#else

__device__ inline uint32_t cluster_index() { return blockIdx.x; }
__device__ inline int rank_in_cluster() { return 0; }

struct Mailbox {
  WeightSum sums[2][kMaxClusterTiles];

  __device__ void open(int) { __trap(); }
  static __device__ void await_open() {}
  __device__ void send(int, int, const WeightSum&) {}
  __device__ void receive() {}
};

#endif

}  // namespace scifuse::smc::cuda
