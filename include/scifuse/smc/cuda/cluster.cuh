// Thread-block clusters, which plans use on Hopper alone. Elsewhere a cluster is always one block.
#pragma once

#include "scifuse/smc/cuda/shape.h"
#include "scifuse/smc/cuda/signal.cuh"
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
  static __device__ uint32_t count() {
    uint32_t count = gridDim.x;
    SCIFUSE_CLUSTER_ASM("mov.u32 %0, %%nclusterid.x;" : "=r"(count));
    return count;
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
  // Orders only the accesses to the block's own shared memory, which is far quicker.
  static __device__ void arrive_from_own_memory() {
    SCIFUSE_CLUSTER_ASM("fence.release.sync_restrict::shared::cta.cluster;" :: : "memory");
    arrive_without_fence();
  }
  static __device__ void wait() { SCIFUSE_CLUSTER_ASM("barrier.cluster.wait;" :: : "memory"); }

  template <class T>
  static __device__ T* in_block(T* shared, [[maybe_unused]] unsigned block) {
    [[maybe_unused]] const uint32_t address = shared_address(shared);
    SCIFUSE_CLUSTER_ASM(
        "{.reg .b32 a; .reg .b64 b; mapa.shared::cluster.u32 a, %1, %2; cvt.u64.u32 b, a;"
        "cvta.shared::cluster.u64 %0, b;}" : "=l"(shared) : "r"(address),
        "r"(block));
    return shared;
  }

  // Entry `index` of an array that has a tile in each block.
  template <class T>
  static __device__ T* in_tiles(T* shared, unsigned index) {
    return in_block(shared + index % kTile, index / kTile);
  }
};

// Each block sends two sums to all the others, in rounds. Messages complete on the receiver's own
// barrier, so neither side needs a fence across the device. A block can be only one round
// ahead of another, so two of everything are enough.
struct Mailbox {
  WeightSum sums[2][2][kMaxClusterTiles];  // round, which, sender
  Signal delivered[2];

  // By one thread, before a cluster barrier: shared memory may be written only once its block runs.
  __device__ void open() {
    for (Signal& each : delivered) each.open(1);
    SCIFUSE_CLUSTER_ASM("fence.mbarrier_init.release.cluster;" :: : "memory");
  }

  // By one warp.
  __device__ void exchange(int blocks, int turn, const WeightSum& first, const WeightSum& second) {
    const int round = turn & 1;
    if (lane_index() < blocks) {
      send(round, &sums[round][0][Cluster::rank()], first);
      send(round, &sums[round][1][Cluster::rank()], second);
    }
    if (lane_index() == 0) {
      SCIFUSE_CLUSTER_ASM(
          "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(delivered[round].address()),
          "r"(blocks * 2 * int{sizeof(WeightSum)}) : "memory");
    }
    delivered[round].wait(turn >> 1 & 1);
  }

 private:
  __device__ void send([[maybe_unused]] int round, [[maybe_unused]] WeightSum* place,
                       [[maybe_unused]] const WeightSum& sum) {
    SCIFUSE_CLUSTER_ASM(
        "{.reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 done, "
        "%1, %2;"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f64 [to], {%3, %4}, [done];}" ::
            "r"(shared_address(place)),
        "r"(delivered[round].address()), "r"(lane_index()), "d"(sum.exponent),
        "d"(sum.total) : "memory");
  }
};

}  // namespace scifuse::smc::cuda

#undef SCIFUSE_CLUSTER_ASM
