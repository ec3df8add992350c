// Checks a call's arguments, and lists its arrays.
#pragma once

#include "runtime/batch.h"
#include "scifuse/opm.h"

namespace scifuse::opm {

// Indices into weights_of() and EachInput::weights.
enum WeightIndex : unsigned char {
  kNormWeight,
  kNormBias,
  kAWeight,
  kABias,
  kBWeight,
  kBBias,
  kOutWeight,
  kOutBias,
};

std::array<Batched, 3> batched_inputs(const Args& args, const Tensor* gradient = nullptr);
std::array<Batched, 8> weights_of(const Args& args);

inline DType product_type(const Args& args) { return args.autocast.value_or(args.msa.dtype); }

// Returns the result's shape.
Shape validate(const Args& args);

// What a backward pass adds to the forward arguments.
void validate(const BackwardArgs& args, const Shape& result);

}  // namespace scifuse::opm
