// The launcher of each kernel, which stands beside it in the file of the same name.
#pragma once

#include "opm/backward_jobs.h"
#include "opm/fused_gradients.h"
#include "runtime/launch.h"

namespace scifuse::opm {

using cuda::Queue;

void launch_pack(const Queue& queue, const PackJobs& jobs);
void launch_project(const Queue& queue, const Problem& p);

// The general path. `products` is [items, rows, pitch, padded c_z], in the accumulator's type.
void launch_finish(const Queue& queue, const Problem& p, const PairBlock& block,
                   const void* products);

// The shallow path. They may read the weights early, so each must follow another of our kernels.
void launch_fold(const Queue& queue, const Problem& p, const Folded& folded);
void launch_pairs(const Queue& queue, const Problem& p, const Folded& folded);
void launch_pairs_small(const Queue& queue, const Problem& p);

// The fused path, in fused/.
void launch_survey(const Queue& queue, const Problem& p);
void launch_project_tiles(const Queue& queue, const Problem& p, void* tiled_weight);
void launch_quantise(const Queue& queue, const Problem& p, const FusedSpace& space);
void launch_fused_half(const Queue& queue, const Problem& p, const FusedSpace& space);
void launch_fused_float(const Queue& queue, const Problem& p, const FusedSpace& space);

// The backward pass.
void launch_scale_gradient(const Queue& queue, const Problem& p, const ScaleJob& job);
void launch_single_row(const Queue& queue, const Problem& p, const SingleRowJob& job);
void launch_fused_gradients(const Queue& queue, const FusedGradientsJob& job);
void launch_weight_gradient(const Queue& queue, const Problem& p, const WeightGradientJob& job);
void launch_cell_gradients(const Queue& queue, const Problem& p, const CellJob& job);
void launch_cell_rounds(const Queue& queue, const Problem& p, const CellJob& job);
void launch_sum_parts(const Queue& queue, DType accumulator, const SumJobs& jobs);
void launch_derive(const Queue& queue, const Problem& p, const DeriveJob& job);

}  // namespace scifuse::opm
