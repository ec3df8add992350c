// Describes an array to Hopper's copy engine.
#pragma once

#include <cuda.h>

#include <array>

namespace scifuse::cuda {

// Of a contiguous array, innermost axis first. A box arrives in swizzled lines of 128 bytes, with
// zeros for what lies outside the array.
CUtensorMap map_of_16_bits(const void* data, const std::array<int, 4>& shape,
                           const std::array<int, 4>& box);

}  // namespace scifuse::cuda
