#include <bit>

#include "smc/step.h"
#include "smc/validate.h"

namespace scifuse::smc {
namespace {

// The tiled path takes a batch in rounds of about this much workspace: more means fewer launches.
constexpr int64_t kRoundBytes = int64_t{256} << 20;
// The kernels' static shared memory is less than this.
constexpr int kStaticSharedBytes = 1024;
// A CPU thread is worth waking for about this many multiply-adds.
constexpr double kWorkPerThread = 1e5;

template <class Real>
int resident_bytes(int width, const LinearGaussianParams& params, int num_particles) {
  const int threads = tile_threads(num_particles);
  return kStaticSharedBytes + window_bytes(threads) +
         with_model<Real>(width, [&]<class Model>() { return tile_bytes<Model>(params, threads); });
}

template <class Real>
void choose(StepPlan& plan, const LinearGaussianParams& params, int num_particles,
            std::optional<StepPath> prefer) {
  DeviceProperties& device = plan.device;
  const int64_t filters = plan.batch.count();
  const int tiles = ceil_div(num_particles, kTile), D = params.state_size;
  const bool cuda = device.compute_capability > 0;

  plan.model_width = D <= 16 ? static_cast<int>(std::bit_ceil(larger<unsigned>(D, 2))) : 0;
  if (cuda && (params.observation_size > kMaxResidentObservation ||
               resident_bytes<Real>(plan.model_width, params, num_particles) >
                   device.shared_bytes_per_block)) {
    plan.model_width = 0;
  }

  bool resident = false;
  if (cuda) {
    const int most_tiles = device.compute_capability == 90 ? kMaxClusterTiles : 1;
    resident = plan.model_width > 0 && tiles <= most_tiles && prefer != StepPath::tiled;
  } else {
    const double work = static_cast<double>(filters) * (num_particles + 64) *
                        (64 + D * (D + params.observation_size));
    device.threads = static_cast<int>(std::clamp<double>(work / kWorkPerThread, 1, device.threads));
    const bool balanced = filters % device.threads == 0 || filters >= int64_t{4} * device.threads;
    resident = prefer ? prefer == StepPath::resident : tiles == 1 || balanced;
  }
  plan.path = resident ? StepPath::resident : StepPath::tiled;
  if (filters == 0) return;

  const auto measure = [&](int64_t filters_at_once) {
    plan.filters_at_once = smaller(filters_at_once, filters);
    Arena arena;
    lay_out<Real>(arena, plan, params, num_particles);
    return plan.workspace_bytes = arena.bytes();
  };
  if (resident) {
    constexpr int64_t kMostBlocks = int64_t{1} << 30;
    measure(cuda ? kMostBlocks / tiles : device.threads);
  } else {
    measure(larger<int64_t>(kRoundBytes / static_cast<int64_t>(measure(1)), 1));
  }
}

}  // namespace

StepPlan plan(const StepArgs& args, const DeviceProperties& device, std::optional<StepPath> prefer) {
  StepPlan plan{.device = device, .batch = validate(args)};
  LinearGaussianParams params{};
  params.state_size = static_cast<int>(args.particles.shape.from_end(1));
  params.observation_size = static_cast<int>(args.observation.shape.from_end(1));
  const auto num_particles = static_cast<int>(args.particles.shape.from_end(2));
  if (args.particles.dtype == DType::float32) {
    choose<float>(plan, params, num_particles, prefer);
  } else {
    choose<double>(plan, params, num_particles, prefer);
  }
  return plan;
}

}  // namespace scifuse::smc
