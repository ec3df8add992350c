// The whole step in one launch. A block owns one tile, whose states stay in its shared memory from
// the load to the resampled store. A filter of several tiles is a thread-block cluster (Hopper and
// later): each block sends its weight sums to all the others, across one cluster barrier, and then
// writes its own particles' offspring wherever they fall.
#pragma once

#include "scifuse/smc/cuda/offspring.cuh"

namespace scifuse::smc::cuda {

struct Cluster {
#if __CUDA_ARCH__ >= 900
  static __device__ void announce() { asm volatile("barrier.cluster.arrive.relaxed;"); }
  static __device__ void arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
  static __device__ void wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
  template <class T>
  static __device__ T* in_block(T* shared, int block) {
    asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(block));
    return shared;
  }
#else
  static __device__ void announce() { __trap(); }
  static __device__ void arrive() {}
  static __device__ void wait() {}
  template <class T>
  static __device__ T* in_block(T* shared, int) {
    return shared;
  }
#endif
};

// Lane t brings tile t's sum, and gets the cumulative weight through that tile.
__device__ inline WeightSum combine_in_warp(const WeightSum& tile, Limbs& own, Limbs& through) {
  const double exponent = warp_max(tile.exponent);
  own = Limbs::of(tile, exponent);
  through = warp_scan<kMaxClusterTiles>(own);
  return {exponent, from_lane(through, kMaxClusterTiles - 1).value()};
}

template <StepModel Model>
__global__ void __launch_bounds__(kTileThreads, blocks_per_multiprocessor<Model>())
    step_resident(const __grid_constant__ StepIo<typename Model::Real> io,
                  const __grid_constant__ typename Model::Params params) {
  using Real = typename Model::Real;
  extern __shared__ __align__(16) unsigned char dynamic_shared[];
  __shared__ TileCollectives<Real> collectives;
  __shared__ TileSums cluster_sums[kMaxClusterTiles];
  __shared__ TileSlots cluster_slots;
  __shared__ double uniform;

  const int tiles = io.num_tiles();
  const int tile = tiles == 1 ? 0 : static_cast<int>(blockIdx.x % tiles);
  const int64_t item = io.first_item + (tiles == 1 ? blockIdx.x : blockIdx.x / tiles);
  const Heads heads{reinterpret_cast<uint16_t*>(dynamic_shared)};
  const TileMemory<Model> memory(dynamic_shared + window_bytes(BlockTeam::size()));

  // A block's shared memory may be written only once that block is running.
  if (tiles > 1) Cluster::announce();
  heads.clear();
  await_previous_kernel();
  stage_tile(io, item, tile, memory);
  if (BlockTeam::rank() == BlockTeam::size() - 1) uniform = io.resampling_draw(item);
  Model::prepare(params, io.batch, item, memory.scratch, BlockTeam{});

  const Model model(params, memory.scratch);
  const Rows<Real> predicted(memory.states.data, memory.states.kPitch, io.state_size);
  const WeighedTile<Real> weighed = weigh_tile(io, item, tile, model, memory, predicted, collectives);

  TileSums filter = weighed.sums;
  TileSlots slots;
  if (tiles == 1) {
    slots = Systematic(filter.posterior, io.num_particles, uniform)
                .slots(filter.posterior, 0, filter.posterior.total);
    if (!filter.posterior.usable()) slots.begin = -1;
  } else {
    Cluster::wait();
    if (BlockTeam::rank() < tiles) *Cluster::in_block(&cluster_sums[tile], lane_index()) = filter;
    Cluster::arrive();
    Cluster::wait();
    if (warp_index() == 0) {
      const WeightSum none{-infinity<double>(), 0};
      const TileSums sums = lane_index() < tiles ? cluster_sums[lane_index()] : TileSums{none, none};
      Limbs own, through;
      if (io.log_likelihood && tile == 0) filter.prior = combine_in_warp(sums.prior, own, through);
      filter.posterior = combine_in_warp(sums.posterior, own, through);
      if (lane_index() == tile) {
        cluster_slots = Systematic(filter.posterior, io.num_particles, uniform)
                            .slots(sums.posterior, (through - own).value(), through.value());
        if (!filter.posterior.usable()) cluster_slots.begin = -1;
      }
    }
    __syncthreads();
    slots = cluster_slots;
  }

  if (slots.begin < 0) {
    io.write_failure(item, tile * kTile, tile * kTile + io.tile_size(tile), BlockTeam{});
  } else {
    write_equal_weights(io, item, tile);
    write_offspring<Model::kWidth>(io, item, tile, slots, slots.begin, slots.end,
                                   weighed.cumulative, predicted, heads);
  }
  if (io.log_likelihood && tile == 0 && BlockTeam::rank() == 0) {
    io.log_likelihood[item] = log_ratio(filter.posterior, filter.prior) + model.log_constant();
  }
}

}  // namespace scifuse::smc::cuda
