// The order of each GPU path's launches.
#include "opm/cuda/kernels.h"
#include "opm/general.h"
#include "runtime/cuda.h"

namespace scifuse::opm {
namespace {

void run_shallow(const Queue& queue, const Problem& whole) {
  Problem p = whole;
  Projected& block = p.side[1];
  for (int first = 0; first < whole.result_columns; first += block.padded) {
    block.first = whole.side[1].first + first;
    block.count = smaller(block.padded, whole.result_columns - first);
    launch_fold(queue, p, first == 0);
    launch_pairs(queue, p, first);
  }
}

void run_general(const Queue& queue, const Call& call, const Problem& p) {
  launch_project(queue, p);
  const Scratch scratch = call.scratch(0);
  for (int64_t index = 0; index < blocks_per_item(call); ++index) {
    const Unfinished block = block_at(call, scratch, 0, p.items, index);
    multiply_block(call, block, scratch.intermediate,
                   [&](const Gemm& gemm) { cuda_gemm(gemm, call.library_space, queue.stream); });
    launch_finish(queue, p, block);
  }
}

}  // namespace

void run_on_cuda(const Call& call, Device device, void* stream) {
  const cuda::DeviceGuard guard(device);
  const Queue queue{device, call.plan.device, stream};
  launch_pack(queue, call.pack);
  call.for_each_round([&](const Problem& p) {
    if (call.plan.path == Path::shallow) return run_shallow(queue, p);
    if (call.plan.path == Path::general) return run_general(queue, call, p);
    launch_project_tiles(queue, p, call.tiled_weight);
    launch_fused(queue, p, call.tiled_weight);
  });
}

}  // namespace scifuse::opm
