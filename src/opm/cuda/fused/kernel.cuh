// The deep outer-product mean on Hopper, in one persistent kernel. This is what its forms share;
// half.cu and float.cu each add a consumer.
//
// A block owns a tile of 16 x 8 pairs, and a cluster of two blocks two tiles along i, which share
// every load of b and W by multicast. For each slice (tiles.cuh), each of two consumer warpgroups
// sums (8 i x 8 h) x (8 j x the slice of k) over the depth. A warp then holds that slice of the
// outer product for 2 x 8 pairs. A part (8 h x 8 k) at a time, it rounds it, turns it through its
// own 2 KiB of shared memory so that pairs are rows, and multiplies it by W into 128 channels.
//
// Operands arrive in a ring of stages, each some depth of a and b or a part of W. A stage's `full`
// barrier counts bytes; its `empty` barrier counts the consumer warps of both blocks. The third
// warpgroup has one thread that loads, and one warp that writes the next tile's ledger, in a ring
// of two. A tile of padding has depth 0, and gets only the bias.
#pragma once

#include "opm/cuda/fused/consumer.cuh"
#include "opm/cuda/fused/ledger.cuh"
#include "opm/cuda/fused/loader.cuh"
#include "opm/cuda/kernels.h"

namespace scifuse::opm::fused {

// A consumer is a Consumer<F> with a method run().
template <class F, template <class> class ConsumerOf>
__global__ void __launch_bounds__(kBlockThreads, 1)
    fused(const __grid_constant__ Problem p, const __grid_constant__ Job job) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared<F>*>(memory);
  run_in_cluster(
      [&] {
        shared.stages.initialise(1, kClusterTiles * kConsumerWarps);
        shared.ledgers.initialise(32, 32 * kConsumerWarps);
        for (Barrier& named : shared.named) named.init(1);
      },
      [&] { ConsumerOf<F>(p, job.space, shared).run(); },
      [&] {
        if (threadIdx.x == 32 * kConsumerWarps) load_operands(p, job, shared);
        if (warp_index() == kConsumerWarps + 1) write_ledgers(p, job, shared);
      });
#else
  __trap();
#endif
}

template <class F, template <class> class ConsumerOf>
void launch(const Queue& queue, const Problem& p, const FusedSpace& space) {
  static_assert(sizeof(Shared<F>) <= 227 << 10);
  const int64_t tiles =
      int64_t{p.items} * (p.side[0].padded / kClusterRows) * (p.side[1].padded / kTileColumns);
  const int64_t clusters =
      smaller<int64_t>(tiles, queue.properties.multiprocessors / kClusterTiles);
  // While S is small a narrow band's a stays in L2. Past that, a squarer wave reads the least.
  const int band = p.depth < 2048 ? 4 : 6;
  cuda::launch<fused<F, ConsumerOf>>(
      queue, {clusters * kClusterTiles, kBlockThreads, sizeof(Shared<F>), kClusterTiles}, p,
      Job{space, band});
}

}  // namespace scifuse::opm::fused
