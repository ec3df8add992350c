// Resamples a weighted filter, with no search: each particle marks its first slot, and a running
// maximum fills the gaps.
#pragma once

#include <algorithm>
#include <cstring>

#include "scifuse/smc/cpu/lanes.h"
#include "scifuse/smc/step.h"

namespace scifuse::smc::cpu {

// Gives each tile its slots, and returns the log-likelihood less the model's constant.
template <class Real>
double combine_tiles(const StepIo<Real>& io, const StepWorkspace<Real>& work, int64_t filter,
                     int64_t item) {
  const int tiles = io.num_tiles();
  const TileSums* sums = work.sums + filter * tiles;
  const auto total_of = [&](WeightSum TileSums::*which) {
    double exponent = -infinity<double>();
    for (int t = 0; t < tiles; ++t) exponent = larger(exponent, (sums[t].*which).exponent);
    Limbs total;
    for (int t = 0; t < tiles; ++t) total = total + Limbs::of(sums[t].*which, exponent);
    return WeightSum{exponent, total.value()};
  };

  const WeightSum posterior = total_of(&TileSums::posterior);
  TileSlots* slots = work.slots + filter * tiles;
  if (posterior.usable()) {
    const Systematic scheme(posterior, io.num_particles, io.resampling_draw(item));
    Limbs before;
    for (int t = 0; t < tiles; ++t) {
      const Limbs through = before + Limbs::of(sums[t].posterior, posterior.exponent);
      slots[t] = scheme.slots(sums[t].posterior, before.value(), through.value());
      before = through;
    }
  } else {
    slots[0].begin = -1;
  }
  return io.log_likelihood ? log_ratio(posterior, total_of(&TileSums::prior)) : 0;
}

// Twice a tile, so that a tile of about average weight needs a single window.
inline constexpr int kWindow = 2 * kTile;
inline constexpr int kWindowSlack = 64;

// The ancestors, within their tile, of the slots [begin, end): at most kWindow.
template <class Arch>
void find_ancestors(const TileSlots& slots, const double* cumulative, int count, int begin, int end,
                    int32_t (&ancestors)[kWindow + kWindowSlack]) {
  using Wide = xsimd::batch<double, Arch>;
  using Index = xsimd::batch<int32_t, Arch>;
  const int length = end - begin, padded_length = round_up(length, int{Index::size});

  // Adding this to a slot leaves its place in the window in the low bits.
  const Wide to_window(0x1.8p52 - begin), low(begin), high(end), total(slots.total);
  alignas(64) uint64_t edge[kTile];
  for (int k = 0; k < count; k += Wide::size) {
    const Wide weight = Wide::load_unaligned(cumulative + k);
    const Wide slot = xsimd::min(xsimd::max(xsimd::ceil(slots.position(weight)), low), high);
    const Wide placed = xsimd::select(weight == total, high, slot) + to_window;
    xsimd::bitwise_cast<uint64_t>(placed).store_aligned(edge + k);
  }

  // A particle with no offspring is overwritten by the next, which starts at the same slot.
  std::fill_n(ancestors, padded_length, 0);
#pragma GCC unroll 8
  for (int k = 1; k < count; ++k) ancestors[static_cast<uint32_t>(edge[k - 1])] = k;

  const auto maximum = [](const Index& a, const Index& b) { return xsimd::max(a, b); };
  Index carry(0);
  for (int k = 0; k < length; k += Index::size) {
    const Index scanned = scan_lanes(Index::load_unaligned(ancestors + k), maximum);
    maximum(scanned, carry).store_unaligned(ancestors + k);
    carry = maximum(carry, splat_last(scanned));
  }
}

template <int Width, class Real>
SCIFUSE_INLINE void gather_rows(Real* to, const Real* from, const int32_t* ancestors, int count,
                                int64_t size) {
  if (size == Width) {
#pragma GCC unroll 8
    for (int64_t k = 0; k < count; ++k) {
      std::memcpy(to + k * Width, from + int64_t{ancestors[k]} * Width, Width * sizeof(Real));
    }
    return;
  }
  // A padded row spills into the next slot, which is written after it, so only the last is cut.
  const int64_t pitch = Width > 0 ? Width : size, whole = Width > 0 ? count - 1 : 0;
  for (int64_t k = 0; k < whole; ++k) {
    std::memcpy(to + k * size, from + ancestors[k] * pitch, Width * sizeof(Real));
  }
  for (int64_t k = whole; k < count; ++k) {
    std::copy_n(from + ancestors[k] * pitch, size, to + k * size);
  }
}

// Fills the filter's slots [begin, end). `Width` is the model's.
template <int Width, class Arch, class Real>
void write_offspring(const StepIo<Real>& io, const StepWorkspace<Real>& work, int64_t filter,
                     int64_t item, int begin, int end) {
  const TileSlots* slots = work.slots + filter * io.num_tiles();
  if (slots[0].begin < 0) return io.write_failure(item, begin, end, SoloTeam{});

  const int64_t first = item * io.num_particles;
  const Real equal = io.equal_log_weight;
  std::fill(io.out_log_weights + first + begin, io.out_log_weights + first + end, equal);
  const TileSlots* owner = std::partition_point(
      slots, slots + io.num_tiles(), [&](const TileSlots& tile) { return tile.end <= begin; });
  alignas(64) int32_t ancestors[kWindow + kWindowSlack];
  for (int slot = begin, stop = 0; slot < end; slot = stop) {
    while (owner->end <= slot) ++owner;
    const auto tile = static_cast<int>(owner - slots);
    const int64_t place = filter * work.particle_pitch + int64_t{tile} * kTile;
    stop = std::min({owner->end, end, slot + kWindow});
    find_ancestors<Arch>(*owner, work.weights + place, io.tile_size(tile), slot, stop, ancestors);
    gather_rows<Width>(io.out_particles + (first + slot) * io.state_size,
                       work.predicted + place * work.state_pitch, ancestors, stop - slot,
                       io.state_size);
    if (io.ancestors) {
      std::transform(ancestors, ancestors + (stop - slot), io.ancestors + first + slot,
                     [&](int32_t k) { return tile * kTile + k; });
    }
  }
}

}  // namespace scifuse::smc::cpu
