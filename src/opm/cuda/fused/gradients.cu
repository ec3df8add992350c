// The backward pass's FusedGradientsJob. The gradients of a, of b and of W are each a Contraction
// of the other three tensors, whose intermediate, dO or O, never leaves the registers.
//
// A block's task is 8 n x 32 m x 128 t, and each of two consumer warpgroups has four of the n. In a
// step it multiplies a tile of x by its two of y into (2 p x 32 m) x (4 n x 32 q). By the order of
// a tile's places (gradient_tiles.h), a thread then holds just what it must bring to the product of
// (2 n x 32 m) x (2 p x 32 q) with a tile of z.
//
// One thread of a third warpgroup loads. A ring of three stages holds x and z, and a ring of two
// holds y, which changes only with q. `full` barriers count bytes, and `empty` ones consumer warps.
#include "opm/cuda/fused/pipeline.cuh"
#include "opm/cuda/kernels.h"

namespace scifuse::opm {
namespace {

using fused::Cursor, fused::kBlockThreads, fused::kConsumerWarps, fused::Ring;
using gradient_tiles::kInner, gradient_tiles::kLong, gradient_tiles::kOuters;

constexpr int kHalfTile = gradient_tiles::kTileSize / 2, kHalfBytes = 2 * kHalfTile;
constexpr int kStages = 3;

struct Buffers {
  uint16_t stage[kStages][4][kHalfTile];  // x, and then z
  uint16_t y[2][2][2][2][kHalfTile];      // slot, warpgroup, half of r, tile
  Ring<kStages> stages;
  Ring<2> ys;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

using hopper::gmma::Major;

struct Task {
  int n_group, m_chunk;
  int begin, end;  // steps
  int result;      // among the parts and items
};

// Calls visit(contraction, task), and last visit_weight(task).
template <class Visit, class VisitWeight>
__device__ void for_each_task(const FusedGradientsJob& job, Visit visit, VisitWeight visit_weight) {
  int index = static_cast<int>(blockIdx.x);
  SCIFUSE_NO_UNROLL
  for (const Contraction& side : job.side) {
    const int tasks = side.tasks(job.items), steps = side.steps_of_item();
    SCIFUSE_NO_UNROLL
    for (; index < tasks; index += job.blocks) {
      Digits digits{static_cast<unsigned>(index)};
      const int n_group = digits.take(side.n_groups), m_chunk = digits.take(side.m_chunks),
                part = digits.take(side.parts), item = static_cast<int>(digits.rest);
      if (!side.to) continue;
      visit(side, Task{n_group, m_chunk, item * steps + steps * part / side.parts,
                       item * steps + steps * (part + 1) / side.parts, part * job.items + item});
    }
    index -= tasks;
  }
  constexpr int kGroups = FusedGradientsJob::kWeightGroups;
  const int part = static_cast<int>(blockIdx.x / kGroups);
  if (job.weight.to) {
    visit_weight(Task{static_cast<int>(blockIdx.x % kGroups), 0, job.weight_steps[part],
                      job.weight_steps[part + 1], part});
  }
}

// Calls visit(item and chunk of q, first p step, count) for each run of steps that share y.
template <class Visit>
__device__ void for_each_run(const Contraction& sum, const Task& task, Visit visit) {
  int chunk = task.begin / sum.p_steps, first = task.begin - chunk * sum.p_steps;
  SCIFUSE_NO_UNROLL
  for (int left = task.end - task.begin; left > 0; ++chunk, first = 0) {
    const int count = smaller(left, sum.p_steps - first);
    left -= count;
    visit(chunk, first, count);
  }
}

class Loader {
 public:
  __device__ explicit Loader(Buffers& shared) : shared_(shared) {}

  __device__ void load(const Contraction& sum, const Task& task) {
    for_each_run(sum, task, [&](int chunk, int first, int count) {
      const int item = chunk / sum.q_chunks, q = chunk - item * sum.q_chunks;
      load_y(tile(sum.y, item, task.n_group * kOuters / 2, q), sum.y.outer);
      const Tile *x = tile(sum.x, item, first, task.m_chunk), *z = tile(sum.z, item, first, q);
      SCIFUSE_NO_UNROLL
      for (; count > 0; --count, x += sum.x.outer, z += sum.z.outer, ++stages_.count) {
        hopper::Barrier& full = shared_.stages.claim(stages_, 2 * sizeof(Tile));
        hopper::bulk_copy(shared_.stage[stages_.slot()][0], x, sizeof(Tile), full);
        hopper::bulk_copy(shared_.stage[stages_.slot()][2], z, sizeof(Tile), full);
      }
    });
  }

 private:
  using Tile = uint16_t[2][kHalfTile];

  static __device__ const Tile* tile(const TiledOperand& operand, int item, int outer, int inner) {
    return static_cast<const Tile*>(operand.data) +
           (item * operand.item + outer * operand.outer + inner * operand.inner);
  }

  __device__ void load_y(const Tile* from, int stride) {
    hopper::Barrier& full = shared_.ys.claim(ys_, sizeof(shared_.y[0]));
    SCIFUSE_NO_UNROLL
    for (int k = 0; k < kOuters / 2; ++k, from += stride) {
      SCIFUSE_UNROLL
      for (int half = 0; half < 2; ++half)
        hopper::bulk_copy(shared_.y[ys_.slot()][k / 2][half][k % 2], (*from)[half], kHalfBytes,
                          full);
    }
    ++ys_.count;
  }

  Buffers& shared_;
  Cursor<kStages> stages_;
  Cursor<2> ys_;
};

class Consumer {
 public:
  __device__ explicit Consumer(Buffers& shared) : shared_(shared) {}

  // The lines of the sides' x and y run along r, and those of their z along p and q. W's are the
  // other way round.
  template <Major Lines>
  __device__ void compute(const Contraction& sum, const Task& task, bool accumulate) {
    float sums[2][64];
    SCIFUSE_UNROLL
    for (int k = 0; k < 128; ++k) sums[k / 64][k % 64] = 0;
    hopper::pin(sums[0]);
    hopper::pin(sums[1]);
    bool holds_stage = false;
    for_each_run(sum, task, [&](int, int, int count) {
      shared_.ys.full[ys_.slot()].wait(ys_.phase());
      const hopper::Place y = first_y_ + ys_.slot() * sizeof(shared_.y[0]);
      SCIFUSE_NO_UNROLL
      for (; count > 0; --count, ++stages_.count, holds_stage = true) {
        shared_.stages.full[stages_.slot()].wait(stages_.phase());
        const hopper::Place stage = first_stage_ + stages_.slot() * sizeof(shared_.stage[0]);
        float between[64];
        multiply<Lines>(between, stage, y);
        // The last step's second product ran ahead of it.
        if (holds_stage) release_last_stage();
        add<Lines>(sums, between, stage + 2 * kHalfBytes);
      }
      release(shared_.ys.empty[ys_.slot()]);
      ++ys_.count;
    });
    cute::warpgroup_wait<0>();
    hopper::pin(sums[0]);
    hopper::pin(sums[1]);
    if (holds_stage) release_last_stage();
    write(sum, task, sums, accumulate);
  }

 private:
  static __device__ void release(hopper::Barrier& empty) {
    if (lane_index() == 0) empty.arrive();
  }
  __device__ void release_last_stage() {
    release(shared_.stages.empty[(stages_.count - 1) % kStages]);
  }

  // The k-th 16 of the axis that is summed over.
  template <Major Lines>
  static __device__ uint64_t sixteen(hopper::Place half_tile, int k) {
    return Lines == Major::K ? hopper::describe(half_tile + 32 * k, 16)
                             : hopper::describe(half_tile + 32 * kLine * k, kHalfBytes);
  }

  template <Major Lines>
  static __device__ void multiply(float (&between)[64], hopper::Place x, hopper::Place y) {
    cute::warpgroup_arrive();
    SCIFUSE_UNROLL
    for (int k = 0; k < kLong / 16; ++k) {
      hopper::issue<hopper::NarrowProduct<BFloat16, Lines>>(
          between, k > 0, sixteen<Lines>(x + k / 4 * kHalfBytes, k % 4),
          sixteen<Lines>(y + k / 4 * 2 * kHalfBytes, k % 4));
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    hopper::pin(between);
  }

  template <Major Lines>
  static __device__ void add(float (&sums)[2][64], const float (&between)[64], hopper::Place z) {
    // `between` counts (tile of y, 8 q, n, p, q), and an operand (tile, 8 q, p, n).
    uint32_t rounded[32];
    SCIFUSE_UNROLL
    for (int k = 0; k < 32; ++k) {
      const float* two = between + k / 4 * 8 + k % 2 * 4 + k % 4 / 2 * 2;
      rounded[k] = round_pair<BFloat16>(two[0], two[1]);
    }
    hopper::pin(rounded);
    cute::warpgroup_arrive();
    SCIFUSE_UNROLL
    for (int k = 0; k < 32; k += 4) {
      hopper::issue<hopper::RegisterProduct<BFloat16, Lines>>(
          sums[k / 16], true, rounded[k], rounded[k + 1], rounded[k + 2], rounded[k + 3],
          sixteen<Lines>(z, k % 16 / 4));
      if (k % 16 == 12) cute::warpgroup_commit_batch();
    }
    // The next step needs the registers of the first half's operands.
    cute::warpgroup_wait<1>();
  }

  __device__ void write(const Contraction& sum, const Task& task, const float (&sums)[2][64],
                        bool accumulate) const {
    const int n_stride = sum.m_chunks * kInner, t_stride = sum.n_groups * kOuters * n_stride;
    float* to = sum.to + task.result * sum.size() + 2 * lane_in_quad() * t_stride +
                (task.n_group * kOuters + warp_ / 4 * 4) * n_stride + task.m_chunk * kInner +
                warp_ % 4 * 8 + quad_index();
    SCIFUSE_UNROLL
    for (int t = 0; t < kLong / 8; ++t, to += 8 * t_stride) {
      const auto place = [&](int k) { return to + k / 2 * n_stride + k % 2 * t_stride; };
      fused::write_sums<8>(accumulate, [&](int k) { return sums[k / 4][4 * t + k % 4]; }, place);
    }
  }

  Buffers& shared_;
  const int warp_ = uniform_warp_index();
  const hopper::Place first_stage_{shared_.stage}, first_y_{shared_.y[0][warp_ / 4]};
  Cursor<kStages> stages_;
  Cursor<2> ys_;
};

#endif

__global__ void __launch_bounds__(kBlockThreads, 1)
    fused_gradients(const __grid_constant__ FusedGradientsJob job) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = *reinterpret_cast<Buffers*>(memory);
  if (threadIdx.x == 0) {
    shared.stages.initialise(1, kConsumerWarps);
    shared.ys.initialise(1, kConsumerWarps);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  await_previous_kernel();

  if (warp_index() < kConsumerWarps) {
    cutlass::arch::warpgroup_reg_alloc<240>();
    Consumer consumer(shared);
    for_each_task(
        job,
        [&](const Contraction& side, const Task& task) {
          consumer.compute<Major::K>(side, task, false);
        },
        [&](const Task& task) { consumer.compute<Major::MN>(job.weight, task, job.accumulate); });
  } else {
    cutlass::arch::warpgroup_reg_dealloc<24>();
    if (threadIdx.x != 32 * kConsumerWarps) return;
    Loader loader(shared);
    for_each_task(
        job, [&](const Contraction& side, const Task& task) { loader.load(side, task); },
        [&](const Task& task) { loader.load(job.weight, task); });
  }
#else
  __trap();
#endif
}

}  // namespace

void launch_fused_gradients(const Queue& queue, const FusedGradientsJob& job) {
  static_assert(sizeof(Buffers) <= 227 << 10);
  cuda::launch<fused_gradients>(queue, {job.blocks, kBlockThreads, sizeof(Buffers)}, job);
}

}  // namespace scifuse::opm
