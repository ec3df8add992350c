// Chooses the backward pass's method and blocks. This is what its layout needs of those choices.
#pragma once

#include "opm/problem.h"
#include "scifuse/opm.h"

namespace scifuse::opm {

// A block needs some 128 rows for its products to fill a GPU. Where that takes more than this, it
// may be as large as the result.
inline constexpr int64_t kGpuBackwardBytes = int64_t{224} << 20;
inline constexpr int64_t kCpuBackwardBytes = int64_t{16} << 20;

Problem sizes_for(const BackwardPlan& plan, const BackwardArgs& args);
bool is_kept_blocked(const Plan& plan);
bool takes_single_row(const BackwardPlan& plan, const BackwardArgs& args, const Problem& p);

}  // namespace scifuse::opm
