// In the step and in the resident series, a block's last warp has no particles. This clerk does
// what a tile needs only once, a round ahead of the warps that run the model, the workers. Only in
// a cluster do they wait for it, to place the tile among the slots.
//
// Where a block would have too few warps to hide the model's latency, the model is spread over
// two or four times as many workers. Only the first own a chunk of particles, and do the rest.
//
// The workers share a numbered barrier, and all else is said by signals: racecheck loses track of a
// warp that waits at one numbered barrier while others pass another. Nor does it follow a chain of
// barriers into a signal, so every thread arrives for itself.
#pragma once

#include "scifuse/smc/cuda/cluster.cuh"
#include "scifuse/smc/cuda/weigh.cuh"

namespace scifuse::smc::cuda {

__device__ inline int threads_before_clerk() { return BlockTeam::size() - 32; }

// Warps reach this from different places, which the aligned form does not allow.
__device__ inline void sync_workers(int workers) {
  __syncwarp();
  asm volatile("barrier.sync 1, %0;" ::"r"(workers) : "memory");
}

// A filter's sum of weights, and another sum that travels with it.
struct Totals {
  WeightSum sum, second;
};

struct Placing {
  TileSlots slots;
  Totals totals;
};

// What is kept twice alternates with the round, since the clerk reads it as the workers go on.
template <class Real>
struct Desk {
  TileReduction<Real> reduction[2];
  double offset[2];
  TileSlots slots[kMaxClusterTiles];
  Totals totals;
  Mailbox mailbox;
  Signal prepared;  // this round's offset and the next round's model
  Signal offered;   // this round's sums
  Signal placed;

  // By every thread. A barrier must follow and, in a cluster, Cluster::wait().
  __device__ void open(int blocks, int owners, int workers) {
    for (auto& each : reduction) each.open(owners);
    if (BlockTeam::rank() == workers) {
      prepared.open(BlockTeam::size() - workers);
      offered.open(workers);
      placed.open(32);
      if (blocks > 1) mailbox.open();
    }
    __syncwarp();
    if (blocks > 1) Cluster::arrive_without_fence();
  }

  // By the workers that own a chunk. between(scale) runs between two of their barriers.
  template <class Between>
  __device__ Cumulative weigh(int round, int workers, const Vector<Real, kItems>& log_weights,
                              bool squares, Between between) {
    return reduction[round].weigh(
        log_weights, squares, [&] { sync_workers(workers); },
        [&](const TileScale<Real>& scale) {
          between(scale);
          hand_in(round, workers);
        });
  }

  // By the other workers, meanwhile.
  __device__ void stand_by(int round, int workers) {
    sync_workers(workers);
    hand_in(round, workers);
  }

  // By every warp but the workers, once it has prepared the next round.
  __device__ void await_sums(int round) {
    prepared.arrive();
    offered.wait(round);
  }

  // By the clerk, once it has the sums. `turn` counts the rounds. `second` is the tile's own.
  __device__ Totals place(const Io<Real>& io, int turn, const WeightSum& second, bool has_second) {
    const int round = turn & 1;
    Totals found{reduction[round].sum(), second};
    if (io.num_tiles == 1) return found;
    mailbox.exchange(io.num_tiles, turn, found.sum, second);
    found.sum = Weights{nullptr, mailbox.sums[round][0], slots, io.num_particles}.place<WarpTeam>(
        io.num_particles, offset[round]);
    if (has_second)
      found.second = SumOverTiles<WarpTeam>(mailbox.sums[round][1], io.num_tiles).sum();
    if (lane_index() == 0) totals = found;
    placed.arrive();
    return found;
  }

  // By any other warp, likewise. The second total is that of the squares, if asked.
  __device__ Placing placing(const Io<Real>& io, int round, int tile, bool squares) const {
    if (io.num_tiles > 1) {
      placed.wait(round);
      return {slots[tile], totals};
    }
    const WeightSum sum = reduction[round].sum();
    return {Positions(sum, io.num_particles, offset[round]).of_only_tile(),
            {sum, squares ? reduction[round].squares() : WeightSum{}}};
  }

 private:
  __device__ void hand_in(int round, int workers) {
    prepared.wait(round);
    sync_workers(workers);
    offered.arrive();
  }
};

}  // namespace scifuse::smc::cuda
