// The stochastic volatility model written by hand against smc/model.h, to time the tracer's
// against. Its parameters follow the observations, the inputs and the previous observations.
#include "scifuse/smc/traced.h"

namespace scifuse::smc {

template <int Width>
class Volatility {
 public:
  using Real = float;
  using Params = CustomParams<6>;
  static constexpr int kWidth = Width, kLanes = lanes_for<Real>(Width);
  static constexpr bool kHeavy = false, kDrawsFreely = true, kShort = true;

  static SCIFUSE_INLINE int scratch_size(const Params&) { return 4; }
  static SCIFUSE_INLINE int parts(const Params&, const Occasion&) { return 1; }

  template <class Team>
  static SCIFUSE_INLINE void prepare(int, const Params& params, const BatchShape& batch,
                                     const Occasion& now, Real* scratch) {
    if (Team::rank() > 0) return;
    const auto table = [&](int k) {
      return fn::Table{params.array[k], params.array[k].strided.offset(batch, now.item)};
    };
    const auto y = table(0).template read<Real>(table(0).place(now.step, int64_t{0}));
    const auto mu = static_cast<Real>(scalar(table(3))), rho = static_cast<Real>(scalar(table(4))),
               sigma = static_cast<Real>(scalar(table(5)));
    const bool starts = params.starts && now.step == 0;
    scratch[0] = starts ? mu : mu * (1 - rho);
    scratch[1] = starts ? 0 : rho;
    scratch[2] = starts ? sigma / fn::sqrt(1 - rho * rho) : sigma;
    scratch[3] = y * y;
  }

  SCIFUSE_INLINE Volatility(const Params&, const Real* scratch)
      : known_(*reinterpret_cast<const Vector<Real, 4>*>(scratch)) {}

  SCIFUSE_INLINE WeightSum constant() const { return {0, kWeightUnit * 0.3989422804014327}; }

  template <class State, class Next, class Noise, class V = typename State::Number>
  SCIFUSE_INLINE V advance(bool predict, const State& state, Next& next, const Noise& noise) const {
    using M = Math<V>;
    const auto [offset, rho, sigma, square] = known_.element;
    V z[1];
    noise.normals(predict ? 0 : 1 << kMethodShift, z);
    V x = M::mul_add(M::splat(sigma), z[0], M::mul_add(M::splat(rho), state[0], M::splat(offset)));
    next.set(0, x);
    if constexpr (Width > 1) next.set(1, M::splat(0));
    V precision;
    constexpr int L = Unpacked<V>::kLanes;
    SCIFUSE_EACH Unpacked<V>::lane(precision, k) = fn::exp(-Unpacked<V>::lane(x, k));
    return M::splat(-0.5) * M::mul_add(M::splat(square), precision, x);
  }

 private:
  Vector<Real, 4> known_;
};

}  // namespace scifuse::smc
