// Runs the model on one tile, a few SIMD batches of particles at a time.
#pragma once

#include "scifuse/smc/cpu/noise.h"
#include "scifuse/smc/cpu/rows.h"
#include "scifuse/smc/model.h"

namespace scifuse::smc::cpu {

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
  Real* log_weights;   // from prior to posterior; it and `to` are padded to kPadding
};

// More would spill a wider state, and take a longer model too long to compile.
template <Model M>
constexpr int batches_abreast(int lanes) {
  if (M::kWidth == 0 || M::kWidth > 4) return 1;
  return Short<M> ? smaller(4, kPadding / lanes) : DrawsFreely<M> ? 1 : 2;
}

template <class Arch, Model M, class Real = typename M::Real>
void advance_tile(const M& prepared, const TileTask<Real>& given) {
  using V = xsimd::batch<Real, Arch>;
  constexpr int kWidth = M::kWidth, kBatches = batches_abreast<M>(V::size),
                kLanes = kBatches * V::size;
  using Reader = BatchReader<V, kWidth, kBatches>;
  const M model = prepared;  // copies, which the stores cannot alias
  const TileTask<Real> task = given;
  Reader particles(task.from, task.count);
  const auto advance_batches = [&](int k, const auto& noise) __attribute__((always_inline)) {
    typename Reader::State state, next;
    particles.read(k, state);
    auto log_likelihood = advance(model, task.predict, task.state_size, state, next, noise);
    SCIFUSE_UNROLL
    for (int n = 0; n < kBatches; ++n, k += V::size) {
      (V::load_unaligned(task.log_weights + k) + batch_of(log_likelihood, n))
          .store_unaligned(task.log_weights + k);
      store_state<kWidth>(task.to + k * (kWidth > 0 ? kWidth : task.state_size), task.state_size,
                          next, n);
    }
  };
  if (!DrawsFreely<M> && task.normals.data) {
    if constexpr (!DrawsFreely<M>) {
      Reader normals(task.normals, task.count);
      for (int k = 0; k < task.count; k += kLanes) {
        GivenNoise<Abreast<V, kBatches>, Reader::kCapacity> noise;
        normals.read(k, noise.state);
        advance_batches(k, noise);
      }
    }
  } else {
    DrawnNoise<V, kBatches> noise(task.stream, task.first_particle, round_up(task.count, kLanes));
    for (int k = 0; k < task.count; k += kLanes) {
      noise.move_to(k);
      advance_batches(k, noise);
    }
  }
  std::fill(task.log_weights + task.count, task.log_weights + round_up(task.count, kPadding),
            -infinity<Real>());
}

}  // namespace scifuse::smc::cpu
