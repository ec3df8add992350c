// The launcher of each kernel, which stands beside it in the file of the same name.
#pragma once

#include "opm/problem.h"
#include "runtime/launch.h"

namespace scifuse::opm {

using cuda::Queue;

void launch_pack(const Queue& queue, const PackJobs& jobs);

// The general path's two ends.
void launch_project(const Queue& queue, const Problem& p);
void launch_finish(const Queue& queue, const Problem& p, const Unfinished& block);

// The shallow path. side[1] is one block of columns, starting at `first_column` of the result.
void launch_fold(const Queue& queue, const Problem& p, bool project_rows);
void launch_pairs(const Queue& queue, const Problem& p, int first_column);
void launch_pairs_small(const Queue& queue, const Problem& p, int first_column);

// The fused path.
void launch_project_tiles(const Queue& queue, const Problem& p, void* tiled_weight);
void launch_fused(const Queue& queue, const Problem& p, const void* tiled_weight);

}  // namespace scifuse::opm
