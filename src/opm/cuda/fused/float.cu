// The fused kernel for float32. Each operand is three planes of bfloat16, and a product is the six
// products of planes that reach 2^-24 of it. Tensor cores truncate as they add, so the six are
// summed from the smallest, over one stage only, and then added to the total outside them. That
// needs a second set of sums, so slices are half as wide, and the turned outer product is read from
// shared memory: a barrier of the warpgroup stands on either side of the writing.
#include "opm/cuda/fused/kernel.cuh"

namespace scifuse::opm {
namespace fused {

template <class F>
class FloatConsumer;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <class F>
class FloatConsumer : public Consumer<F> {
 public:
  using Consumer<F>::Consumer;

  __device__ void run() {
    this->compute([&](const Tile& tile, int first, float (&channels)[64]) {
      SCIFUSE_UNROLL
      for (float& value : channels) value = 0;
      SCIFUSE_NO_UNROLL
      for (int slice = 0; slice < this->outer_size() / (64 * F::kParts); ++slice) {
        float outer[64] = {};
        SCIFUSE_NO_UNROLL
        for (int s = 0; s < tile.depth; s += kStageDepth) sum_stage(outer);
        SCIFUSE_UNROLL
        for (int part = 0; part < F::kParts; ++part) {
          const auto block = [&](int i, int j) {
            const int at = 4 * (F::kParts * j + part) + 2 * i;
            return Vector<float, 2>{{outer[at], outer[at + 1]}};
          };
          if (this->space_.kept && first == 0) keep(tile, slice * F::kParts + part, block);
          apply_weight(channels, block);
        }
      }
    });
  }

 private:
  // Takes three stages, one for each plane. multiply(sum, accumulate, stages, x, y) issues the
  // product of the left operand's plane x and the right one's plane y.
  template <class Multiply>
  __device__ void add_products(float (&total)[64], Multiply multiply) {
    hopper::Place stages[3];
    SCIFUSE_UNROLL
    for (hopper::Place& stage : stages) stage = this->stages_.acquire();
    float sum[64];
    cute::warpgroup_arrive();
    SCIFUSE_UNROLL
    for (int order = 2; order >= 0; --order) {
      SCIFUSE_UNROLL
      for (int x = 0; x <= order; ++x) multiply(sum, order < 2 || x > 0, stages, x, order - x);
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    hopper::pin(sum);
    SCIFUSE_UNROLL
    for (int back = 2; back >= 0; --back) this->stages_.release(back);
    SCIFUSE_UNROLL
    for (int k = 0; k < 64; ++k) total[k] += sum[k];
  }

  __device__ void sum_stage(float (&outer)[64]) {
    add_products(outer,
                 [&](float (&sum)[64], bool accumulate, const hopper::Place* stages, int x, int y) {
                   const hopper::Place a = stages[x] + 2 * kSlab * (this->warp_ / 4),
                                       b = stages[y] + 2 * kStageOfA;
                   SCIFUSE_UNROLL
                   for (int k = 0; k < 2; ++k) {
                     hopper::issue<hopper::NarrowProduct<BFloat16>>(
                         sum, accumulate || k > 0, hopper::describe(a + k * kSlab, 2 * kSlab),
                         hopper::describe(b + k * kSlab, 2 * kSlab));
                   }
                 });
  }

  __device__ void sync_warpgroup() const {
    cutlass::arch::NamedBarrier::sync(128, this->warp_ / 4);
  }

  template <class Block>
  __device__ void apply_weight(float (&channels)[64], Block block) {
    sync_warpgroup();
    this->turn(block);
    cutlass::arch::fence_view_async_shared();
    sync_warpgroup();
    add_products(channels,
                 [&](float (&sum)[64], bool accumulate, const hopper::Place* stages, int x, int y) {
                   const hopper::Place turned = turned_ + x * sizeof(this->shared_.turn[0]);
                   SCIFUSE_UNROLL
                   for (int k = 0; k < 4; ++k) {
                     hopper::issue<hopper::NarrowProduct<BFloat16, hopper::gmma::Major::K>>(
                         sum, accumulate || k > 0, hopper::describe(turned + 32 * k, 16),
                         hopper::describe(stages[y] + 32 * k, 16));
                   }
                 });
  }

  template <class Block>
  __device__ void keep(const Tile& tile, int part, Block block) const {
    SCIFUSE_UNROLL
    for (int i = 0; i < 2; ++i) {
      float* to = this->outer_row(tile, i) + part * kLine + 2 * lane_index();
      SCIFUSE_UNROLL
      for (int j = 0; j < kTileColumns; ++j, to += this->outer_size())
        store_vector(to, 0, block(i, j));
    }
  }

  const hopper::Place turned_{this->shared_.turn[0][this->warp_ / 4 * 4]};
};

#endif

}  // namespace fused

void launch_fused_float(const Queue& queue, const Problem& p, const FusedSpace& space) {
  fused::launch<fused::Form<float, 2>, fused::FloatConsumer>(queue, p, space);
}

}  // namespace scifuse::opm
