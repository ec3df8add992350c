// Which forward path serves a call.
#pragma once

#include "opm/setup.h"

namespace scifuse::opm {

// `plan` has its device, type and shape.
Path choose_path(const Plan& plan, const Args& args, int64_t items, std::optional<Path> prefer);

// Whether the GPU's shallow path takes its one small kernel, with no folded side in memory.
bool is_small(const Plan& plan, const Problem& p, int64_t items);

}  // namespace scifuse::opm
