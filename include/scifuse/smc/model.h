// What the kernels and CPU loops ask of a model.
#pragma once

#include "scifuse/smc/weights.h"
#include "scifuse/strided.h"

namespace scifuse::smc {

// Which filter and which of the call's observations to prepare for.
struct Occasion {
  uint32_t item;
  int64_t step;
  bool fresh;  // if not, the scratch holds what was prepared for an earlier step of this model
};

// A model is a view of one filter's parameters at one time, which prepare() first turns into
// `scratch`, which is aligned to 16 bytes. That work comes in independent parts, which different
// teams may do at once.
//
//   kWidth      state components held in registers, those past the state's size being zero; or 0
//               for a state of run-time size, which stays in memory
//   kLanes      particles that a GPU thread advances together: 1, 2, 4 or, at width 1, 8
//   kHeavy      whether a particle's step takes hundreds of instructions; kLanes is then 1 or 2
//   transition(x, next, noise)   reads x[d], calls next.set(d, value) and noise.normals(group, z)
//   log_likelihood(x)            less the logarithm of constant(), the factor no particle affects
//
// The last two are generic over the number type. In their place a model may have
// advance(predict, x, next, noise), which does both and returns the change in log-weight.
// On a GPU a whole warp must read x and set next together, as run_of() says. Resampling copies a
// state's words and never looks at them, so a model may keep a particle's own parameters among its
// components.
template <class M>
concept Model = requires(const typename M::Params& params, const BatchShape& batch,
                         const Occasion& occasion, typename M::Real* scratch, const M& model) {
  M::kWidth;
  M::kLanes;
  M::kHeavy;
  M::scratch_size(params);
  M::parts(params, occasion);
  M::template prepare<SoloTeam>(int{}, params, batch, occasion, scratch);
  M(params, scratch);
  WeightSum{model.constant()};
};

// Such a model takes no normals from the caller, so it may draw anything, in any order.
template <class M>
concept DrawsFreely = M::kDrawsFreely;

// Such a model can take sixteen particles at once: it compiles quickly, and needs few registers.
template <class M>
concept Short = M::kShort;

// The kWidth that a plan asks for. It asks for 0 instead where a block's shared memory is short.
SCIFUSE_INLINE constexpr int planned_width(int state_size, bool custom_on_cpu) {
  if (state_size < 1 || state_size > 16) return 0;
  if (custom_on_cpu && state_size > 8) return round_up(state_size, 4);
  int width = custom_on_cpu ? 1 : 2;
  while (width < state_size) width *= 2;
  return width;
}

// More lanes share each parameter load, but cost registers.
template <class Real>
SCIFUSE_INLINE constexpr int lanes_for(int width) {
  if (width == 1 && sizeof(Real) == 4) return 8;
  return width * sizeof(Real) > 32 ? 1 : sizeof(Real) == 4 && width > 0 && width <= 4 ? 4 : 2;
}

// Or, where several teams share the parts, every stride-th from `first`.
template <class M, class Team>
SCIFUSE_INLINE void prepare_all(const typename M::Params& params, const BatchShape& batch,
                                const Occasion& occasion, typename M::Real* scratch, int first = 0,
                                int stride = 1) {
  SCIFUSE_NO_UNROLL
  for (int part = first; part < M::parts(params, occasion); part += stride) {
    M::template prepare<Team>(part, params, batch, occasion, scratch);
  }
}

struct DoNothing {
  SCIFUSE_INLINE void operator()() const {}
};

// Calls moved() as soon as `next` is complete.
template <class M, class State, class Next, class Noise, class Moved = DoNothing>
SCIFUSE_INLINE auto advance(const M& model, bool predict, int state_size, const State& state,
                            Next& next, const Noise& noise, Moved moved = {}) {
  if constexpr (requires { model.advance(predict, state, next, noise); }) {
    const auto change = model.advance(predict, state, next, noise);
    moved();
    return change;
  } else {
    if (predict) {
      model.transition(state, next, noise);
    } else if constexpr (M::kWidth > 0) {
      SCIFUSE_UNROLL
      for (int d = 0; d < M::kWidth; ++d) next.set(d, state[d]);
    } else {
      for (int d = 0; d < state_size; ++d) next.set(d, state[d]);
    }
    moved();
    return model.log_likelihood(next);
  }
}

}  // namespace scifuse::smc
