// The fused kernel for float16 and bfloat16, whose sum over the depth may be in 8 bits.
//
// The registers hold 128 channels during the sum over the depth. In a wider result each thread
// parks the sums of the rest, the next 128 in shared memory and any others in L2, and takes them up
// in turn while the slice is still in its registers.
#include "opm/cuda/fused/kernel.cuh"

namespace scifuse::opm {
namespace fused {

template <class F>
class HalfConsumer;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <class F>
class HalfConsumer : public Consumer<F> {
 public:
  using Consumer<F>::Consumer;

  __device__ void run() {
    this->compute([&](const Tile& tile, int first, float (&channels)[64]) {
      if (F::kWide && first > 0)
        return with_parked(first, [&](const float4* place) { take_up(place, channels); });
      SCIFUSE_NO_UNROLL
      for (int slice = 0; slice < kSlices; ++slice) {
        Sum outer[32 * kParts];
        this->stages_.template sum_over_depth<F::kDepth>(
            __shfl_sync(kFullWarp, tile.depth, 0),
            [&](bool accumulate) { sum_stage(outer, accumulate); });
        hopper::pin(outer);
        if ((F::kShrinks || F::kInt8) && slice == 0) this->await_ledger();
        // Each part is turned while the one before it is being multiplied.
        uint32_t operands[kParts][16];
        apply_weight(
            channels, operands, slice > 0,
            [&](int part) { turn(outer, slice, part, operands[part]); },
            [&](int part) {
              if (!F::kShrinks && !F::kInt8 && this->space_.kept) keep(tile, slice * kParts + part);
            });
        if constexpr (F::kWide) apply_further_weights(operands, slice > 0);
      }
    });
  }

 private:
  using T = typename F::T;
  using Sum = std::conditional_t<F::kInt8, uint32_t, float>;
  static constexpr int kConsumers = 32 * kConsumerWarps;
  static constexpr int kParts = F::kParts, kSlices = kParts, kOuterSize = 64 * kParts * kSlices;

  __device__ void sum_stage(Sum (&outer)[32 * kParts], bool accumulate) {
    const hopper::Place stage = this->stages_.acquire();
    const hopper::Place a = stage + 2 * kSlab * (this->warp_ / 4), b = stage + 2 * kStageOfA;
    cute::warpgroup_arrive();
    if constexpr (F::kInt8) {
      SCIFUSE_UNROLL
      for (int k = 0; k < 2; ++k) {
        hopper::issue<hopper::IntegerProduct>(outer, accumulate || k > 0,
                                              hopper::describe_narrow(a + 32 * k),
                                              hopper::describe_narrow(b + 32 * k));
      }
    } else {
      multiply_slabs<T>(outer, accumulate, a, b);
    }
    cute::warpgroup_commit_batch();
  }

  __device__ Vector<float, 2> block(const Sum (&outer)[32 * kParts], int slice, int part, int i,
                                    int j) const {
    const Ledger<F>& ledger = this->ledger();
    const int row = 2 * this->warp_ + i;
    Vector<float, 2> two;
    SCIFUSE_UNROLL
    for (int e = 0; e < 2; ++e) {
      const Sum sum = outer[4 * (kParts * j + part) + 2 * i + e];
      if constexpr (F::kInt8) {
        const Quantisation a = ledger.columns[row][8 * slice + quad_index()];
        const Quantisation b = load_vector<Quantisation, 2>(ledger.columns[kTileRows + j],
                                                            8 * part + 2 * lane_in_quad())
                                   .element[e];
        two.element[e] =
            static_cast<float>(static_cast<int32_t>(sum)) * b.scale * a.scale + a.mean * b.mean;
      } else {
        two.element[e] = sum;
      }
      if (F::kShrinks) two.element[e] *= static_cast<float>(ledger.shrink[row * kTileColumns + j]);
    }
    return two;
  }

  __device__ void turn(const Sum (&outer)[32 * kParts], int slice, int part,
                       uint32_t (&operand)[16]) {
    const int lane = lane_index();
    __syncwarp();
    Consumer<F>::turn([&](int i, int j) { return block(outer, slice, part, i, j); });
    __syncwarp();
    SCIFUSE_UNROLL
    for (int k = 0; k < 16; k += 4) {
      cute::SM75_U32x4_LDSM_N::copy(
          this->template unit<cute::uint128_t>(lane % 16, k / 2 + lane / 16), operand[k],
          operand[k + 1], operand[k + 2], operand[k + 3]);
    }
  }

  // From the warp's buffer. Eight lanes take a line.
  __device__ void keep(const Tile& tile, int part) const {
    const int line = lane_index() / 8, unit = lane_index() % 8;
    T* to = this->outer_row(tile, 0) + line * kOuterSize + part * kLine + 8 * unit;
    SCIFUSE_UNROLL
    for (int i = 0; i < 2; ++i, to += int64_t{this->p_.side[1].padded} * kOuterSize) {
      SCIFUSE_UNROLL
      for (int j = 0; j < kTileColumns; j += 4)
        __stcs(reinterpret_cast<uint4*>(to + j * kOuterSize),
               this->template unit<uint4>(8 * i + j + line, unit));
    }
  }

  // One slice. before(part) and after(part) stand either side of issuing that part's products.
  template <class Before, class After>
  __device__ void apply_weight(float (&channels)[64], uint32_t (&operands)[kParts][16],
                               bool accumulate, Before before, After after) {
    SCIFUSE_UNROLL
    for (int part = 0; part < kParts; ++part) {
      before(part);
      auto& operand = operands[part];
      const hopper::Place stage = this->stages_.acquire();
      hopper::pin(operand);
      cute::warpgroup_arrive();
      SCIFUSE_UNROLL
      for (int k = 0; k < 16; k += 4) {
        hopper::issue<hopper::RegisterProduct<T>>(
            channels, accumulate || part > 0 || k > 0, operand[k], operand[k + 1], operand[k + 2],
            operand[k + 3], hopper::describe(stage + 8 * k, 16));
      }
      cute::warpgroup_commit_batch();
      after(part);
      if (part > 0) this->stages_.template retire<1>();
    }
    this->stages_.template retire<0>();
    hopper::pin(channels);
  }

  // Calls use(place) with the first of the thread's 16 vectors, which lie kConsumers apart.
  template <class Use>
  __device__ void with_parked(int first, Use use) const {
    if (first == kTileChannels) return use(this->shared_.parked + threadIdx.x);
    const int64_t tile = (first / kTileChannels - 2) * gridDim.x + blockIdx.x;
    use(reinterpret_cast<float4*>(this->space_.parked) + tile * 16 * kConsumers + threadIdx.x);
  }

  static __device__ void take_up(const float4* place, float (&sums)[64]) {
    SCIFUSE_UNROLL
    for (int k = 0; k < 16; ++k) {
      const float4 four = place[k * kConsumers];
      sums[4 * k] = four.x, sums[4 * k + 1] = four.y, sums[4 * k + 2] = four.z,
               sums[4 * k + 3] = four.w;
    }
  }

  __device__ void apply_further_weights(uint32_t (&operands)[kParts][16], bool accumulate) {
    SCIFUSE_NO_UNROLL
    for (int first = kTileChannels; first < this->p_.pair_channels; first += kTileChannels) {
      float sums[64] = {};
      if (accumulate) with_parked(first, [&](const float4* place) { take_up(place, sums); });
      hopper::pin(sums);
      apply_weight(sums, operands, true, [](int) {}, [](int) {});
      with_parked(first, [&](float4* place) {
        SCIFUSE_UNROLL
        for (int k = 0; k < 16; ++k)
          place[k * kConsumers] = {sums[4 * k], sums[4 * k + 1], sums[4 * k + 2], sums[4 * k + 3]};
      });
    }
  }
};

#endif

}  // namespace fused

void launch_fused_half(const Queue& queue, const Problem& p, const FusedSpace& space) {
  const auto launch = [&]<class T, bool Wide>() {
    using fused::Form, fused::HalfConsumer;
    if (space.columns[0])
      return fused::launch<Form<T, 4, true, Wide>, HalfConsumer>(queue, p, space);
    if (p.padded_hidden == kHidden)
      return fused::launch<Form<T, 4, false, Wide>, HalfConsumer>(queue, p, space);
    fused::launch<Form<T, 2, false, Wide>, HalfConsumer>(queue, p, space);
  };
  with_floating(p.operand_type, [&]<class T>() {
    if constexpr (sizeof(T) == 2) {
      if (p.pair_channels > kTileChannels) return launch.template operator()<T, true>();
      launch.template operator()<T, false>();
    }
  });
}

}  // namespace scifuse::opm
