#pragma once

#include "runtime/batch.h"
#include "scifuse/opm.h"

namespace scifuse::opm {

// In the order: msa, mask.
std::array<Batched, 2> batched_inputs(const Args& args);

// In the order of the fields of Weights. A weight's own rank is its whole rank.
std::array<Batched, 8> weights_of(const Args& args);

// Returns the batch's shape.
Shape validate(const Args& args);

}  // namespace scifuse::opm
