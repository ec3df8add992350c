// The backward pass's DeriveJob: a warp takes one channel of the alignment.
#include "opm/cuda/kernels.h"
#include "opm/cuda/mma.cuh"

namespace scifuse::opm {
namespace {

template <class T>
__global__ void derive(const __grid_constant__ Problem p, const __grid_constant__ DeriveJob job) {
  const int c = static_cast<int>(blockIdx.x);
  DeriveJob::Sums sums;
  await_previous_kernel();
  SCIFUSE_NO_UNROLL
  for (int row = lane_index(); row < 2 * p.hidden; row += 32)
    job.add_entry<T, Accumulator<T>>(p, row, c, sums);
  sums = {warp_sum(sums.gain), warp_sum(sums.shift)};
  if (lane_index() == 0) job.write_norm(c, sums);
}

}  // namespace

void launch_derive(const Queue& queue, const Problem& p, const DeriveJob& job) {
  with_floating(p.operand_type,
                [&]<class T>() { cuda::launch<derive<T>>(queue, {p.channels, 32}, p, job); });
}

}  // namespace scifuse::opm
