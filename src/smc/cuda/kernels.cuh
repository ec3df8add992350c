// What the step's and the series' launchers have in common.
#pragma once

#include "runtime/launch.h"
#include "smc/call.h"
#include "smc/cuda/wide_linear_gaussian.cuh"

namespace scifuse::smc {

// Other kernels pad a single component to two.
template <template <class> class IoType, class Real>
int width_for(const Call<IoType, Real>& call, KernelKind kind) {
  const bool single = kind == KernelKind::series_compact && call.job.custom;
  return single && call.job.state_size == 1 ? 1 : call.plan.model_width;
}

// built_in.template operator()<M>() gives the built-in model's kernel.
template <template <class> class IoType, class Real, class BuiltIn>
const void* find_kernel(const Call<IoType, Real>& call, KernelKind kind, int spread,
                        BuiltIn built_in) {
  const int width = width_for(call, kind);
  if (call.job.custom)
    return call.job.custom->code->on_cuda(call.plan.device.compute_capability, kind, width, spread);
  return with_model<Real>(width, [&]<class M>() {
    using Own = std::conditional_t<M::kWidth == 0, cuda::WideLinearGaussian<Real>, M>;
    return built_in.template operator()<Own>();
  });
}

struct Spreading {
  int spread;
  int shared_bytes;
};

// A heavy model, or a wide state that leaves room for few blocks, is always spread. Otherwise it
// pays only if the blocks are too few to fill the device.
inline Spreading choose_spread(const DeviceProperties& device, const SizedModel& model,
                               Holding holding, int particles, int summarised, int64_t blocks) {
  const int threads = tile_threads(particles);
  const auto spreading = [&](int spread) {
    const SharedLayout layout(model, holding, threads, model.draws_ahead(spread));
    return Spreading{spread, layout.bytes(threads, summarised)};
  };

  const bool few = blocks <= device.multiprocessors;
  if (model.heavy) return spreading(kMostSpread);
  const bool ahead =
      few && particles > kChunk / 2 &&
      kStaticSharedBytes + spreading(2).shared_bytes <= device.shared_bytes_per_block;
  return spreading(ahead || !model.narrow() ? 2 : 1);
}

inline scifuse::cuda::Grid packed_grid(const PackedShape& shape, int64_t filters) {
  return {.blocks = ceil_div(filters, shape.filters),
          .threads = shape.lanes,
          .shared_bytes = shape.bytes,
          .thread_rows = shape.filters};
}

}  // namespace scifuse::smc
