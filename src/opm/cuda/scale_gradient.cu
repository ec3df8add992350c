// The backward pass's ScaleJob. A block owns 128 channels and one part of the bias's gradient, and
// walks through the pairs; a thread takes eight channels of four neighbouring pairs at a time.
#include "opm/cuda/kernels.h"
#include "opm/cuda/result.cuh"

namespace scifuse::opm {
namespace {

constexpr int kThreads = 256, kAcross = 16, kDown = kThreads / kAcross, kRun = 4;

// `In` is the gradient's type. Channels past the end read as zero.
template <class In>
__device__ Packed<In> load_channels(const Problem& p, const ScaleJob& job, const In* pair,
                                    int first) {
  if (first >= p.pair_channels) return {};
  if (job.in_vectors) return *reinterpret_cast<const Packed<In>*>(pair + first);
  const int64_t stride = job.gradient.stride[2];
  return gather_channels(pair + first * stride, stride, p.pair_channels - first);
}

template <class T, class In>
__global__ void __launch_bounds__(kThreads, sizeof(In) == 2 ? 4 : 8 / sizeof(In))
    scale_gradient(const __grid_constant__ Problem p, const __grid_constant__ ScaleJob job) {
  using Real = Accumulator<T>;
  __shared__ Eight<Real> sums[kDown][kAcross];
  const PairBlock& block = job.block;
  const int across = static_cast<int>(threadIdx.x % kAcross),
            down = static_cast<int>(threadIdx.x / kAcross);
  const int first = (static_cast<int>(blockIdx.y) * kAcross + across) * 8,
            c_z = p.padded_pair_channels;
  const unsigned runs = first < c_z ? block.items * job.padded_rows * (block.pitch / kRun) : 0;
  await_previous_kernel();

  Eight<Real> sum{};
  for (unsigned run = blockIdx.x * kDown + down; run < runs; run += gridDim.x * kDown) {
    Digits index{run};
    const int j = index.take(block.pitch / kRun) * kRun, i = index.take(job.padded_rows);
    const int item = static_cast<int>(index.rest), row = smaller(i, block.rows - 1);
    const In* from = static_cast<const In*>(job.gradient.data) +
                     p.offset_of(job.gradient, {item, block.first_row + row, block.first_column});
    Packed<In> given[kRun];
    SCIFUSE_UNROLL
    for (int k = 0; k < kRun; ++k)
      given[k] = load_channels(
          p, job, from + smaller(j + k, block.columns - 1) * job.gradient.stride[1], first);
    const auto counts = load_vector<Real, kRun>(
        block.counts, (int64_t{item} * p.side[0].padded + row) * block.pitch + j);
    SCIFUSE_UNROLL
    for (int k = 0; k < kRun; ++k) {
      Eight<Real> x = i < block.rows && j + k < block.columns
                          ? widen(reinterpret_cast<const Eight<In>&>(given[k]))
                          : Eight<Real>{};
      const auto factors = gradient_factors<T>(p, j + k < block.columns ? counts.element[k] : 1);
      SCIFUSE_UNROLL
      for (int e = 0; e < 8; ++e) {
        sum.element[e] += x.element[e] * factors.bias;
        x.element[e] *= factors.scale;
      }
      const int64_t to = job.tiled ? gradient_tiles::index_by_channel(item * job.padded_rows + i,
                                                                      j + k, block.pitch, first)
                                   : (int64_t{run} * kRun + k) * c_z + first;
      if (job.scaled) store_vector(job.scaled, to, round_to<T>(x));
      if (std::is_same_v<T, Float16> && job.widened) store_vector(job.widened, to, x);
    }
  }

  if (!job.bias_parts) return;
  sums[down][across] = sum;
  __syncthreads();
  const int c = static_cast<int>(blockIdx.y * kAcross * 8 + threadIdx.x);
  if (threadIdx.x >= kAcross * 8 || c >= c_z) return;
  Real& part = static_cast<Real*>(job.bias_parts)[int64_t{blockIdx.x} * c_z + c];
  Real total = 0;
  SCIFUSE_UNROLL
  for (const auto& line : sums) total += line[threadIdx.x / 8].element[threadIdx.x % 8];
  part = job.accumulate ? part + total : total;
}

}  // namespace

void launch_scale_gradient(const Queue& queue, const Problem& p, const ScaleJob& job) {
  const cuda::Grid grid{.blocks = job.parts,
                        .threads = kThreads,
                        .rows = ceil_div(p.padded_pair_channels, 8 * kAcross)};
  with_types(p.operand_type, job.type, [&]<class T, class In>() {
    cuda::launch<scale_gradient<T, In>>(queue, grid, p, job);
  });
}

}  // namespace scifuse::opm
