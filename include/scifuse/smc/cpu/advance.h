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
  const Real* prior;   // log-weights; it may be `log_weights`, and is padded as they are
  Real* to;            // rows of the model's width, or of the state's size if that is 0
  Real* log_weights;   // it and `to` are padded to kPadding
};

// More would spill the state, and take a longer model too long to compile.
template <Model M, class V>
constexpr int batches_abreast() {
  if (M::kWidth == 0 || M::kWidth > 4) return 1;
  if (Short<M>) return smaller<int>(4, kPadding / V::size);
  return DrawsFreely<M> || (M::kWidth > 2 && sizeof(V) < 64) ? 1 : 2;
}

template <class Arch, Model M, class Real = typename M::Real>
void advance_tile(const void* params, const Real* __restrict scratch, const TileTask<Real>& given) {
  using V = xsimd::batch<Real, Arch>;
  constexpr int kWidth = M::kWidth, kBatches = batches_abreast<M, V>(), kLanes = kBatches * V::size;
  using Reader = BatchReader<V, kWidth, kBatches>;
  const M model(*static_cast<const typename M::Params*>(params), scratch);
  const TileTask<Real> task = given;  // a copy, which the stores cannot alias
  Reader particles(task.from, task.count);
  const auto advance_batches = [&](int64_t k, const auto& noise) __attribute__((always_inline)) {
    typename Reader::State state, next;
    particles.read(k, state);
    const auto store = [&] __attribute__((always_inline)) {
      SCIFUSE_UNROLL
      for (int n = 0; n < kBatches; ++n) {
        const int64_t at = k + n * V::size;
        store_state<kWidth>(task.to + at * (kWidth > 0 ? kWidth : task.state_size), task.state_size,
                            next, n);
      }
    };
    auto log_likelihood = advance(model, task.predict, task.state_size, state, next, noise, store);
    SCIFUSE_UNROLL
    for (int n = 0; n < kBatches; ++n) {
      const int64_t at = k + n * V::size;
      (V::load_unaligned(task.prior + at) + batch_of(log_likelihood, n))
          .store_unaligned(task.log_weights + at);
    }
  };
  // Calls are made between runs, since one in the inner loop would spill its registers.
  const auto advance_runs = [&](auto& noise) __attribute__((always_inline)) {
    for (int first = 0; first < task.count; first += kRun) {
      particles.begin_run(first);
      noise.begin_run(first);
      const int end = smaller(first + kRun, task.count);
      for (int64_t k = first; k < end; k += kLanes) {
        noise.move_to(k);
        advance_batches(k, noise);
      }
    }
  };
  if (!DrawsFreely<M> && task.normals.data) {
    if constexpr (!DrawsFreely<M>) {
      Reader normals(task.normals, task.count);
      GivenNoise noise(normals);
      advance_runs(noise);
    }
  } else {
    DrawnNoise<V, kBatches, !DrawsFreely<M> && kWidth != 0> noise(
        task.stream, task.first_particle, round_up(task.count, kLanes),
        task.predict ? task.state_size : 0);
    advance_runs(noise);
  }
  std::fill(task.log_weights + task.count, task.log_weights + round_up(task.count, kPadding),
            -infinity<Real>());
}

}  // namespace scifuse::smc::cpu
