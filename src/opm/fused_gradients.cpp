#include "opm/fused_gradients.h"

#include <algorithm>
#include <ranges>

namespace scifuse::opm {
namespace {

using gradient_tiles::kInner, gradient_tiles::kOuters;
using Job = FusedGradientsJob;

// Writing a task's result and reading it again take as long as this many steps.
constexpr int kTaskCost = 4;
constexpr int kMostSideParts = 4;

// The steps of the sides that each part's first block takes. They count whether their gradients are
// wanted or not, so that none's bits depend on the others.
class SideSteps {
 public:
  explicit SideSteps(const Job& job) : parts_(job.weight.parts) {
    int first = 0;  // the block that has a side's first task
    for (const Contraction& side : job.side) {
      const int tasks = side.tasks(job.items), each = tasks / job.blocks,
                extra = tasks % job.blocks;
      const int64_t steps = ceil_div(side.steps_of_item(), side.parts) + kTaskCost;
      for (int part = 0; part < parts_; ++part) {
        const int place = Job::kWeightGroups * part - first;
        steps_[part] += steps * (each + ((place < 0 ? place + job.blocks : place) < extra ? 1 : 0));
      }
      first = (first + extra) % job.blocks;
    }
  }

  std::span<const int64_t> all() const { return std::span(steps_).first(parts_); }

  // Of the busiest block, once W's steps have evened them out.
  int64_t most_with(int64_t weight_steps) const {
    return larger(std::ranges::max(all()),
                  ceil_div(std::ranges::fold_left(all(), weight_steps, std::plus{}), parts_));
  }

 private:
  int parts_;
  std::array<int64_t, Job::kMostWeightParts> steps_{};
};

int64_t weight_steps_of(const Job& job) { return int64_t{job.items} * job.weight.steps_of_item(); }

}  // namespace

void share_weight_gradient(Job& job) {
  const SideSteps sides(job);
  const int64_t total = weight_steps_of(job);
  const auto fill_to = [&](int64_t level) {
    int64_t end = 0;
    for (int part = 0; const int64_t taken : sides.all()) {
      end = smaller(end + larger<int64_t>(level - taken, 0), total);
      job.weight_steps[++part] = static_cast<int>(end);
    }
    return end;
  };
  fill_to(*std::ranges::partition_point(std::views::iota(int64_t{0}, sides.most_with(total) + 1),
                                        [&](int64_t steps) { return fill_to(steps) < total; }));
}

int fused_depth(const DeviceProperties& device, DType products, int64_t hidden,
                int64_t pair_channels, std::optional<Path> prefer) {
  // Fewer hidden channels would be padded, where a library's time falls with their square.
  const bool serves = device.compute_capability == 90 && products == DType::bfloat16 &&
                      round_up(hidden, 8) == kHidden && pair_channels <= gradient_tiles::kLong &&
                      prefer.value_or(Path::fused) == Path::fused;
  return serves ? gradient_tiles::kLong : 0;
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
  const int64_t worth = ceil_div(3 * weight_steps_of(job), 2 * kTaskCost);
  job.weight.parts = static_cast<int>(std::clamp<int64_t>(
      smaller<int64_t>(worth, multiprocessors / Job::kWeightGroups), 1, Job::kMostWeightParts));
  job.blocks = job.weight.parts * Job::kWeightGroups;

  const int longer = larger(job.side[0].steps_of_item(), job.side[1].steps_of_item());
  Job best{};
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int parts = 1; parts <= kMostSideParts; ++parts) {
    for (Contraction& side : job.side) side.parts = ceil_div(side.steps_of_item() * parts, longer);
    if (const int64_t steps = SideSteps(job).most_with(weight_steps_of(job)); steps < least)
      best = job, least = steps;
  }
  return best;
}

}  // namespace scifuse::opm
