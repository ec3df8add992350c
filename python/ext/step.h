// What every binding of the filter's step shares.
#pragma once

#include "arrays.h"

namespace scifuse::python {

// item(k) is A, C, Q, R, B, state_offset and observation_offset in turn.
template <class AnyViewer, class Item>
smc::LinearGaussianArgs linear_gaussian_of(AnyViewer& view, Item item) {
  return {.A = view("A", item(0)),
          .C = view("C", item(1)),
          .Q = {view.optional("Q", item(2))},
          .R = {view.optional("R", item(3))},
          .B = view.optional("B", item(4)),
          .state_offset = view.optional("state_offset", item(5)),
          .observation_offset = view.optional("observation_offset", item(6))};
}

// Returns the particles, the weights and, if they are wanted, the likelihood and the ancestors.
template <class AnyHost>
auto run_step(const AnyHost& host, const smc::Plan& plan, const smc::StepArgs& args,
              bool want_likelihood, bool want_ancestors) {
  using Output = typename AnyHost::Output;
  const Shape slots = plan.batch.followed_by({plan.num_particles});
  std::array<Output, 4> all{
      host.allocate(slots.followed_by({args.particles.shape.from_end(1)}), plan.dtype),
      host.allocate(slots, plan.dtype),
      want_likelihood ? host.allocate(plan.batch, DType::float64) : Output{},
      want_ancestors ? host.allocate(slots, DType::int32) : Output{}};
  const smc::StepOutputs outputs{all[0].data, all[1].data, all[2].template as<double>(),
                                 all[3].template as<int32_t>()};
  host.run(plan.workspace_bytes,
           [&](const Resources& resources) { smc::run(plan, args, outputs, resources); });
  return all;
}

}  // namespace scifuse::python
