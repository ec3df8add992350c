#include "arrays.h"

namespace scifuse::python {
namespace {

// The arguments after `host` are those of the operator scifuse::smc_step.
nb::tuple step(const nb::tuple& adapter, nb::handle particles, nb::handle log_weights,
               nb::handle observation, nb::handle A, nb::handle C, nb::handle Q, nb::handle R,
               double process_noise, double obs_noise, nb::handle normals, nb::handle uniform,
               nb::handle key_array, int64_t key, int64_t t, int64_t first_filter,
               bool common_noise, bool predict, bool want_likelihood, bool want_ancestors) {
  Viewer view;
  const smc::StepArgs args{
      .model = {view("A", A), view("C", C), {view.optional("Q", Q), process_noise}, {view.optional("R", R), obs_noise}},
      .particles = view("particles", particles),
      .log_weights = view("log_weights", log_weights),
      .observation = view("observation", observation),
      .random = {static_cast<uint64_t>(key), view.optional("key", key_array), t, first_filter, common_noise},
      .normals = view.optional("normals", normals),
      .uniform = view.optional("uniform", uniform),
      .predict = predict,
  };
  const Host host(adapter, particles, args.particles.device);
  const smc::StepPlan plan = smc::plan(args, host.properties(), preferences().step);

  const Shape slots = plan.batch.followed_by({args.particles.shape.from_end(2)});
  const DType real = args.particles.dtype;
  const auto states = host.allocate(slots.followed_by({args.particles.shape.from_end(1)}), real);
  const auto weights = host.allocate(slots, real);
  const auto likelihood = want_likelihood ? host.allocate(plan.batch, DType::float64) : Host::Output{};
  const auto ancestors = want_ancestors ? host.allocate(slots, DType::int32) : Host::Output{};
  const smc::StepOutputs outputs{states.data, weights.data, static_cast<double*>(likelihood.data),
                                 static_cast<int32_t*>(ancestors.data)};
  host.run(plan.workspace_bytes, [&](const Resources& resources) { smc::run(plan, args, outputs, resources); });
  return nb::make_tuple(states.array, weights.array, likelihood.array, ancestors.array);
}

}  // namespace

void bind_smc(nb::module_& module) {
  const auto any = nb::arg().none();
  const nb::arg value;
  module.def("smc_step", &step, value, any, any, any, any, any, any, any, value, value, any, any, any,
             value, value, value, value, value, value, value);
  module.def("check_covariance", [](const char* name, nb::handle covariance, bool definite) {
    smc::check_covariance(name, Viewer()(name, covariance), definite);
  });
}

}  // namespace scifuse::python
