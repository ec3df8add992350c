// The general path's last step for a block of pairs: a thread writes eight channels of one pair.
#include "opm/cuda/kernels.h"
#include "opm/cuda/result.cuh"

namespace scifuse::opm {
namespace {

constexpr int kThreads = 256;

template <class T>
__global__ void finish(const __grid_constant__ Problem p, const PairBlock block,
                       const void* products) {
  using Real = Accumulator<T>;
  const int index = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  const int pieces = p.padded_pair_channels / 8, first = index % pieces * 8, pair = index / pieces;
  const int j = pair % block.pitch, i = pair / block.pitch % block.rows;
  const int item = pair / block.pitch / block.rows;
  await_previous_kernel();
  if (item >= block.items || j >= block.columns) return;
  const int64_t count = (int64_t{item} * p.side[0].padded + i) * block.pitch + j;
  write_channels<T>(
      p, p.result_offset(block.first_item + item, block.first_row + i, block.first_column + j),
      first,
      finish_channels(load_vector<Real>(products, int64_t{index} * 8),
                      load_out_bias<T, 8>(p, first),
                      p.normalise(static_cast<const Real*>(block.counts)[count])));
}

}  // namespace

void launch_finish(const Queue& queue, const Problem& p, const PairBlock& block,
                   const void* products) {
  const int64_t pieces =
      int64_t{block.items} * block.rows * block.pitch * p.padded_pair_channels / 8;
  with_floating(p.operand_type, [&]<class T>() {
    cuda::launch<finish<T>>(queue, {ceil_div(pieces, kThreads), kThreads}, p, block, products);
  });
}

}  // namespace scifuse::opm
