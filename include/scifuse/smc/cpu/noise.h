// A tile's normals, drawn or given.
#pragma once

#include "scifuse/smc/cpu/rows.h"

namespace scifuse::smc::cpu {

// One element of both pairs of each of N batches.
template <int N, class V>
SCIFUSE_INLINE Pack<V, 2 * N> load_pairs(const V (*from)[4], int element) {
  return Pack<V, 2 * N>::from([&](int n) { return from[n / 2][n % 2 * 2 + element]; });
}

template <int N, class V>
SCIFUSE_INLINE void store_pairs(V (*to)[4], int element, const Pack<V, N>& x) {
  SCIFUSE_UNROLL
  for (int n = 0; n < N; ++n) to[n / 2][n % 2 * 2 + element] = x.lane[n];
}

template <int Pair, int N, class V>
SCIFUSE_INLINE Pack<V, N> root_of(Pack<V, N> x) {
  SCIFUSE_UNROLL
  for (int n = Pair; n < N; n += 2) x.lane[n] = Math<V>::sqrt(x.lane[n]);
  return x;
}

// Turns the results of draw_wholes() into normals. `batches` is rounded up to an even number.
template <class V>
SCIFUSE_INLINE void make_normal(V (*kept)[4], int batches) {
  constexpr int kRotated = sizeof(V) == 64 ? 2 : 1;  // more would spill
  // The roots are slow, so half of them run beside the logarithms and half beside the sines.
  for (int64_t b = 0; b < batches; b += 2)
    store_pairs(kept + b, 0, root_of<0>(squared_radius(load_pairs<2>(kept + b, 0))));
  for (int64_t b = 0; b < batches; b += kRotated) {
    auto radius = root_of<1>(load_pairs<kRotated>(kept + b, 0)),
         angle = load_pairs<kRotated>(kept + b, 1);
    rotate(radius, angle);
    store_pairs(kept + b, 0, radius);
    store_pairs(kept + b, 1, angle);
  }
}

// Draws for a run of batches at once, in three short loops. As one chain with the model, each batch
// would be too long for the processor to overlap with the next. `Ahead` is for a model
// that takes one normal for each component; any other's are drawn when it first asks for them.
template <class V, int Batches, bool Ahead>
class DrawnNoise {
  using W = WordBatch<typename V::value_type, typename V::arch_type>;

 public:
  SCIFUSE_INLINE DrawnNoise(const Stream& stream, int first_particle, int count, int components)
      : stream_(stream),
        philox_(stream),
        first_particle_(first_particle),
        count_(count),
        components_(components) {}

  SCIFUSE_INLINE void begin_run(int particle) {
    if (particle % (kBatches * V::size) > 0) return;
    first_ = particle;
    drawn_ = 0;
    for (int group = 0; Ahead && 4 * group < components_; ++group) draw<4>(group);
  }

  // To the next `Batches`.
  SCIFUSE_INLINE void move_to(int particle) {
    batch_ = static_cast<unsigned>(particle) / V::size % kBatches;
  }

  template <int N>
  SCIFUSE_INLINE void normals(int group, Abreast<V, Batches> (&z)[N]) const {
    const int place = Ahead ? group : place_of(group);
    if (!Ahead && place >= 0 && (drawn_ >> place & 1) == 0) draw<N>(group);
    // They lie among the same 32 particles, and so take the same elements.
    const unsigned own = batch_ * V::size;
    SCIFUSE_UNROLL
    for (int n = 0; n < Batches; ++n) {
      V alone[N];
      const V* found = alone;
      if (!Ahead && place < 0) {
        draw_alone(group, particle(n), alone);
      } else {
        found = kept_[place][(own / Sharing<N>::kSpan * 32 + own % 32) / V::size + n] +
                Sharing<N>::first_element(own);
      }
      SCIFUSE_UNROLL
      for (int k = 0; k < N; ++k) batch_of(z[k], n) = found[k];
    }
  }

  SCIFUSE_INLINE const Stream& own_stream() const { return stream_; }
  SCIFUSE_INLINE W particle_of(int n) const { return counting_from<W>(particle(n)); }

 private:
  static constexpr int kBatches = 512 / sizeof(V) * 2, kGroups = 8;
  // More batches overlap more of Philox's chains, until they no longer fit the registers.
  static constexpr int kTogether = 2;

  static_assert(kBatches * V::size % Sharing<1>::kSpan == 0 && Batches * V::size <= 32);

  // The first groups are kept, and so is the first of each further method.
  static SCIFUSE_INLINE int place_of(int group) {
    if (group < kGroups) return group;
    return group % (1 << kMethodShift) == 0 ? kGroups - 1 + (group >> kMethodShift) : -1;
  }

  SCIFUSE_INLINE int particle(int n) const {
    return first_particle_ + first_ + (batch_ + n) * V::size;
  }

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
    make_normal(kept, batches);
    drawn_ |= 1U << place_of(group);
  }

  template <int N>
  SCIFUSE_COLD void draw_alone(int group, int particle, V (&z)[N]) const {
    draw_normals(stream_, counting_from<W>(Sharing<N>::leader(particle)), group,
                 Sharing<N>::first_element(particle), z);
  }

  Stream stream_;
  Philox<W> philox_;
  int first_particle_, count_, components_;
  int first_ = 0;
  unsigned batch_ = 0;
  mutable unsigned drawn_ = 0;  // a bit for each group
  mutable V kept_[kGroups + 2][kBatches][4];
};

// One normal for each component.
template <class State>
struct GivenNormals {
  State state;

  SCIFUSE_INLINE void normals(int group, typename State::Number (&z)[4]) const {
    constexpr int kGroup = smaller<int>(4, std::extent_v<decltype(State::component)>);
    SCIFUSE_UNROLL
    for (int k = 0; k < kGroup; ++k) z[k] = state[4 * group + k];
  }
};

template <class Reader>
class GivenNoise : public GivenNormals<typename Reader::State> {
 public:
  SCIFUSE_INLINE explicit GivenNoise(Reader& reader) : reader_(reader) {}

  SCIFUSE_INLINE void begin_run(int particle) { reader_.begin_run(particle); }
  SCIFUSE_INLINE void move_to(int particle) { reader_.read(particle, this->state); }

 private:
  Reader& reader_;
};

}  // namespace scifuse::smc::cpu
