// All that the CPU's loops need of a model. They call it once a tile, so a model that is compiled
// apart from them loses nothing.
#pragma once

#include "scifuse/smc/cpu/advance.h"

namespace scifuse::smc::cpu {

template <class Real>
struct Functions {
  void (*prepare)(const void* params, const BatchShape&, const Occasion&, Real* scratch);
  void (*advance)(const void* params, const Real* scratch, const TileTask<Real>&);
  WeightSum (*constant)(const void* params, const Real* scratch);
};

template <class Arch, Model M, class Real = typename M::Real, class Params = typename M::Params>
inline constexpr Functions<Real> kFunctions{
    [](const void* params, const BatchShape& batch, const Occasion& occasion, Real* scratch) {
      prepare_all<M, SoloTeam>(*static_cast<const Params*>(params), batch, occasion, scratch);
    },
    advance_tile<Arch, M>,
    [](const void* params, const Real* scratch) {
      return M(*static_cast<const Params*>(params), scratch).constant();
    },
};

}  // namespace scifuse::smc::cpu
