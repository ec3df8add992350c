// The built-in model's parameters, as given and as prepared.
#pragma once

#include "scifuse/strided.h"

namespace scifuse::smc {

// With more observed components than this, R no longer fits in a block's shared memory.
inline constexpr int kMaxResidentObservation = 32;

// Each array's strides are those of time, row and column. A null one is zero, but for Q and R.
struct LinearGaussianParams {
  int state_size;
  int observation_size;
  int input_size;
  int varying_parts;             // the first this many are prepared at every step
  bool sensor_varies;            // C or R
  double process_scale;          // Q is its square times I, if null
  double observation_precision;  // R is its inverse square times I, if null
  Strided observation, observation_offset, C, R;
  Strided state_offset, B, inputs;
  Strided A;
  Strided Q;

  // Those most likely to change with time come first.
  enum Part : unsigned char { kMeasurement, kDrift, kTransition, kProcessNoise, kParts };
};

// Offsets into scratch, which is zero-padded. What has a fixed place comes first.
template <int Width>
struct LinearGaussianLayout {
  // Components of the next state, and of the residual, that are accumulated together.
  static constexpr int kRows = Width > 0 ? Width : 16;
  static constexpr int kPanel = Width > 0 ? 2 : 8;

  // Whether a diagonal A, as of independent components, is worth a branch.
#ifdef __CUDACC__
  static constexpr bool kSkipsZeros = Width == 0 || Width > 4;
#else
  static constexpr bool kSkipsZeros = Width == 0 || Width > 2;
#endif

  // Flags, 0 or 1. The failure is NaN if Q is no covariance.
  static constexpr int kProcessCorrelated = 0, kProcessFailure = 1, kSensorCorrelated = 2,
                       kCoupled = 3;

  int state_size, observation_size, padded_observation;
  int drift, deviation;
  int A, Q;    // transposed; Q is replaced by a factor
  int panels;  // of kPanel observed components: their intercepts, precisions and columns of C
  int y, offset;
  int inverse_root;  // of the diagonal of R's factor
  int R;
  int whitener;  // the inverse of that factor
  int process_temporary, sensor_temporary, end;

  SCIFUSE_INLINE explicit LinearGaussianLayout(const LinearGaussianParams& params)
      : state_size(params.state_size),
        observation_size(params.observation_size),
        padded_observation(larger((observation_size + kPanel - 1) & -kPanel, int{kPanel})),
        drift(4),
        deviation(drift + pitch()),
        A(deviation + pitch()),
        Q(A + pitch() * pitch()),
        panels(Q + pitch() * pitch()),
        y(panels + padded_observation * (pitch() + 2)),
        offset(y + observation_size),
        inverse_root(offset + observation_size),
        R(inverse_root + observation_size),
        whitener(R + observation_size * observation_size),
        process_temporary(whitener + observation_size * observation_size),
        sensor_temporary(process_temporary + state_size),
        end((sensor_temporary + observation_size + 3) & -4) {}

  SCIFUSE_INLINE int pitch() const { return Width > 0 ? Width : (state_size + kRows - 1) & -kRows; }

  SCIFUSE_INLINE int intercept(int o) const {
    return panels + (o & -kPanel) * (pitch() + 2) + (o & (kPanel - 1));
  }
  SCIFUSE_INLINE int precision(int o) const { return intercept(o) + kPanel; }
  SCIFUSE_INLINE int C(int o, int d) const { return intercept(o) + (d + 2) * kPanel; }
};

}  // namespace scifuse::smc
