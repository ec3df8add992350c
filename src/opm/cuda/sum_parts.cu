// The backward pass's SumJobs, in one launch. A thread takes a sum, or four where they are many. If
// the parts are many, a block's warps take the same sums and share the parts.
#include "opm/cuda/kernels.h"
#include "opm/cuda/mma.cuh"

namespace scifuse::opm {
namespace {

constexpr int kWarps = 8, kValuesAtOnce = 32, kWide = 4;

SCIFUSE_INLINE bool is_shared(const SumJob& job) { return job.parts > 16; }

SCIFUSE_INLINE int width_of(const SumJob& job) {
  const bool aligned = (job.size[2] | job.stride[0] | job.stride[1] | job.part_stride) % kWide == 0;
  return aligned && job.count() >= 4096 ? kWide : 1;
}

SCIFUSE_INLINE int64_t blocks_of(const SumJob& job) {
  return ceil_div(job.count(), width_of(job) * 32 * (is_shared(job) ? 1 : kWarps));
}

template <class Real, int N>
__device__ void add(Vector<Real, N>& sum, const Vector<Real, N>& more) {
  SCIFUSE_UNROLL
  for (int e = 0; e < N; ++e) sum.element[e] += more.element[e];
}

template <class Real, int N>
__device__ void sum_block(const SumJob& job, int64_t block, Real* memory) {
  using Sums = Vector<Real, N>;
  constexpr int kAtOnce = kValuesAtOnce / N;
  const bool shared = is_shared(job);
  const int64_t index =
                    N * (shared ? 32 * block + lane_index() : 32 * kWarps * block + threadIdx.x),
                own = smaller(index, job.count() - N), row = own / job.size[2];
  const int z = static_cast<int>(own - row * job.size[2]), first = shared ? warp_index() : 0,
            step = shared ? kWarps : 1;
  const Real* from =
      static_cast<const Real*>(job.from) + job.offset(row, z) + first * job.part_stride;
  const int64_t stride = step * job.part_stride;
  await_previous_kernel();
  Sums sum{};
  SCIFUSE_NO_UNROLL
  for (int left = ceil_div(job.parts - first, step); left > 0; left -= kAtOnce) {
    Sums values[kAtOnce];
    SCIFUSE_UNROLL
    for (int k = 0; k < kAtOnce; ++k, from += stride)
      values[k] = k < left ? load_vector<Real, N>(from, 0) : Sums{};
    // In pairs, which lose the least.
    SCIFUSE_UNROLL
    for (int k = kAtOnce - 1; k > 0; --k) add(values[k & (k - 1)], values[k]);
    add(sum, values[0]);
  }
  if (shared) {
    auto* const sums = reinterpret_cast<Sums*>(memory);
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (warp_index() > 0) return;
    SCIFUSE_UNROLL
    for (int warp = 1; warp < kWarps; ++warp) add(sum, sums[32 * warp + lane_index()]);
  }
  if (index != own) return;
  const int64_t y = job.transposes ? row % job.size[1] : 0;
  const int z_stride = job.transposes ? job.size[1] : 1;
  SCIFUSE_UNROLL
  for (int e = 0; e < N; ++e)
    store_element(job.to, job.to_type, (row - y) * job.size[2] + (z + e) * z_stride + y,
                  sum.element[e]);
}

struct Launch {
  SumJobs jobs;
  int64_t blocks[std::extent_v<decltype(SumJobs::job)>];
};

template <class Real>
__global__ void __launch_bounds__(32 * kWarps) sum_parts(const __grid_constant__ Launch launch) {
  __shared__ Vector<Real, kWide> memory[32 * kWarps];
  // The last jobs have the most parts, so they start first.
  int64_t block = gridDim.x - 1 - blockIdx.x;
  int k = 0;
  while (block >= launch.blocks[k]) block -= launch.blocks[k++];
  const SumJob& job = launch.jobs.job[k];
  if (width_of(job) == kWide) return sum_block<Real, kWide>(job, block, memory[0].element);
  sum_block<Real, 1>(job, block, memory[0].element);
}

}  // namespace

void launch_sum_parts(const Queue& queue, DType accumulator, const SumJobs& jobs) {
  Launch launch{jobs};
  cuda::Grid grid{0, 32 * kWarps};
  for (std::size_t k = 0; k < std::size(jobs.job); ++k)
    grid.blocks += launch.blocks[k] = blocks_of(jobs.job[k]);
  if (grid.blocks == 0) return;
  if (accumulator == DType::float32) return cuda::launch<sum_parts<float>>(queue, grid, launch);
  cuda::launch<sum_parts<double>>(queue, grid, launch);
}

}  // namespace scifuse::opm
