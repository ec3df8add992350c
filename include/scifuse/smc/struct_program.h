// Makes a Program (traced.h) of a user's struct, so that it runs as a traced model does.
#pragma once

#include "scifuse/smc/struct_model.h"
#include "scifuse/smc/traced.h"

namespace scifuse::smc {

// The draws of one lane of a Particles. Each takes a group of its own.
template <class Own>
class Rng {
  using V = typename Own::V;

 public:
  SCIFUSE_INLINE Rng(Own& own, int lane) : own_(own), lane_(lane) {}

  // Four cost about as much as one.
  template <int N>
  SCIFUSE_INLINE void normals(V (&z)[N]) {
    if constexpr (N >= 4) {
      SCIFUSE_UNROLL
      for (int first = 0; first < N / 4 * 4; first += 4) draw<4>(z + first);
    }
    if constexpr (N % 4 > 0) draw<N % 4>(z + N / 4 * 4);
  }

  SCIFUSE_INLINE V normal() {
    V z[1];
    normals(z);
    return z[0];
  }

  SCIFUSE_INLINE V uniform() { return fn::uniform(next_site()); }
  SCIFUSE_INLINE V gamma(const V& shape) { return fn::gamma(next_site(), shape); }
  SCIFUSE_INLINE V von_mises(const V& kappa) { return fn::von_mises(next_site(), kappa); }
  SCIFUSE_INLINE V poisson(const V& mean) { return fn::poisson(next_site(), mean); }
  SCIFUSE_INLINE V binomial(const V& n, const V& p) { return fn::binomial(next_site(), n, p); }

 private:
  // Every lane asks for the draws of all, and the compiler makes them once.
  template <int N>
  SCIFUSE_INLINE void draw(V* z) {
    V all[N == 3 ? 4 : N][Own::L];
    own_.normals(all);
    SCIFUSE_UNROLL
    for (int n = 0; n < N; ++n) z[n] = all[n][lane_];
  }

  SCIFUSE_INLINE auto next_site() {
    const auto site = own_.site(lane_);
    ++own_.group;
    return site;
  }

  Own& own_;
  int lane_;
};

template <StructModel M>
struct StructProgram {
  using Real = typename M::Real;
  using Params = CustomParams<2 + kStructWords<M>>;
  using Shared = StructShared<M>;
  static constexpr int kSize = M::kStateSize;
  static constexpr bool kHeavy = StructTraits<M>::kHeavy;
  static constexpr int kMostLanes = kHeavy ? 1 : lanes_for<Real>(1);
  static constexpr bool kCarries = false, kShort = false;

  static constexpr bool kGuided = requires { requires M::kGuided; };
  static constexpr bool kPrepares = requires(M model, const Now<M>& now) { model.prepare(now); };

  template <class Team>
  static SCIFUSE_INLINE void prepare_filter(const Params& params, const BatchShape& batch,
                                            const Occasion& now, Shared& shared) {
    if (!kPrepares && Team::rank() == 0) load(params, batch, now.item, shared.model);
  }

  template <class Team>
  static SCIFUSE_INLINE void prepare_step(const Params& params, const BatchShape& batch,
                                          const Occasion& now, Shared& shared) {
    if (Team::rank() > 0) return;
    const auto read_row = [&](const ModelArray& array, int size, Real* row) {
      const fn::Table table{array, array.strided.offset(batch, now.item)};
      const bool present = now.step < array.size[0];  // an empty series still starts
      for (int k = 0; k < size; ++k)
        row[k] = present ? table.read<Real>(table.place<int64_t>(now.step, k)) : quiet_nan<Real>();
    };
    shared.now.t = static_cast<double>(params.time_of(now.item) + now.step);
    read_row(params.array[0], M::kObservationSize, shared.now.y);
    read_row(params.array[1], StructTraits<M>::kInputSize, shared.now.u);
    if constexpr (kPrepares) {
      load(params, batch, now.item, shared.model);
      shared.model.prepare(shared.now);
    }
  }

  template <class Own>
  static SCIFUSE_INLINE void initial(const Params&, const Shared& shared, Own& own) {
    for_lanes(own, [&](auto* x, auto& rng, auto&)
                       __attribute__((always_inline)) { shared.model.initial(x, rng); });
  }

  template <class Own>
  static SCIFUSE_INLINE void transition(const Params&, const Shared& shared, Own& own) {
    for_lanes(own, [&](auto* x, auto& rng, auto&) __attribute__((always_inline)) {
      shared.model.transition(x, shared.now, rng);
    });
  }

  template <class Own>
  static SCIFUSE_INLINE void proposal(const Params&, const Shared& shared, Own& own) {
    if constexpr (kGuided) {
      for_lanes(own, [&](auto* x, auto& rng, auto& log_weight) __attribute__((always_inline)) {
        log_weight += shared.model.proposal(x, shared.now, rng);
      });
    }
  }

  template <class Own>
  static SCIFUSE_INLINE void report(const Params&, const Shared&, Own&) {}

  template <class Own>
  static SCIFUSE_INLINE void log_likelihood(const Params&, const Shared& shared, Own& own) {
    for_lanes(own, [&](const auto* x, auto&, auto& log_weight) __attribute__((always_inline)) {
      log_weight += shared.model.log_likelihood(x, shared.now);
    });
  }

 private:
  static SCIFUSE_INLINE void load(const Params& params, const BatchShape& batch, uint32_t item,
                                  M& model) {
    void* const to = &model;
    if (const Strided& models = params.array[2].strided; models.data) {
      memcpy(to, models.at<float>(batch, item), sizeof(M));
      return;
    }
    double words[kStructWords<M>];
    for (int k = 0; k < kStructWords<M>; ++k) words[k] = params.array[2 + k].number;
    memcpy(to, words, sizeof(M));
  }

  template <class Own, class Method>
  static SCIFUSE_INLINE void for_lanes(Own& own, const Method& method) {
    const uint32_t first_group = own.group;
    SCIFUSE_UNROLL
    for (int k = 0; k < Own::L; ++k) {
      own.group = first_group;
      Rng<Own> rng(own, k);
      typename Own::V x[kSize];
      SCIFUSE_UNROLL
      for (int d = 0; d < kSize; ++d) x[d] = own.x[d][k];
      method(x, rng, own.log_weight[k]);
      SCIFUSE_UNROLL
      for (int d = 0; d < kSize; ++d) own.x[d][k] = x[d];
    }
  }
};

}  // namespace scifuse::smc
