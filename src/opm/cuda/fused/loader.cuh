// The fused kernel's thread that fills the ring of stages.
#pragma once

#include "opm/cuda/fused/shared.cuh"

namespace scifuse::opm::fused {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <class F>
__device__ void load_operands(const Problem& p, const Job& job, Shared<F>& shared) {
  const Tiling tiling{p, F::kPlanes, F::kParts};
  Cursor<F::kStages> cursor;
  // Each block fetches its part of what the cluster shares, for both.
  const auto fill = [&](const uint16_t* own, int own_size, const uint16_t* common,
                        int common_size) {
    Barrier& full = shared.stages.claim(cursor, 2 * (own_size + common_size));
    uint16_t* stage = shared.stage[cursor.slot()];
    const int part = common_size / kClusterTiles, first = blockIdx.x % kClusterTiles * part;
    hopper::bulk_multicast(stage + own_size + first, common + first, 2 * part, full, kClusterTiles);
    if (own_size > 0) hopper::bulk_copy(stage, own, 2 * own_size, full);
    ++cursor.count;
  };
  for_each_tile(p, job.band, [&](const Tile& tile) {
    constexpr int kWeightStages = F::kParts * F::kPlanes, kApart = F::kDepth / kStageDepth;
    const int slices = tiling.h_slices() * tiling.k_slices(), shift = tiling.k_slices() - 1;
    const int widths = ceil_div(p.pair_channels, kTileChannels),
              stages = ceil_div(tile.depth, F::kDepth) * F::kPlanes;
    // A wide form serves every 128 channels from one sum over the depth. float32 sums for each.
    const int together = F::kWide ? widths : 1;
    SCIFUSE_NO_UNROLL
    for (int first = 0; first < widths && tile.depth > 0; first += together) {
      SCIFUSE_NO_UNROLL
      for (int slice = 0; slice < slices; ++slice) {
        const uint16_t *a = tiling.a(tile.item, tile.row, slice >> shift),
                       *b = tiling.b(tile.item, tile.column, slice & shift);
        SCIFUSE_NO_UNROLL
        for (int k = 0; k < stages; ++k, a += kApart * kStageOfA, b += kApart * tiling.stage_of_b())
          fill(a, kStageOfA, b, tiling.stage_of_b());
        SCIFUSE_NO_UNROLL
        for (int k = 0; k < together * kWeightStages; ++k) {
          const int stage =
              ((first + k / kWeightStages) * slices + slice) * kWeightStages + k % kWeightStages;
          fill(nullptr, 0, static_cast<const uint16_t*>(job.space.weight) + stage * kStageOfW,
               kStageOfW);
        }
      }
    }
  });
}

#endif

}  // namespace scifuse::opm::fused
