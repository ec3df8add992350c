// Tiny filters, a round at a time. Alone, each would fill a lane or two of every batch, so they
// draw and exponentiate together, and do the rest a particle at a time.
#pragma once

#include "scifuse/smc/cpu/advance.h"
#include "scifuse/smc/cpu/weigh.h"
#include "smc/call.h"

namespace scifuse::smc::cpu {

// One step's draws for a round, with a filter in each lane. Filters draw for themselves whatever
// was not drawn here.
template <class Arch, class Real>
class PackedDraws {
  using V = xsimd::batch<Real, Arch>;

 public:
  // `steps` is the time since the call's first.
  void draw(const Io<Real>& io, uint32_t first_item, int places, int steps, bool normals,
            bool uniforms) {
    // The lanes share a key and a time.
    const bool alike =
        !io.streams.rows || &io.streams.of(first_item) == &io.streams.of(first_item + places - 1);
    Stream stream = io.stream(first_item);
    stream.time += steps;
    groups_ = ceil_div(io.state_size, 4);
    // More would fill enough of a filter's own batches.
    each_ = alike && normals && io.num_particles * groups_ <= kPackedParticles
                ? io.num_particles * groups_
                : 0;
    has_uniforms_ = alike && uniforms && io.resampling.scheme == Scheme::systematic &&
                    !io.resampling.uniform.data;
    if (each_ > 0) {
      for_batches<Real>(stream, io.common_noise, [&]<class W>(const Philox<W>& philox, int place) {
        auto* to = normals_ + place / V::size * each_;
        for (int k = 0; k < io.num_particles; ++k) {
          for (int group = 0; group < groups_; ++group) draw_wholes(philox, {W(k)}, group, to++);
        }
      });
      make_normal(normals_, kPackedFilters / V::size * each_);
    }
    if (!has_uniforms_) return;
    for_batches<double>(stream, io.common_noise, [&]<class W>(const Philox<W>& philox, int place) {
      resampling_uniform(philox, W(0)).store_unaligned(uniforms_ + place);
    });
  }

  // Null if they were not drawn.
  Rows<Real> normals(uint32_t place, int state_size) const {
    if (each_ == 0) return {};
    return {reinterpret_cast<const Real*>(normals_ + place / V::size * each_) + place % V::size,
            groups_ * 4 * int{V::size}, V::size, state_size};
  }

  // Resampling::offset().
  double offset(const Io<Real>& io, uint32_t place, uint32_t item, const Stream& stream) const {
    return has_uniforms_ ? io.resampling.bounded(uniforms_[place])
                         : io.resampling.offset(io.batch, item, stream);
  }

 private:
  template <class T, class Body>
  static void for_batches(const Stream& first, bool common_noise, const Body& body) {
    using W = WordBatch<T, Arch>;
    Philox<W> philox(first);
    for (int place = 0; place < kPackedFilters; place += W::size) {
      if (!common_noise) philox.filter = counting_from<W>(first.filter + place);
      body(philox, place);
    }
  }

  int groups_ = 0, each_ = 0;  // fours of normals, for a particle and for a filter
  bool has_uniforms_ = false;
  V normals_[kPackedFilters / V::size * kPackedParticles][4];
  double uniforms_[kPackedFilters];
};

// advance_tile() for a few particles whose normals are given. It writes no padding. Each particle
// fills a batch, which rounds as a tile's does and costs no more than a scalar.
template <class Arch, Model M, class Real = typename M::Real>
void advance_few(const void* params, const Real* __restrict scratch, const TileTask<Real>& task) {
  using V = xsimd::batch<Real, Arch>;
  using State = RegisterState<V, M::kWidth>;
  const M model(*static_cast<const typename M::Params*>(params), scratch);
  const auto read = [](const Rows<Real>& rows, int k) __attribute__((always_inline)) {
    State state;
    SCIFUSE_UNROLL
    for (int d = 0; d < M::kWidth; ++d)
      state.set(d, d < rows.width ? V(rows[k][d * rows.stride]) : V(0));
    return state;
  };
  for (int k = 0; k < task.count; ++k) {
    const GivenNormals<State> noise{read(task.normals, k)};
    State next;
    const V change = advance(model, task.predict, task.state_size, read(task.from, k), next, noise);
    task.log_weights[k] = task.prior[k] + change.first();
    SCIFUSE_UNROLL
    for (int d = 0; d < M::kWidth; ++d) task.to[k * M::kWidth + d] = next[d].first();
  }
}

// weigh_tile() for each row of `log_weights`, which is kPadding long but need not be padded.
template <class Arch, class Real>
class PackedWeights {
  using V = xsimd::batch<Real, Arch>;

 public:
  PackedWeights(const Real* log_weights, int places, int count) : count_(count) {
    for (int place = 0; place < places; ++place) {
      const Real* own = log_weights + place * kPadding;
      Real peak = -infinity<Real>();
      for (int k = 0; k < count; ++k)
        peak = larger(peak, is_nan(own[k]) ? infinity<Real>() : own[k]);
      const TileScale<Real> scale(peak);
      exponent_[place] = scale.exponent;
      peak_[place] = scale.peak;
      // The lanes past a filter's end are overwritten by the next.
      for (int k = 0; k < count; k += V::size)
        scale.log2_weight(V::load_unaligned(own + k)).store_unaligned(wholes_ + place * count + k);
    }
    using Batches = Pack<V, 2>;
    Real* const end = wholes_ + places * count;
    std::fill_n(end, 2 * V::size, 0);
    for (Real* at = wholes_; at < end; at += 2 * V::size) {
      const Batches whole = TileScale<Real>::quantise(
          Math<Batches>::exp2({V::load_aligned(at), V::load_aligned(at + V::size)}));
      whole.lane[0].store_aligned(at);
      whole.lane[1].store_aligned(at + V::size);
    }
  }

  // Writes the cumulative weights.
  WeightSum sum(uint32_t place, double* cumulative) const {
    double total = 0;
    for (int k = 0; k < count_; ++k) cumulative[k] = total += wholes_[place * count_ + k];
    return {exponent_[place], total};
  }

  // All but the tile's sum.
  void describe(uint32_t place, WeighedTile<Real>& tile) const {
    V squares(0);
    for (int k = 0; k < count_; k += V::size) {
      using W = WordBatch<Real, Arch>;
      const V whole = xsimd::select(xsimd::batch_bool_cast<Real>(counting_from<W>(k) < W(count_)),
                                    V::load_unaligned(wholes_ + place * count_ + k), V(0));
      whole.store_aligned(tile.wholes() + k);
      squares = xsimd::fma(whole, whole, squares);
    }
    tile.peak = peak_[place];
    tile.squares = total_squares(exponent_[place], squares);
  }

 private:
  int count_;
  double exponent_[kPackedFilters];
  Real peak_[kPackedFilters];
  alignas(64) Real wholes_[kPackedFilters * kPackedParticles + kPadding];
};

}  // namespace scifuse::smc::cpu
