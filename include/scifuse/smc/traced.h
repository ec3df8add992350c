// Makes a model (model.h) of the Program that the Python package writes for a user's class.
//
// What all of a filter's particles have in common is computed in double by the Program's
// prepare_filter() and prepare_step(), and kept in Shared. Its other functions each change a
// Particles in place.
#pragma once

#include "scifuse/smc/model.h"
#include "scifuse/smc/samplers.h"
#include "scifuse/smc/tables.h"

// Repeats a statement for each of the particles, or batches of them, that advance together. On the
// CPU a long program has one, and loops would slow its compiler.
#if defined(SCIFUSE_LONG_PROGRAM) && !defined(__CUDACC__)
#define SCIFUSE_EACH if constexpr (constexpr int k = 0; L == 1)
#else
#define SCIFUSE_EACH \
  SCIFUSE_UNROLL     \
  for (int k = 0; k < L; ++k)
#endif

namespace scifuse::smc {

template <class Real, int Doubles, int Reals>
struct alignas(16) TracedShared {
  Real starts, observed;  // 0 or 1
  double wide[Doubles];
  Real own[Reals];
};

template <class Number, int Size, class Noise>
struct Particles : Unpacked<Number> {
  using V = typename Unpacked<Number>::V;
  static constexpr int L = Unpacked<Number>::kLanes;

  const Noise& noise;
  V x[Size][L];
  V log_weight[L];
  uint32_t group;  // the next that is free

  template <int N>
  SCIFUSE_INLINE void normals(V (&z)[N][L]) {
    Number drawn[N];
    noise.normals(static_cast<int>(group++), drawn);
    SCIFUSE_UNROLL
    for (int n = 0; n < N; ++n) {
      SCIFUSE_EACH z[n][k] = this->lane(drawn[n], k);
    }
  }

  SCIFUSE_INLINE auto site(int k) const {
    const auto particle = noise.particle_of(k);
    return fn::Site<V, decltype(particle + particle)>{noise.own_stream(), particle, group};
  }

  // Each method has its own groups. One that runs out of them fails the filter.
  template <class Method>
  SCIFUSE_INLINE void run(uint32_t index, Method method) {
    group = index << kMethodShift;
    method();
    if (group - (index << kMethodShift) <= 1U << kAttemptShift) return;
    SCIFUSE_EACH log_weight[k] = fn::nan<V>();
  }
};

template <class Program, int Width>
class Traced {
 public:
  using Real = typename Program::Real;
  using Params = typename Program::Params;
  using Shared = typename Program::Shared;
  static constexpr int kWidth = Width;
  static constexpr bool kHeavy = Program::kHeavy, kDrawsFreely = true, kShort = Program::kShort;
  // Columns that are only carried along, such as scores, leave registers for twice the lanes.
  static constexpr int kLanes =
      Width == 0
          ? 1
          : smaller(Program::kMostLanes, lanes_for<Real>(Program::kCarries ? Width / 2 : Width));

  static SCIFUSE_INLINE int scratch_size(const Params&) { return sizeof(Shared) / sizeof(Real); }
  static SCIFUSE_INLINE int parts(const Params&, const Occasion& now) { return now.fresh ? 2 : 1; }

  template <class Team>
  static SCIFUSE_INLINE void prepare(int part, const Params& params, const BatchShape& batch,
                                     const Occasion& now, Real* scratch) {
    Shared& shared = *reinterpret_cast<Shared*>(scratch);
    if (part > 0) return Program::template prepare_filter<Team>(params, batch, now, shared);
    const ModelArray& y = params.array[0];
    const bool observed =
        fn::is_observed({y, y.strided.offset(batch, now.item)}, static_cast<double>(now.step));
    Program::template prepare_step<Team>(params, batch, now, shared);
    if (Team::rank() > 0) return;
    shared.starts = params.starts && now.step == 0 ? 1 : 0;
    shared.observed = observed ? 1 : 0;
  }

  SCIFUSE_INLINE Traced(const Params& params, const Real* scratch)
      : params_(params), shared_(*reinterpret_cast<const Shared*>(scratch)) {}

  SCIFUSE_INLINE WeightSum constant() const { return {0, kWeightUnit}; }

  template <class State, class Next, class Noise, class Number = typename State::Number>
  SCIFUSE_INLINE Number advance(bool predict, const State& state, Next& next,
                                const Noise& noise) const {
    using Own = Particles<Number, kSize, Noise>;
    constexpr int L = Own::L;
    const Number zero = Math<Number>::splat(0);
    Own own{{}, noise};
    for_components<0, kSize>([&](int d) __attribute__((always_inline)) {
      Number component = state[d];
      SCIFUSE_EACH own.x[d][k] = Own::lane(component, k);
    });
    SCIFUSE_EACH own.log_weight[k] = typename Own::V(-0.0);  // which adds nothing

    const bool observed = shared_.observed != 0;
    if (shared_.starts != 0) own.run(1, [&] { Program::initial(params_, shared_, own); });
    if (predict && Program::kGuided && observed) {
      own.run(0, [&] { Program::proposal(params_, shared_, own); });
    } else if (predict) {
      own.run(0, [&] { Program::transition(params_, shared_, own); });
    }
    own.run(2, [&] { Program::report(params_, shared_, own); });
    if (observed) {
      Program::log_likelihood(params_, shared_, own);
    } else {
#ifdef __CUDA_ARCH__
      // Adds zero. With nothing to do here, the zeros would be loaded before the branch.
      SCIFUSE_EACH own.log_weight[k] += *static_cast<const volatile Real*>(&shared_.observed);
#endif
    }

    Number result = zero;
    for_components<0, round_up(larger(Width, kSize), run_of<Next>())>(
        [&](int d) __attribute__((always_inline)) {
          SCIFUSE_EACH Own::lane(result, k) = own.x[smaller(d, kSize - 1)][k];
          next.set(d, d < kSize ? result : zero);
        });
    SCIFUSE_EACH Own::lane(result, k) = own.log_weight[k];
    return result;
  }

 private:
  static constexpr int kSize = Program::kSize;

  // Written out, so that the state can stay in registers at any size.
  template <int First, int End, class Visit>
  static SCIFUSE_INLINE void for_components(const Visit& visit) {
    if constexpr (End - First == 1) {
      visit(First);
    } else {
      for_components<First, (First + End) / 2>(visit);
      for_components<(First + End) / 2, End>(visit);
    }
  }

  const Params& params_;
  const Shared& shared_;
};

}  // namespace scifuse::smc
