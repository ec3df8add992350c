// Converts, straightens and pads, in one launch, the weights that cannot be read where they are.
#include "opm/cuda/kernels.h"
#include "opm/cuda/mma.cuh"

namespace scifuse::opm {
namespace {

constexpr int kThreads = 256;

SCIFUSE_INLINE int64_t elements_of(const PackJob& job) {
  return job.from ? int64_t{job.padded[0]} * job.padded[1] * job.padded[2] : 0;
}

__global__ void pack(const __grid_constant__ PackJobs jobs) {
  int64_t e = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const PackJob* job = jobs.job;
  while (e >= elements_of(*job) && job + 1 != std::end(jobs.job)) e -= elements_of(*job++);
  if (e >= elements_of(*job)) return await_previous_kernel();
  const int64_t row = e / job->padded[2], x = row / job->padded[1];
  const int64_t y = row - x * job->padded[1], z = e - row * job->padded[2];
  const bool inside = x < job->size[0] && y < job->size[1] && z < job->size[2];
  const int64_t at = x * job->stride[0] + y * job->stride[1] + z * job->stride[2];
  settle(at);
  await_previous_kernel();
  const double value = inside ? load_element<double>(job->from, job->from_type, at) : 0;
  if (job->tiled)
    e = gradient_tiles::index_by_channel(x, static_cast<int>(y), kHidden, static_cast<int>(z));
  store_element(job->to, job->to_type, e, value);
}

}  // namespace

void launch_pack(const Queue& queue, const PackJobs& jobs) {
  int64_t elements = 0;
  for (const PackJob& job : jobs.job) elements += elements_of(job);
  if (elements > 0) cuda::launch<pack>(queue, {ceil_div(elements, kThreads), kThreads}, jobs);
}

}  // namespace scifuse::opm
