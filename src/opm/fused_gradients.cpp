#include "opm/fused_gradients.h"

#include <ranges>

namespace scifuse::opm {
namespace {

using gradient_tiles::kInner, gradient_tiles::kOuters;
using Job = FusedGradientsJob;

// Writing a task's result and reading it again take as long as this many steps.
constexpr int kTaskCost = 4;
constexpr int kMostSideParts = 4;

// Of every gradient, whether it is wanted or not, so that none's bits depend on the others.
int64_t side_steps(const Job& job, int block) {
  int64_t steps = 0;
  int place = block;
  for (const Contraction& side : job.side) {
    const int tasks = side.tasks(job.items), own = ceil_div(larger(tasks - place, 0), job.blocks);
    steps += int64_t{own} * (ceil_div(side.steps_of_item(), side.parts) + kTaskCost);
    place += own * job.blocks - tasks;
  }
  return steps;
}

// Returns the steps of the busiest block.
int64_t share(Job& job) {
  std::array<int64_t, Job::kMostWeightParts> all{};
  const auto taken = std::span(all).first(job.weight.parts);
  for (int part = 0; part < job.weight.parts; ++part)
    taken[part] = side_steps(job, Job::kWeightGroups * part);
  const int64_t total = int64_t{job.items} * job.weight.steps_of_item(),
                most = std::ranges::max(taken);
  const auto fill_to = [&](int64_t level) {
    int64_t end = 0;
    for (int part = 0; part < job.weight.parts; ++part) {
      end = smaller(end + larger<int64_t>(level - taken[part], 0), total);
      job.weight_steps[part + 1] = static_cast<int>(end);
    }
    return end;
  };
  const int64_t level =
      *std::ranges::partition_point(std::views::iota(int64_t{0}, most + total + 1),
                                    [&](int64_t steps) { return fill_to(steps) < total; });
  fill_to(level);
  return larger(level, most);
}

}  // namespace

bool can_fuse_gradients(const DeviceProperties& device, DType products, int64_t hidden,
                        int64_t pair_channels, std::optional<Path> prefer) {
  // Fewer hidden channels would be padded, where a library's time falls with their square.
  return device.compute_capability == 90 && products == DType::bfloat16 &&
         round_up(hidden, 8) == kHidden && pair_channels <= gradient_tiles::kLong &&
         prefer.value_or(Path::fused) == Path::fused;
}

FusedGradientsJob plan_fused_gradients(const Problem& p, int multiprocessors) {
  const int i_steps = p.side[0].padded / 2, j_chunks = p.side[1].padded / kInner,
            k_steps = kHidden / 2;
  const TiledOperand a{p.side[0].values, i_steps, 1, 0},
      b{p.side[1].values, j_chunks * k_steps, 1, k_steps},
      g{nullptr, i_steps * j_chunks, j_chunks, 1}, W{p.weights.out_weight, 0, 1, 0};
  Job job{.side = {{W, g, b, k_steps, j_chunks, p.side[0].padded / kOuters, 1},
                   {g, W, a, i_steps, 1, Job::kWeightGroups, j_chunks}},
          .weight = {a, b, g, i_steps, j_chunks, Job::kWeightGroups, 1},
          .items = p.items};
  const int64_t worth = ceil_div(3 * int64_t{p.items} * job.weight.steps_of_item(), 2 * kTaskCost);
  job.weight.parts = static_cast<int>(std::clamp<int64_t>(
      smaller<int64_t>(worth, multiprocessors / Job::kWeightGroups), 1, Job::kMostWeightParts));
  job.blocks = job.weight.parts * Job::kWeightGroups;

  const int longer = larger(job.side[0].steps_of_item(), job.side[1].steps_of_item());
  Job best{};
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int parts = 1; parts <= kMostSideParts; ++parts) {
    for (Contraction& side : job.side) side.parts = ceil_div(side.steps_of_item() * parts, longer);
    if (const int64_t steps = share(job); steps < least) best = job, least = steps;
  }
  return best;
}

void share_weight_gradient(FusedGradientsJob& job) { share(job); }

}  // namespace scifuse::opm
