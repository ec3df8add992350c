// Takes the quad's two cells back through the projections and the norm. With u the gradient of
// their standardised channels x, the alignment's is (u - mean(u) - x mean(u x)) / deviation. So u
// is computed twice, first for the two means, which costs less than keeping it for any number of
// channels.
#pragma once

#include "opm/cuda/mma.cuh"

namespace scifuse::opm {

// Adds 32 hidden channels' share of 32 channels of u. weights(channel) is the lane's eight of them.
template <class T, class Weights>
__device__ void back_project(Accumulator<T> (&u)[4][4], const Operand<T> (&hidden)[2],
                             Weights weights) {
  SCIFUSE_UNROLL
  for (int tile = 0; tile < 4; ++tile)
    mma(u[tile], hidden[0], hidden[1],
        Operand<T>(weights(interleaved_column<4>(tile, quad_index()))));
}

template <class T>
class NormGradient {
 public:
  using Real = Accumulator<T>;

  __device__ void add(const Eight<Real> (&u)[2], const Eight<Real> (&x)[2]) {
    SCIFUSE_UNROLL
    for (int e = 0; e < 16; ++e) {
      const int half = e % 2;
      mean_[half] += u[half].element[e / 2];
      along_[half] = fma(u[half].element[e / 2], x[half].element[e / 2], along_[half]);
    }
  }

  // Once every channel has been added. `share` is one over their number.
  template <class AnyCells>
  __device__ void conclude(const AnyCells& cells, Real share) {
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const bool live = cells.weight[half] != 0;
      const Real factor = kShort ? -share * cells.scale[half] : -share,
                 all_u = quad_sum(mean_[half]), all_along = quad_sum(along_[half]);
      scale_[half] = live ? cells.scale[half] : 0;
      mean_[half] = live ? all_u * factor : 0;
      along_[half] = live ? all_along * factor : 0;
    }
  }

  // A masked cell's x must be finite.
  __device__ Eight<Real> operator()(int half, Eight<Real> u, const Eight<Real>& x) const {
    SCIFUSE_UNROLL
    for (int e = 0; e < 8; ++e) {
      Real& value = u.element[e];
      value = kShort ? fma(value, scale_[half], fma(x.element[e], along_[half], mean_[half]))
                     : fma(x.element[e], along_[half], value + mean_[half]) * scale_[half];
    }
    return u;
  }

 private:
  // Only 16 bits leave float32 the spare digits for scaling before the terms cancel.
  static constexpr bool kShort = sizeof(T) == 2;

  Real mean_[2] = {}, along_[2] = {}, scale_[2];
};

}  // namespace scifuse::opm
