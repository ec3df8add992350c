#pragma once

#include "runtime/batch.h"
#include "scifuse/smc.h"

namespace scifuse::smc {

// In the order: particles, log_weights, normals, uniform, A, C, Q, R, observation.
std::array<Batched, 9> batched_inputs(const StepArgs& args);

// Checks all but the arrays' values, and returns the batch's shape.
Shape validate(const StepArgs& args);

}  // namespace scifuse::smc
