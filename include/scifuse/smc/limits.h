#pragma once

#include "scifuse/portable.h"

namespace scifuse::smc {

inline constexpr int64_t kMaxParticles = int64_t{1} << 28;
inline constexpr int kMaxComponents = 256;
inline constexpr int64_t kMaxLength = int64_t{1} << 30;  // of one call's series

// Of a custom model. They travel among a kernel's arguments.
inline constexpr int kMaxParameters = 128;
// Along one of their axes, or of an observation, so that float32 holds any index.
inline constexpr int64_t kMaxEntries = int64_t{1} << 24;

}  // namespace scifuse::smc
