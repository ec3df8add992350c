// The fused kernel's forms, its shared memory, and the order of its tiles.
#pragma once

#include "opm/cuda/fused/pipeline.cuh"
#include "opm/cuda/fused/tiles.cuh"

namespace scifuse::opm::fused {

inline constexpr int kPairs = kTileRows * kTileColumns;

template <class Type, int Parts, bool Int8 = false, bool Wide = false>
struct Form {
  using T = Type;
  static constexpr int kParts = Parts, kPlanes = planes_of(sizeof(T));
  static constexpr bool kInt8 = Int8;
  static constexpr bool kWide = Wide;  // it parks the sums of further channels
  static constexpr bool kShrinks = std::is_same_v<T, Float16>;
  static constexpr int kDepth = Int8 ? 2 * kStageDepth : kStageDepth;  // of a stage
  static constexpr int kStageSize = kStageOfA + Parts * kSlab;
  // All that fit beside the turning buffers, the parked sums and the ledgers.
  static constexpr int kOtherKibibytes = 16 * kPlanes + (Wide ? 64 : 0) + (Int8 ? 15 : 3);
  static constexpr int kStages = (227 - kOtherKibibytes) * 512 / kStageSize;
};

struct alignas(16) Tile {
  int item, row, column;
  int depth;  // negative after the last
};

// What the consumers need to know of a tile besides its operands.
template <class F>
struct alignas(16) Ledger {
  Tile tile;
  PairFactors<float> factors[kPairs];
  // Keeps a pair's outer product within float16's range.
  __nv_bfloat16 shrink[kPairs];
  Quantisation columns[F::kInt8 ? kTileRows + kTileColumns : 1][F::kInt8 ? kHidden : 2];
};

template <class F>
struct Shared {
  uint16_t stage[F::kStages][F::kStageSize];
  uint16_t turn[F::kPlanes][kConsumerWarps][16 * kLine];
  float4 parked[F::kWide ? kPairs * kTileChannels / 4 : 1];
  Ledger<F> ledger[2];
  Ring<F::kStages> stages;
  Ring<2> ledgers;
  Barrier named[2];  // the ledger has its tile, which is known long before the rest
};

struct Job {
  FusedSpace space;
  int band;  // cluster tiles along i that sweep j together
};

// Deals out every item's live tiles, and then the rest, so that each cluster has its share of both.
template <class Visit>
__device__ void for_each_tile(const Problem& p, int band, Visit visit) {
  const int all_rows = p.side[0].padded / kClusterRows,
            all_columns = p.side[1].padded / kTileColumns;
  int index = static_cast<int>(blockIdx.x / kClusterTiles);
  SCIFUSE_NO_UNROLL
  for (int turn = 0; turn < (p.live ? 2 : 1) * p.items;) {
    const bool padding = turn >= p.items;
    const int item = padding ? turn - p.items : turn;
    const Live live = p.live_part(item);
    const int rows = ceil_div(live_count(p.side[0], live), kClusterRows);
    const int columns = ceil_div(live_count(p.side[1], live), kTileColumns);
    const int tiles = padding ? all_rows * all_columns - rows * columns : rows * columns;
    if (index >= tiles) {
      index -= tiles;
      ++turn;
      continue;
    }
    // The padding is two rectangles: beside the live one, and below it.
    const int beside = rows * (all_columns - columns);
    int first_row = 0, first_column = 0, height = rows, place = index;
    if (!padding) {
      first_row = index / (band * columns) * band;
      height = smaller(band, rows - first_row);
      place -= first_row * columns;
    } else if (index < beside) {
      first_column = columns;
    } else {
      first_row = rows;
      height = all_rows - rows;
      place -= beside;
    }
    const int row =
        (first_row + place % height) * kClusterTiles + static_cast<int>(blockIdx.x % kClusterTiles);
    visit(Tile{item, row, first_column + place / height, padding ? 0 : live.depth});
    index += static_cast<int>(gridDim.x / kClusterTiles);
  }
}

}  // namespace scifuse::opm::fused
