// The arrays of a model that is not built in, as its code is given them.
#pragma once

#include "scifuse/smc/random.h"
#include "scifuse/strided.h"

namespace scifuse::smc {

// Of at most two axes. One that it lacks has size 1.
struct ModelArray {
  Strided strided;  // null for a number that the host gave
  double number;
  int size[2];
  bool single;  // float32, or else float64, whatever the particles' type
};

// The observations [T, O], the inputs [T, U], and then the parameters.
template <int Arrays>
struct CustomParams {
  int64_t time;  // of the call's first observation
  bool starts;   // the particles mean nothing yet: the model draws them before that observation
  StreamTable streams;
  ModelArray array[Arrays];

  SCIFUSE_INLINE int64_t time_of(uint32_t item) const {
    return time + (streams.rows ? streams.of(item).time : 0);
  }
};

}  // namespace scifuse::smc
