// Thread-block clusters, on Hopper and later. Elsewhere a cluster is always one block.
#pragma once

#include "scifuse/smc/cuda/shape.h"
#include "scifuse/smc/cuda/teams.cuh"

#if __CUDA_ARCH__ >= 900
#define SCIFUSE_CLUSTER_ASM(...) asm volatile(__VA_ARGS__)
#else
#define SCIFUSE_CLUSTER_ASM(...)
#endif

namespace scifuse::smc::cuda {

struct Cluster {
  static __device__ uint32_t index() {
    uint32_t index = blockIdx.x;
    SCIFUSE_CLUSTER_ASM("mov.u32 %0, %%clusterid.x;" : "=r"(index));
    return index;
  }
  static __device__ int rank() {
    int rank = 0;
    SCIFUSE_CLUSTER_ASM("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
  }

  // Every thread of the cluster arrives, and waits before it arrives again.
  static __device__ void arrive() { SCIFUSE_CLUSTER_ASM("barrier.cluster.arrive;" :: : "memory"); }
  static __device__ void arrive_without_fence() {
    SCIFUSE_CLUSTER_ASM("barrier.cluster.arrive.relaxed;" :: : "memory");
  }
  static __device__ void wait() { SCIFUSE_CLUSTER_ASM("barrier.cluster.wait;" :: : "memory"); }

  template <class T>
  static __device__ T* in_block(T* shared, [[maybe_unused]] unsigned block) {
    SCIFUSE_CLUSTER_ASM("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(block));
    return shared;
  }
};

// Each block sends two sums to all the others, in rounds. Messages complete on the receiver's own
// barrier, so neither side needs a fence across the device. No block may be two rounds ahead of
// another.
struct Mailbox {
  WeightSum sums[2][2][kMaxClusterTiles];  // round, which, sender
  uint64_t barrier;

  // By one thread, before a cluster barrier: shared memory may be written only once its block runs.
  __device__ void open() {
    SCIFUSE_CLUSTER_ASM(
        "mbarrier.init.shared.b64 [%0], 1;" ::"r"(shared_address(&barrier)) : "memory");
    SCIFUSE_CLUSTER_ASM("fence.mbarrier_init.release.cluster;" :: : "memory");
  }

  // By one thread, before each round.
  __device__ void expect([[maybe_unused]] int blocks) {
    SCIFUSE_CLUSTER_ASM(
        "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)),
        "r"(blocks * 2 * int{sizeof(WeightSum)}) : "memory");
  }

  // By one warp.
  __device__ void exchange(int blocks, int round, const WeightSum& first, const WeightSum& second) {
    if (lane_index() < blocks) {
      send(&sums[round][0][Cluster::rank()], first);
      send(&sums[round][1][Cluster::rank()], second);
    }
    SCIFUSE_CLUSTER_ASM(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again;}" ::
            "r"(shared_address(&barrier)),
        "r"(round) : "memory");
  }

 private:
  __device__ void send([[maybe_unused]] WeightSum* place, [[maybe_unused]] const WeightSum& sum) {
    SCIFUSE_CLUSTER_ASM(
        "{.reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 done, "
        "%1, %2;"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f64 [to], {%3, %4}, [done];}" ::
            "r"(shared_address(place)),
        "r"(shared_address(&barrier)), "r"(lane_index()), "d"(sum.exponent),
        "d"(sum.total) : "memory");
  }
};

}  // namespace scifuse::smc::cuda

#undef SCIFUSE_CLUSTER_ASM
