// A block writes one tile's offspring, with no search. Slots are handled a window at a time. Each
// particle marks its first slot in `heads`, and each multiple of 32 that it covers; a warp then
// reads 32 slots, every lane takes the nearest mark at or before it, and the warp copies the rows.
#pragma once

#include "scifuse/smc/cuda/weigh.cuh"

namespace scifuse::smc::cuda {

struct Heads {
  uint16_t* mark;  // [threads * kWindowItems]: 1 + a particle's index in the tile, or 0

  // A barrier must follow.
  __device__ void clear() const {
    reinterpret_cast<Vector<uint16_t, kWindowItems>*>(mark)[threadIdx.x] = {};
  }

  __device__ void mark_range(int begin, int end, int particle) const {
    if (begin >= end) return;
    const auto value = static_cast<uint16_t>(particle + 1);
    mark[begin] = value;
    SCIFUSE_NO_UNROLL
    for (int slot = (begin | 31) + 1; slot < end; slot += 32) mark[slot] = value;
  }

  __device__ int ancestor(int slot) const {
    const int own = mark[slot];
    const unsigned marked = __ballot_sync(kFullWarp, own != 0) & (kFullWarp >> (31 - lane_index()));
    return larger(__shfl_sync(kFullWarp, own, 31 - __clz(static_cast<int>(marked))) - 1, 0);
  }
};

// A warp copies 32 rows of `pieces` each, in the order of the output; lane l names row l's source.
// Only rows [begin, end) are written. `Pieces` is `pieces`, if that is known when compiling.
template <int Pieces, class Piece>
__device__ void copy_rows(Piece* to, const Piece* from, int pitch, int pieces, int ancestor,
                          int begin, int end) {
  const auto copy = [&](int element, int row, int piece) {
    const int source = Pieces == 1 ? ancestor : __shfl_sync(kFullWarp, ancestor, row);
    if (row >= begin && row < end) to[element] = from[source * pitch + piece];
  };
  if constexpr (Pieces > 0) {
    SCIFUSE_UNROLL
    for (int k = 0; k < Pieces; ++k) {
      const int element = 32 * k + lane_index();
      copy(element, element / Pieces, element % Pieces);
    }
  } else {
    // Exact for the 2^13 elements of at most 256 pieces that a warp copies.
    const auto reciprocal = static_cast<unsigned>((1 << 24) / pieces + 1);
    for (int element = lane_index(); element < 32 * pieces; element += 32) {
      const auto row = static_cast<int>(element * reciprocal >> 24);
      copy(element, row, element - row * pieces);
    }
  }
}

// Fills those of the tile's slots that lie in [begin, end). `heads` must be clear. `Width` is the
// state size to specialise for.
template <int Width, class Real>
__device__ void write_offspring(const StepIo<Real>& io, int64_t item, int tile,
                                const TileSlots& slots, int begin, int end,
                                const Cumulative& cumulative, const Rows<Real>& predicted,
                                const Heads& heads) {
  int edge[kItems + 1];
  SCIFUSE_UNROLL
  for (int k = 0; k <= kItems; ++k) {
    const double weight = cumulative.at[k];
    edge[k] = weight == slots.total ? end : smaller(__double2int_ru(slots.position(weight)), end);
  }

  const int threads = BlockTeam::size(), window = threads * kWindowItems;
  const auto pitch = static_cast<int>(predicted.row_stride);
  for (int base = begin & ~31; base < end; base += window) {
    if (base > begin) {
      __syncthreads();
      heads.clear();
      __syncthreads();
    }
    const int low = larger(begin - base, 0), high = smaller(end - base, window);
    SCIFUSE_UNROLL
    for (int k = 0; k < kItems; ++k) {
      heads.mark_range(larger(edge[k] - base, low), smaller(edge[k + 1] - base, high),
                       BlockTeam::rank() * kItems + k);
    }
    __syncthreads();

    const int64_t first = item * io.num_particles + base;
    const auto copy_all = [&]<int Pieces, int N>() {
      using Piece = Vector<Real, N>;
      const int pieces = Pieces > 0 ? Pieces : io.state_size / N;
      auto* to = reinterpret_cast<Piece*>(io.out_particles) + first * pieces;
#pragma unroll 2
      for (int run = warp_index() * 32; run < high; run += threads) {
        const int slot = run + lane_index(), ancestor = heads.ancestor(slot);
        copy_rows<Pieces>(to + run * pieces, reinterpret_cast<const Piece*>(predicted.data),
                          pitch / N, pieces, ancestor, low - run, high - run);
        if (io.ancestors && slot >= low && slot < high) {
          io.ancestors[first + slot] = tile * kTile + ancestor;
        }
      }
    };
    constexpr int kVector = 16 / sizeof(Real), kPiece = smaller(Width, kVector);
    if (io.state_size == Width) {
      copy_all.template operator()<Width / kPiece, kPiece>();
    } else if (io.state_size % kVector == 0) {
      copy_all.template operator()<0, kVector>();
    } else {
      copy_all.template operator()<0, 1>();
    }
  }
}

// The log-weights of the slots that have the same indices as the tile's particles.
template <class Real>
__device__ void write_equal_weights(const StepIo<Real>& io, int64_t item, int tile) {
  Real* to = io.out_log_weights + item * io.num_particles + tile * kTile;
  const int count = io.tile_size(tile);
  SCIFUSE_UNROLL
  for (int k = 0; k < kItems; ++k) {
    const int slot = k * BlockTeam::size() + BlockTeam::rank();
    if (slot < count) to[slot] = io.equal_log_weight;
  }
}

}  // namespace scifuse::smc::cuda
