// The last line of the outer-product mean, where models differ: z = scale * (W O) + factor * bias.
#pragma once

#include "scifuse/portable.h"

namespace scifuse::opm {

enum class Convention : unsigned char { per_residue, alphafold, boltz, esmfold, rosettafold };

enum class Side : unsigned char { a, b };  // residue i and residue j

// Every convention's count is the sum over s of count_term(a)[s, i] * count_term(b)[s, j].
template <class T>
SCIFUSE_INLINE T count_term(Convention convention, Side side, T mask) {
  const bool ignores_mask = convention == Convention::rosettafold ||
                            (convention == Convention::per_residue && side == Side::b);
  return ignores_mask ? T(1) : mask;
}

template <class T>
struct PairFactors {
  T scale;
  T bias;
};

struct Normalisation {
  Convention convention;
  double count_eps;

  template <class T>
  SCIFUSE_INLINE PairFactors<T> operator()(T count) const {
    const bool alphafold = convention == Convention::alphafold;
    const T scale = T(1) / (alphafold ? count + static_cast<T>(count_eps) : larger(count, T(1)));
    return {scale, alphafold || convention == Convention::esmfold ? scale : T(1)};
  }
};

}  // namespace scifuse::opm
