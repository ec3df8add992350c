// Work that a filter needs once, not once a particle, is written for a team of threads: one thread
// on the CPU, and a warp or a block on a GPU (cuda/teams.cuh). Every member makes the same calls.
#pragma once

#include "scifuse/portable.h"

namespace scifuse::smc {

template <class T>
struct Scanned {
  T through;  // the sum up to and including this member
  T total;
};

struct SoloTeam {
  static constexpr bool kSmallSums = false;  // whether it never has more tiles than members

  static SCIFUSE_INLINE int rank() { return 0; }
  static SCIFUSE_INLINE int size() { return 1; }
  static SCIFUSE_INLINE void sync() {}
  static SCIFUSE_INLINE bool any(bool vote) { return vote; }  // also synchronises
  static SCIFUSE_INLINE double max(double x) { return x; }

  template <class T>
  static SCIFUSE_INLINE Scanned<T> scan(const T& x) {
    return {x, x};
  }
  static SCIFUSE_INLINE double from(double x, int /*member*/) { return x; }

  // A copy that is complete, for every member, after await().
  template <class T>
  static SCIFUSE_INLINE void fetch(T* to, const T* from) {
    *to = *from;
  }
  static SCIFUSE_INLINE void await() {}
  static SCIFUSE_INLINE void prefetch(const void*) {}
};

// Deals a filter's tiles out to the members.
template <class Team, class Visit>
SCIFUSE_INLINE void for_own_tiles(int tiles, Visit visit) {
  if constexpr (Team::kSmallSums) {
    if (Team::rank() < tiles) visit(Team::rank());
  } else {
#ifdef __CUDA_ARCH__
#pragma unroll 8  // so that their loads overlap
#endif
    for (int tile = Team::rank(); tile < tiles; tile += Team::size()) visit(tile);
  }
}

}  // namespace scifuse::smc
