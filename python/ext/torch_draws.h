// Draws what torch's `randn` and then `rand` would on a GPU, in float32, with one launch in place
// of two operators. smc/_torch_stream.py checks that the torch in use agrees.
#pragma once

#include "scifuse/runtime.h"

namespace scifuse::python {

// One call of torch's. Each of its threads is a Philox sequence, and takes a counter for every four
// values; value k goes to thread k % threads.
struct TorchDraw {
  static constexpr int kBlock = 256;

  uint32_t count;
  uint32_t threads;
  uint32_t rounds;

  TorchDraw(int64_t values, uint32_t most_threads)
      : count(static_cast<uint32_t>(values)),
        threads(smaller<uint32_t>(round_up(count, kBlock), most_threads)),
        rounds(ceil_div(count, 4 * threads)) {}
};

struct TorchDraws {
  TorchDraw normals, uniforms;
  uint64_t seed, counter;
  float* to;  // the normals, and then the uniforms
};

void launch_torch_draws(const TorchDraws& draws, Device device, const DeviceProperties& properties,
                        void* stream);

}  // namespace scifuse::python
