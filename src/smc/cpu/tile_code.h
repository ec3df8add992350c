// The CPU's functions that depend on the model or its width. The loops call each once a tile.
#pragma once

#include "scifuse/smc/cpu/functions.h"
#include "scifuse/smc/cpu/weigh.h"
#include "smc/call.h"

namespace scifuse::smc::cpu {

template <class Real>
struct TileCode : Functions<Real> {
  // Rows::copy, and sum_moments of weigh.h.
  void (*copy)(const Rows<Real>&, int first, int count, Real* to, int64_t size);
  void (*sum_moments)(const WeighedTile<Real>&, const Real* log_weights, const Real* states,
                      int count, int size, TileMoments*, int64_t pitch);
  // That of packed.h, or null if the model has none.
  decltype(Functions<Real>::advance) advance_few = nullptr;

  bool takes_normals = false;  // one for each component, which may then be drawn for it

  // The quicker of the two for a task.
  SCIFUSE_INLINE auto advance_for(const TileTask<Real>& task, bool packed) const {
    return packed && advance_few && task.normals.data ? advance_few : this->advance;
  }
};

// It may compile a user's model, and throw.
template <Isa, class Real>
TileCode<Real> tile_code(const Job& job, int width);

}  // namespace scifuse::smc::cpu
