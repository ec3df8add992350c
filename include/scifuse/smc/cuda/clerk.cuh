// In the step and in the resident series, a block's last warp has no particles. This clerk does
// what a tile needs only once, mostly while the other warps, the workers, run the model. They all
// meet twice: when the workers have offered their sums, and when the clerk has placed the tile
// among the slots.
//
// Where a block would have too few warps to hide the model's latency, the model is spread over
// twice as many workers. Only the first half own a chunk of particles, and do the rest.
#pragma once

#include "scifuse/smc/cuda/cluster.cuh"
#include "scifuse/smc/cuda/weigh.cuh"

namespace scifuse::smc::cuda {

__device__ inline int worker_threads() { return BlockTeam::size() - 32; }

__device__ inline void sync_workers() {
  __syncwarp();
  asm volatile("barrier.sync 1, %0;" ::"r"(worker_threads()) : "memory");
}

// The two roles reach this from different places, which __syncthreads() does not allow.
__device__ inline void sync_all() {
  __syncwarp();
  asm volatile("barrier.sync 2, %0;" ::"r"(BlockTeam::size()) : "memory");
}

template <class Real>
struct Desk {
  TileReduction<Real> reduction;
  TileSlots slots[kMaxClusterTiles];
  Mailbox mailbox;

  // By every thread. Cluster::wait() must follow, before the first placing.
  __device__ void open(int blocks, int owners) {
    reduction.open(owners);
    if (blocks == 1) return;
    if (BlockTeam::rank() == worker_threads()) mailbox.open();
    __syncwarp();
    if (BlockTeam::rank() == worker_threads()) mailbox.expect(blocks);
    __syncwarp();
    Cluster::arrive_without_fence();
  }

  // By the clerk. Fills `slots` and returns the filter's sum. `second` is passed round the cluster
  // too.
  __device__ WeightSum place(const Io<Real>& io, double offset, int round,
                             const WeightSum& second) {
    const WeightSum own = reduction.sum();
    if (io.num_tiles == 1) {
      const TileSlots only = Positions(own, io.num_particles, offset).of_only_tile();
      if (lane_index() == 0) slots[0] = only;
      return own;
    }
    mailbox.exchange(io.num_tiles, round, own, second);
    return Weights{nullptr, mailbox.sums[round][0], slots, io.num_particles}.place<WarpTeam>(
        io.num_particles, offset);
  }

  __device__ WeightSum total_of_second(const Io<Real>& io, int round,
                                       const WeightSum& second) const {
    return io.num_tiles == 1 ? second
                             : SumOverTiles<WarpTeam>(mailbox.sums[round][1], io.num_tiles).sum();
  }
};

}  // namespace scifuse::smc::cuda
