#include "smc/inputs.h"

namespace scifuse::smc {

void Inputs::add(Input input, const char* name, const Tensor* tensor, int rank, bool has_time) {
  timed[input] = tensor && has_time;
  array[input] = {name, tensor, rank + (has_time ? 1 : 0)};
}

void Inputs::add_model(const LinearGaussianArgs& model) {
  const TimeVarying& varies = model.time_varying;
  add(kA, "A", &model.A, 2, varies.A);
  add(kC, "C", &model.C, 2, varies.C);
  add(kQ, "Q", pointer_to(model.Q.matrix), 2, varies.Q);
  add(kR, "R", pointer_to(model.R.matrix), 2, varies.R);
  add(kB, "B", pointer_to(model.B), 2, varies.B);
  add(kStateOffset, "state_offset", pointer_to(model.state_offset), 1, varies.state_offset);
  add(kObservationOffset, "observation_offset", pointer_to(model.observation_offset), 1,
      varies.observation_offset);
}

void Inputs::add_model(const CustomModelArgs& model) {
  for (const Parameter& parameter : model.parameters)
    array.push_back({parameter.name, pointer_to(parameter.array), parameter.rank});
}

Inputs::Inputs(const StepArgs& args) {
  std::visit([&](const auto& model) { add_model(model); }, args.model);
  add(kParticles, "particles", &args.particles, 2);
  add(kLogWeights, "log_weights", &args.log_weights, 1);
  add(kObservation, "observation", &args.observation, 1);
  add(kInputs, "inputs", pointer_to(args.inputs), 1);
  add(kNormals, "normals", pointer_to(args.normals), 2);
  add(kUniform, "uniform", pointer_to(args.uniform), 0);
}

Inputs::Inputs(const ResampleArgs& args) {
  add(kParticles, "log_weights", nullptr, 0);
  add(kLogWeights, "log_weights", &args.log_weights, 1);
  add(kUniform, "uniform", pointer_to(args.uniform), args.scheme == Scheme::systematic ? 0 : 1);
}

Inputs::Inputs(const FilterArgs& args) {
  std::visit([&](const auto& model) { add_model(model); }, args.model);
  add(kObservation, "observations", &args.observations, 1, true);
  add(kInputs, "inputs", pointer_to(args.inputs), 1, true);
  if (args.start) {
    add(kParticles, "start.particles", &args.start->particles, 2);
    add(kLogWeights, "start.log_weights", &args.start->log_weights, 1);
    add(kEarlierLikelihood, "start.log_likelihood", &args.start->log_likelihood, 0);
    add(kEarlierFailure, "start.failed_at", &args.start->failed_at, 0);
  } else {
    add(kParticles, "observations", nullptr, 0);
    const auto* model = std::get_if<LinearGaussianArgs>(&args.model);
    if (!model) return;
    add(kInitialMean, "initial_mean", pointer_to(model->initial_mean), 1);
    add(kInitialCov, "initial_cov", pointer_to(model->initial_cov), 2);
  }
}

}  // namespace scifuse::smc
