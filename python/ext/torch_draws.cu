// Every operation is the one that torch's kernels round, so the bits are the same.
#include "torch_draws.h"

#include "runtime/cuda.h"
#include "runtime/launch.h"
#include "scifuse/device.cuh"
#include "scifuse/smc/random.h"

namespace scifuse::python {
namespace {

// In (0, scale].
__device__ float scaled(uint32_t word, float scale) {
  return fmaf(static_cast<float>(word), scale * 0x1p-32F, scale * 0x1p-33F);
}

// pair(first word, second word) gives two values.
template <class Pair>
__device__ void draw(const TorchDraw& call, uint64_t seed, uint64_t counter, float* to, Pair pair) {
  const uint32_t thread = blockIdx.x * TorchDraw::kBlock + threadIdx.x;
  if (thread >= call.threads) return;
  const smc::Philox<uint32_t> philox({seed, thread, 0});
  for (uint32_t next = thread; next < call.count; ++counter) {
    uint32_t words[1][4];
    philox({static_cast<uint32_t>(counter >> 32)}, static_cast<uint32_t>(counter), words);
    SCIFUSE_UNROLL
    for (int k = 0; k < 4; k += 2, next += 2 * call.threads) {
      if (next >= call.count) return;
      const float2 two = pair(words[0][k], words[0][k + 1]);
      to[next] = two.x;
      if (next + call.threads < call.count) to[next + call.threads] = two.y;
    }
  }
}

__global__ void __launch_bounds__(TorchDraw::kBlock) torch_draws(const TorchDraws draws) {
  await_previous_kernel();
  draw(draws.normals, draws.seed, draws.counter, draws.to, [](uint32_t first, uint32_t second) {
    const float radius = sqrtf(-2 * logf(scaled(first, 1))), angle = scaled(second, 6.2831855F);
    return float2{__sinf(angle) * radius, __cosf(angle) * radius};
  });
  draw(draws.uniforms, draws.seed, draws.counter + draws.normals.rounds,
       draws.to + draws.normals.count, [](uint32_t first, uint32_t second) {
         const auto below_one = [](float u) { return u < 1 ? u : 0; };
         return float2{below_one(scaled(first, 1)), below_one(scaled(second, 1))};
       });
}

}  // namespace

void launch_torch_draws(const TorchDraws& draws, Device device, const DeviceProperties& properties,
                        void* stream) {
  const cuda::DeviceGuard guard(device);
  cuda::launch<torch_draws>({device, properties, stream},
                            {draws.normals.threads / TorchDraw::kBlock, TorchDraw::kBlock}, draws);
}

}  // namespace scifuse::python
