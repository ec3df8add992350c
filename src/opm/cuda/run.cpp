// The order of each GPU path's launches, and the GPU's steps of the backward pass.
#include "opm/backward.h"
#include "opm/cuda/kernels.h"
#include "opm/general.h"
#include "opm/paths.h"
#include "runtime/cuda.h"

namespace scifuse::opm {
namespace {

// A long float32 sum loses less in runs. Where a result is small, a library would split a plain
// formula's sums by itself, so there ours are shorter still.
void multiply_on(const Queue& queue, const Setup& setup, const Gemm& gemm) {
  constexpr int64_t kSmallResult = 1 << 22, kMostRuns = 16;
  const int64_t least = setup.plan.shape.count() < kSmallResult ? 192 : 512;
  const bool in_runs = gemm.A.dtype == DType::float32 && !gemm.tf32;
  multiply_in_runs(gemm, in_runs ? larger(round_up(gemm.k / kMostRuns, 64), least) : gemm.k,
                   [&](const Gemm& part) {
                     cuda_gemm(part, setup.library.data, setup.library.bytes, queue.stream);
                   });
}

void run_shallow(const Queue& queue, const Call& call, const Problem& p) {
  launch_project(queue, p);
  if (is_small(call.plan, p, call.plan.block.items)) return launch_pairs_small(queue, p);
  const auto width = static_cast<int>(call.plan.block.columns);
  for (int first = 0; first < p.side[1].count; first += width) {
    const Folded folded{call.intermediate[0], first, smaller(width, p.side[1].count - first)};
    launch_fold(queue, p, folded);
    launch_pairs(queue, p, folded);
  }
}

void run_fused(const Queue& queue, const Call& call, const Problem& p) {
  if (p.live) launch_survey(queue, p);
  launch_project_tiles(queue, p, call.fused.weight);
  if (call.plan.int8) launch_quantise(queue, p, call.fused);
  (p.operand_type == DType::float32 ? launch_fused_float : launch_fused_half)(queue, p, call.fused);
}

void run_general(const Queue& queue, const Call& call, const Problem& p) {
  const auto multiply = [&](const Gemm& gemm) { multiply_on(queue, call, gemm); };
  launch_project(queue, p);
  for (int64_t index = 0; index < blocks_per_item(p, call.plan.block); ++index) {
    const PairBlock block =
        with_counts(call, block_at(p, call.plan.block, index, call.counts[0]), multiply);
    void* const outer = outer_of(call, p, block, 0);
    multiply(outer_product(call, block, p.padded_depth, outer));
    multiply(
        out_product(call, int64_t{block.items} * block.rows, block.pitch, outer, call.products[0]));
    launch_finish(queue, p, block, call.products[0]);
  }
}

class CudaSteps final : public BackwardSteps {
 public:
  CudaSteps(const Queue& queue, const BackwardCall& call) : queue_(queue), call_(call) {}

  void pack() override { launch_pack(queue_, call_.pack); }
  void project(const Problem& p) override { launch_project(queue_, p); }
  void multiply(const Gemm& gemm) override { multiply_on(queue_, call_, gemm); }
  void scale(const Problem& p, const ScaleJob& job) override {
    launch_scale_gradient(queue_, p, job);
  }
  void single_row(const Problem& p, const SingleRowJob& job) override {
    launch_single_row(queue_, p, job);
  }
  void fuse(const FusedGradientsJob& job) override { launch_fused_gradients(queue_, job); }
  void fuse_weight(const Problem& p, const WeightGradientJob& job) override {
    launch_weight_gradient(queue_, p, job);
  }
  void cells(const Problem& p, const CellJob& job) override {
    (job.rounds.blocks > 0 ? launch_cell_rounds : launch_cell_gradients)(queue_, p, job);
  }
  void sum(const SumJobs& jobs) override {
    launch_sum_parts(queue_, call_.types.accumulator, jobs);
  }
  void derive(const DeriveJob& job) override { launch_derive(queue_, call_.problem, job); }

 private:
  const Queue& queue_;
  const BackwardCall& call_;
};

}  // namespace

void run_on_cuda(const Call& call, Device device, void* stream) {
  const cuda::DeviceGuard guard(device);
  const Queue queue{device, call.plan.device, stream};
  launch_pack(queue, call.pack);
  call.for_each_round([&](const Problem& p) {
    if (call.plan.path == Path::shallow) return run_shallow(queue, call, p);
    if (call.plan.path == Path::general) return run_general(queue, call, p);
    run_fused(queue, call, p);
  });
}

void run_on_cuda(const BackwardCall& call, Device device, void* stream) {
  const cuda::DeviceGuard guard(device);
  const Queue queue{device, call.plan.device, stream};
  CudaSteps steps(queue, call);
  differentiate(call, steps);
}

}  // namespace scifuse::opm
