// The last line of the outer-product mean, where models differ: z = scale * (W O) + factor * bias.
#pragma once

#include "scifuse/portable.h"

namespace scifuse::opm {

enum class Convention : unsigned char { per_residue, alphafold, boltz, esmfold, rosettafold };

enum class Side : unsigned char { a, b };  // residue i and residue j

// A pair's count is the sum over s of count_term(a)[s, i] * count_term(b)[s, j]. A row whose mask
// is all zero adds nothing to it.
template <class T>
SCIFUSE_INLINE T count_term(Convention convention, Side side, T mask) {
  return convention == Convention::per_residue && side == Side::b ? T(1) : mask;
}

template <class T>
struct PairFactors {
  T scale;
  T bias;
};

// Each convention divides by max(share * count, least) + extra.
class Normalisation {
 public:
  Convention convention = Convention::alphafold;

  Normalisation() = default;
  Normalisation(Convention chosen, int depth, double count_eps)
      : convention(chosen),
        scales_bias_(chosen == Convention::alphafold || chosen == Convention::esmfold),
        share_(chosen == Convention::rosettafold ? 0 : 1),
        least_(chosen == Convention::alphafold ? -infinity<float>() : 1),
        extra_(chosen == Convention::alphafold ? count_eps : 0),
        short_extra_(static_cast<float>(extra_)) {
    if (chosen == Convention::rosettafold) least_ = static_cast<float>(depth);
  }

  template <class T>
  SCIFUSE_INLINE T divisor(T count) const {
    return larger<T>(count * share_, least_) +
           (sizeof(T) == 4 ? short_extra_ : static_cast<T>(extra_));
  }

  template <class T>
  SCIFUSE_INLINE PairFactors<T> with_scale(T scale) const {
    return {scale, scales_bias_ ? scale : T(1)};
  }

  template <class T>
  SCIFUSE_INLINE PairFactors<T> operator()(T count) const {
    return with_scale(T(1) / divisor(count));
  }

 private:
  bool scales_bias_ = false;
  float share_ = 0, least_ = 0;
  double extra_ = 0;
  float short_extra_ = 0;  // a GPU converts slowly
};

}  // namespace scifuse::opm
