// Runs the model on one tile, a SIMD batch of particles at a time.
#pragma once

#include <algorithm>
#include <cstring>

#include "scifuse/smc/cpu/lanes.h"
#include "scifuse/smc/limits.h"
#include "scifuse/smc/model.h"

namespace scifuse::smc::cpu {

// Row k is row index[k] of the array or, with no index, row k.
template <class Real>
struct Rows {
  const Real* data;
  int64_t row_stride;
  int64_t stride;
  int width;
  const int32_t* index = nullptr;

  SCIFUSE_INLINE const Real* operator[](int k) const {
    return data + (index ? index[k] : k) * row_stride;
  }

  // Copies `count` rows from `first` to dense ones of `size`, padded with zeros. `Width` is the
  // size to specialise for.
  template <int Width>
  SCIFUSE_INLINE void copy(int first, int count, Real* to, int64_t size) const {
    const Rows rows = *this;  // which the stores cannot then alias
    if (stride == 1 && width == Width && size == Width && row_stride == Width && index) {
      const int32_t* const sources = index + first;
#pragma GCC unroll 8
      for (int64_t k = 0; k < count; ++k) {
        std::memcpy(to + k * Width, rows.data + int64_t{sources[k]} * Width, Width * sizeof(Real));
      }
      return;
    }
    int k = 0;
    if (stride == 1 && width >= size && (Width == 0 || width == Width)) {
      // A padded row spills into the next, which is written after it, so only the last is cut.
      const int64_t whole = Width > 0 ? Width : size;
      for (; k < count - 1; ++k) std::memcpy(to + k * size, rows[first + k], whole * sizeof(Real));
    }
    if (width < size) std::fill_n(to, count * size, Real(0));
    for (int64_t d = 0; d < smaller<int64_t>(width, size); ++d) {
      for (int r = k; r < count; ++r) to[r * size + d] = rows[first + r][d * rows.stride];
    }
  }
};

// Hands out a tile's rows as SIMD batches, in order. Rows that are not dense pass through a buffer.
template <class V, int Width>
class BatchReader {
 public:
  using Real = typename V::value_type;
  using State = RegisterState<V, (Width > 0 ? Width : kMaxComponents)>;

  SCIFUSE_INLINE BatchReader(const Rows<Real>& rows, int count)
      : rows_(rows),
        count_(count),
        in_place_(!rows.index && rows.stride == 1 && rows.width == Width && rows.row_stride == Width
                      ? count & -kBuffered
                      : 0) {}

  // Lanes past the end are zero.
  SCIFUSE_INLINE void read(int k, State& state) {
    if constexpr (Width > 0) {
      if (k >= in_place_ && k % kBuffered == 0) refill(k);
      load_rows(k < in_place_ ? rows_.data + k * Width : buffer_ + k % kBuffered * Width,
                state.component);
    } else {
      Real column[V::size] = {};
      const int lanes = smaller(int{V::size}, count_ - k);
      for (int d = 0; d < round_up(rows_.width, 4); ++d) {
        for (int r = 0; r < lanes; ++r)
          column[r] = d < rows_.width ? rows_[k + r][d * rows_.stride] : 0;
        state.component[d] = V::load_unaligned(column);
      }
    }
  }

 private:
  // Enough that a row's store has retired before it is loaded, and few enough to stay in L1.
  static constexpr int kBuffered = 128;

  SCIFUSE_COLD void refill(int k) {
    const int count = smaller(kBuffered, count_ - k);
    rows_.template copy<Width>(k, count, buffer_, Width);
    if (rows_.index && k + kBuffered < count_) {
      // Ancestors mostly rise, so the next ones lie here.
      prefetch(rows_[k + kBuffered], kBuffered * Width * sizeof(Real));
    }
    std::fill(buffer_ + count * Width, buffer_ + round_up(count, int{V::size}) * Width, Real(0));
  }

  Rows<Real> rows_;
  int count_;
  int in_place_;
  alignas(64) Real buffer_[larger(Width, 1) * kBuffered];
};

// Writes a row for every lane.
template <int Width, class Real, class V, int Capacity>
SCIFUSE_INLINE void store_state(Real* rows, int size, RegisterState<V, Capacity>& state) {
  if constexpr (Width > 0) {
    store_rows(rows, state.component);
  } else {
    Real column[V::size];
    for (int d = 0; d < size; ++d) {
      state.component[d].store_unaligned(column);
      for (int k = 0; k < int{V::size}; ++k) rows[k * size + d] = column[k];
    }
  }
}

// Draws for a run of batches at once, in three short loops. As one chain with the model, each batch
// would be too long for the processor to overlap with the next.
template <class V>
class DrawnNoise {
  using W = WordBatch<typename V::value_type, typename V::arch_type>;

 public:
  SCIFUSE_INLINE DrawnNoise(const Stream& stream, int first_particle, int count)
      : stream_(stream), philox_(stream), first_particle_(first_particle), count_(count) {}

  // The batches come in order.
  SCIFUSE_INLINE void move_to(int particle) {
    batch_ = static_cast<unsigned>(particle) / V::size % kBatches;
    if (batch_ > 0) return;
    first_ = particle;
    drawn_ = 0;
  }

  template <int N>
  SCIFUSE_INLINE void normals(int group, V (&z)[N]) const {
    const int place = place_of(group);
    if (place < 0) return draw_alone(group, z);
    if ((drawn_ >> place & 1) == 0) draw<N>(group);
    const unsigned own = batch_ * V::size;
    const V* kept = kept_[place][(own / Sharing<N>::kSpan * 32 + own % 32) / V::size] +
                    Sharing<N>::first_element(own);
    SCIFUSE_UNROLL
    for (int k = 0; k < N; ++k) z[k] = kept[k];
  }

  SCIFUSE_INLINE const Stream& own_stream() const { return stream_; }
  SCIFUSE_INLINE W particle_of(int) const { return counting_from<W>(particle()); }

 private:
  static constexpr int kBatches = 512 / sizeof(V) * 2, kGroups = 8;
  // More batches overlap more of Philox's chains, until they no longer fit the registers.
  static constexpr int kTogether = 2;

  static_assert(kBatches * V::size % Sharing<1>::kSpan == 0);

  // The first groups are kept, and so is the first of each further method.
  static SCIFUSE_INLINE int place_of(int group) {
    if (group < kGroups) return group;
    return group % (1 << kMethodShift) == 0 ? kGroups - 1 + (group >> kMethodShift) : -1;
  }

  SCIFUSE_INLINE int particle() const { return first_particle_ + first_ + batch_ * V::size; }

  // For the leaders of Sharing<N>.
  template <int N>
  SCIFUSE_COLD void draw(int group) const {
    constexpr int kSpan = Sharing<N>::kSpan, kLanes = V::size;
    const int first = first_particle_ + first_, count = smaller(kBatches * kLanes, count_ - first_),
              batches = ceil_div(count / kSpan * 32 + smaller(count % kSpan, 32), kLanes);
    auto* const kept = kept_[place_of(group)];
    for (int b = 0; b < batches; b += kTogether) {
      W particle[kTogether];
      SCIFUSE_UNROLL
      for (int n = 0; n < kTogether; ++n) {
        const unsigned rank = (b + n) * kLanes;
        particle[n] = counting_from<W>(first + rank / 32 * kSpan + rank % 32);
      }
      draw_wholes(philox_, particle, group, kept + b);
    }
    // The root is slow, but runs beside the sine and cosine.
    for (int b = 0; b < batches; ++b) {
      kept[b][0] = squared_radius(kept[b][0]);
      kept[b][2] = squared_radius(kept[b][2]);
    }
    for (int b = 0; b < batches; ++b) {
      SCIFUSE_UNROLL
      for (int e = 0; e < 4; e += 2) {
        V radius = Math<V>::sqrt(kept[b][e]);
        rotate(radius, kept[b][e + 1]);
        kept[b][e] = radius;
      }
    }
    drawn_ |= 1U << place_of(group);
  }

  template <int N>
  SCIFUSE_COLD void draw_alone(int group, V (&z)[N]) const {
    draw_normals(stream_, counting_from<W>(Sharing<N>::leader(particle())), group,
                 Sharing<N>::first_element(particle()), z);
  }

  Stream stream_;
  Philox<W> philox_;
  int first_particle_, count_;
  int first_ = 0;
  unsigned batch_ = 0;
  mutable unsigned drawn_ = 0;  // a bit for each group
  mutable V kept_[kGroups + 2][kBatches][4];
};

template <class V, int Capacity>
struct GivenNoise {
  RegisterState<V, Capacity> state;

  SCIFUSE_INLINE void normals(int group, V (&z)[4]) const {
    constexpr int kGroup = smaller(4, Capacity);
    SCIFUSE_UNROLL
    for (int k = 0; k < kGroup; ++k) z[k] = state[4 * group + k];
  }
};

template <class Real>
struct TileTask {
  bool predict;
  Stream stream;
  int first_particle;
  int count;
  int state_size;
  Rows<Real> from;
  Rows<Real> normals;  // null to draw them
  Real* to;            // rows of the model's width, or of the state's size if that is 0
  Real* log_weights;   // from prior to posterior; it and `to` have room for whole batches
};

template <class Arch, Model M, class Real = typename M::Real>
void advance_tile(const M& prepared, const TileTask<Real>& given) {
  using V = xsimd::batch<Real, Arch>;
  using Reader = BatchReader<V, M::kWidth>;
  constexpr int kLanes = V::size, kWidth = M::kWidth;
  const M model = prepared;  // copies, which the stores cannot alias
  const TileTask<Real> task = given;
  Reader particles(task.from, task.count);
  const auto advance_batch = [&](int k, const auto& noise) __attribute__((always_inline)) {
    typename Reader::State state, next;
    particles.read(k, state);
    const V log_likelihood = advance(model, task.predict, task.state_size, state, next, noise);
    (V::load_unaligned(task.log_weights + k) + log_likelihood)
        .store_unaligned(task.log_weights + k);
    store_state<kWidth>(task.to + k * (kWidth > 0 ? kWidth : task.state_size), task.state_size,
                        next);
  };
  if (!DrawsFreely<M> && task.normals.data) {
    if constexpr (!DrawsFreely<M>) {
      Reader normals(task.normals, task.count);
      for (int k = 0; k < task.count; k += kLanes) {
        GivenNoise<V, (kWidth > 0 ? kWidth : kMaxComponents)> noise;
        normals.read(k, noise.state);
        advance_batch(k, noise);
      }
    }
  } else {
    DrawnNoise<V> noise(task.stream, task.first_particle, task.count);
    for (int k = 0; k < task.count; k += kLanes) {
      noise.move_to(k);
      advance_batch(k, noise);
    }
  }
  std::fill(task.log_weights + task.count, task.log_weights + round_up(task.count, kPadding),
            -infinity<Real>());
}

}  // namespace scifuse::smc::cpu
