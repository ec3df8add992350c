// The backward pass's SumJobs, in one launch. A thread takes one sum or, if the parts are many, a
// block takes 32 and its warps share the parts.
#include "opm/cuda/kernels.h"
#include "scifuse/device.cuh"

namespace scifuse::opm {
namespace {

constexpr int kWarps = 8, kRun = 16, kAtOnce = 2 * kRun;

SCIFUSE_INLINE bool is_shared(const SumJob& job) { return job.parts > 32; }
SCIFUSE_INLINE int64_t blocks_of(const SumJob& job) {
  return is_shared(job) ? ceil_div(job.count(), 32) : ceil_div(job.count(), 32 * kWarps);
}

template <class Real>
__global__ void __launch_bounds__(32 * kWarps) sum_parts(const __grid_constant__ SumJobs jobs) {
  __shared__ Real sums[kWarps][32];
  // The last jobs have the most parts, so they start first.
  int64_t block = gridDim.x - 1 - blockIdx.x;
  const SumJob* job = jobs.job;
  while (block >= blocks_of(*job)) block -= blocks_of(*job++);
  const bool shared = is_shared(*job);
  const int64_t index = shared ? 32 * block + lane_index() : 32 * kWarps * block + threadIdx.x,
                own = smaller(index, job->count() - 1);
  const int64_t row = own / job->size[2];
  const Real* from = static_cast<const Real*>(job->from) +
                     job->offset(row, static_cast<int>(own - row * job->size[2]));
  await_previous_kernel();
  const int step = shared ? kWarps : 1;
  Real sum = 0;
  SCIFUSE_NO_UNROLL
  for (int first = shared ? warp_index() : 0; first < job->parts; first += kAtOnce * step) {
    Real values[kAtOnce];
    SCIFUSE_UNROLL
    for (int k = 0; k < kAtOnce; ++k) {
      const int part = first + k * step;
      values[k] = part < job->parts ? from[part * job->part_stride] : 0;
    }
    SCIFUSE_UNROLL
    for (int k = 0; k < kAtOnce; ++k) {
      if (k % kRun > 0) values[k / kRun * kRun] += values[k];
      if (k % kRun == kRun - 1) sum += values[k / kRun * kRun];
    }
  }
  if (shared) {
    sums[warp_index()][lane_index()] = sum;
    __syncthreads();
    if (warp_index() > 0) return;
    SCIFUSE_UNROLL
    for (int warp = 1; warp < kWarps; ++warp) sum += sums[warp][lane_index()];
  }
  if (index != own) return;
  const int64_t y = row % job->size[1], z = index - row * job->size[2];
  store_element(job->to, job->to_type,
                job->transposes ? (row - y) * job->size[2] + z * job->size[1] + y : index, sum);
}

}  // namespace

void launch_sum_parts(const Queue& queue, DType accumulator, const SumJobs& jobs) {
  cuda::Grid grid{0, 32 * kWarps};
  for (const SumJob& job : jobs.job) grid.blocks += blocks_of(job);
  if (grid.blocks == 0) return;
  if (accumulator == DType::float32) return cuda::launch<sum_parts<float>>(queue, grid, jobs);
  cuda::launch<sum_parts<double>>(queue, grid, jobs);
}

}  // namespace scifuse::opm
