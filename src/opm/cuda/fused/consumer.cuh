// What the fused kernel's consumers share.
#pragma once

#include "opm/cuda/fused/shared.cuh"
#include "opm/cuda/result.cuh"

namespace scifuse::opm::fused {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// The stages and the ledger as a consumer warp sees them, and its end of a tile.
template <class F>
class Consumer {
 public:
  __device__ Consumer(const Problem& p, const FusedSpace& space, Shared<F>& shared)
      : p_(p), space_(space), shared_(shared) {}

  // multiply(tile, first, channels) sums the 128 channels from `first`.
  template <class Multiply>
  __device__ void compute(Multiply multiply) {
    for (;; ++ledgers_.count) {
      shared_.named[ledgers_.slot()].wait(ledgers_.phase());
      if (ledger().tile.depth < 0) return;
      compute(ledger().tile, multiply);
      shared_.ledgers.empty[ledgers_.slot()].arrive();
    }
  }

  template <class Multiply>
  __device__ void compute(const Tile& tile, Multiply multiply) {
    SCIFUSE_NO_UNROLL
    for (int first = 0; first < p_.pair_channels; first += kTileChannels) {
      float channels[64];
      if (tile.depth > 0) {
        multiply(tile, first, channels);
      } else {
        SCIFUSE_UNROLL
        for (float& value : channels) value = 0;
      }
      await_ledger();
      with_result_type<T>(p_, [&]<class Out>() { write<Out>(tile, first, channels); });
    }
    if (tile.depth == 0 && space_.kept) clear_outer(tile);
  }

 protected:
  using T = typename F::T;

  __device__ void await_ledger() { shared_.ledgers.full[ledgers_.slot()].wait(ledgers_.phase()); }
  __device__ const Ledger<F>& ledger() const { return shared_.ledger[ledgers_.slot()]; }

  // Writes a part to the warp's buffers, whose lines are pairs. block(i, j) gives the lane's two
  // values of that pair, at h = g and k = 2 t.
  template <class Block>
  __device__ void turn(Block block) {
    const int lane = lane_index();
    SCIFUSE_UNROLL
    for (int j = 0; j < kTileColumns; j += 2) {
      Eight<float> values;
      SCIFUSE_UNROLL
      for (int e = 0; e < 4; ++e) {
        const Vector<float, 2> two = block(e % 2, j + e / 2);
        values.element[2 * e] = two.element[0];
        values.element[2 * e + 1] = two.element[1];
      }
      SCIFUSE_UNROLL
      for (int plane = 0; plane < F::kPlanes; ++plane) {
        const auto rounded = peel<T>(values);
        const auto* words = reinterpret_cast<const uint32_t*>(&rounded);
        cute::SM90_U32x4_STSM_N::copy(
            words[0], words[1], words[2], words[3],
            unit<cute::uint128_t>((lane & 8) + j + lane / 16, lane % 8, plane));
      }
    }
  }

  template <class Unit>
  __device__ Unit& unit(int line, int index, int plane = 0) const {
    return *reinterpret_cast<Unit*>(shared_.turn[plane][warp_] + swizzled(line, index));
  }

  __device__ int outer_size() const { return p_.padded_hidden * p_.padded_hidden; }

  // Where the outer products of the warp's residue `i` (0 or 1) are kept, for the tile's first j.
  __device__ T* outer_row(const Tile& tile, int i) const {
    const int64_t row =
        (p_.first_item + tile.item) * p_.side[0].padded + tile.row * kTileRows + 2 * warp_ + i;
    return static_cast<T*>(space_.kept) +
           (row * p_.side[1].padded + tile.column * kTileColumns) * outer_size();
  }

  const Problem& p_;
  const FusedSpace& space_;
  Shared<F>& shared_;
  const int warp_ = uniform_warp_index();
  ClusterStages<F::kStages, uint16_t[F::kStageSize]> stages_{shared_.stages, shared_.stage};

 private:
  __device__ void clear_outer(const Tile& tile) const {
    SCIFUSE_NO_UNROLL
    for (int i = 0; i < 2; ++i) {
      auto* const to = reinterpret_cast<uint4*>(outer_row(tile, i));
      for (unsigned k = lane_index(); k < kTileColumns * outer_size() * sizeof(T) / 16; k += 32)
        to[k] = {};
    }
  }

  template <class Out>
  __device__ void write(const Tile& tile, int first, const float (&channels)[64]) const {
    constexpr int kRuns = kTileChannels / 32;
    const int i = tile.row * kTileRows + 2 * warp_, j = tile.column * kTileColumns + quad_index();
    const int own = first + 8 * lane_in_quad();

    Eight<float> bias[kRuns], runs[2][kRuns];
    SCIFUSE_UNROLL
    for (int run = 0; run < kRuns; ++run) bias[run] = load_out_bias<T, 8>(p_, own + 32 * run);
    int64_t pair[2];
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const PairFactors<float> factors = ledger().factors[16 * warp_ + 8 * half + quad_index()];
      pair[half] = p_.result_offset(tile.item, i + half, j);
      SCIFUSE_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        const auto* products = reinterpret_cast<const float (*)[4]>(channels + 16 * run);
        runs[half][run] = finish_channels(row_of<4>(products, half), bias[run], factors);
      }
    }
    const auto exists = [&](int half) {
      return i + half < p_.side[0].count && j < p_.side[1].count;
    };
    // The loads all come first, since the stores may be to the same place.
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (!p_.residual || !exists(half)) continue;
      SCIFUSE_UNROLL
      for (int run = 0; run < kRuns; ++run)
        add_residual<Out, true>(p_, pair[half], own + 32 * run, runs[half][run]);
    }
    const bool whole = sizeof(Out) == 2 && i + 1 < p_.side[0].count &&
                       first + kTileChannels <= p_.pair_channels &&
                       (tile.column + 1) * kTileColumns <= p_.side[1].count;
    const auto to = [&](int half) { return static_cast<Out*>(p_.result) + pair[half]; };
    if (whole) {
      SCIFUSE_UNROLL
      for (int k = 0; k < 2 * kRuns; k += 2) {
        const Eight<float>* two = runs[k / kRuns] + k % kRuns;
        store_lines(to(k / kRuns) + own + 32 * (k % kRuns), p_.pair_channels, round_to<Out>(two[0]),
                    round_to<Out>(two[1]));
      }
      return;
    }
    SCIFUSE_UNROLL
    for (int k = 0; k < 2 * kRuns; ++k) {
      const int c = own + 32 * (k % kRuns);
      if (exists(k / kRuns) && c < p_.pair_channels)
        store_vector(to(k / kRuns), c, round_to<Out>(runs[k / kRuns][k % kRuns]));
    }
  }

  Cursor<2> ledgers_;
};

#endif

}  // namespace scifuse::opm::fused
