#include "scifuse/smc/covariance.h"
#include "smc/inputs.h"

namespace scifuse::smc {
namespace {

void check_counter(const char* name, int64_t value, int64_t first, int64_t last) {
  if (value < first || value > last)
    fail<ValueError>(name, " is ", value, "; expected ", first, " to ", last);
}

void check_type(Named given, DType type) {
  if (given.tensor.dtype != type)
    fail<TypeError>(given.name, " has type ", given.tensor.dtype, "; expected ", type);
}

void check_time(int64_t time, int64_t length) { check_counter("t", time, 0, kMaxBatch - length); }

void check_random(const RandomStream& random, Named reference, const Shape& batch) {
  const int64_t streams = random.common_noise ? 1 : larger<int64_t>(batch.count(), 1);
  check_counter("first_filter", random.first_filter, 0, kMaxBatch + 1 - streams);
  if (const auto& table = random.streams) {
    check_type({"streams", *table}, DType::int32);
    check_same_device({"streams", *table}, reference);
    const int64_t rows = table->shape.size[0];
    const bool dense = table->shape == Shape{rows, 4} && table->stride[0] == 4 &&
                       table->stride[1] == 1 && is_aligned(table->data, 8);
    if (!dense || (rows > 0 ? batch.count() % rows : batch.count()) != 0 || random.time != 0) {
      fail<ValueError>("streams has shape ", table->shape,
                       "; expected a contiguous [n, 4], with n "
                       "dividing a batch of ",
                       batch.count(), ", and t = 0");
    }
  }
  if (!random.key_array) return;
  const Named key{"key", *random.key_array};
  check_type(key, DType::int64);
  if (key.tensor.shape.count() != 1)
    fail<ValueError>("key has shape ", key.tensor.shape, "; expected one element");
  check_same_device(key, reference);
}

// `reference` sets the device and, for the built-in model, the type.
void check_types(const Inputs& inputs, Named reference, const CustomModelArgs* custom = nullptr) {
  check_real(reference);
  for (int k = 0; k < kFirstParameter; ++k) {
    const auto input = static_cast<Input>(k);
    if (!inputs.has(input)) continue;
    check_same_device(inputs.named(input), reference);
    if (input <= kUniform) check_real(inputs.named(input));
    if (!custom && input < kUniform) check_same_dtype(inputs.named(input), reference);
    if (custom && input <= kLogWeights) check_type(inputs.named(input), custom->dtype);
  }
  if (!custom) return;
  for (const Parameter& parameter : custom->parameters) {
    if (!parameter.array) continue;
    check_same_device({parameter.name, *parameter.array}, reference);
    check_real({parameter.name, *parameter.array});
  }
}

int64_t length_of(const Inputs& inputs, Input input) {
  return inputs[input].shape.from_end(inputs.array[input].own_rank);
}

// `axes` names the own axes but for time, and `because` what set their sizes.
void check_axes(const Inputs& inputs, Input input, std::initializer_list<int64_t> own,
                const char* axes, const char* because) {
  if (!inputs.has(input)) return;
  const Shape& shape = inputs[input].shape;
  if (shape.rank >= inputs.array[input].own_rank && ends_in(shape, own)) return;
  fail<ValueError>(inputs.array[input].name, " has shape ", shape, "; expected [..., ",
                   inputs.timed[input] ? "T, " : "", axes, "], ending in ", Shape(own), because);
}

void check_input_rows(const Inputs& inputs, int64_t length) {
  if (!inputs.timed[kInputs] || length_of(inputs, kInputs) == length) return;
  fail<ValueError>("inputs has ", length_of(inputs, kInputs),
                   " rows; expected one for each of the ", length, " observations");
}

void check_entries(Named given, int rank, const char* axes) {
  check_rank(given, rank, axes);
  for (int axis = 1; axis <= rank; ++axis)
    check_size(given.name, "entries along an axis", given.tensor.shape.from_end(axis), kMaxEntries);
}

void check_model(const CustomModelArgs& model, const Inputs& inputs, int64_t D, int64_t time,
                 int64_t length) {
  if (D != model.state_size) {
    fail<ValueError>(inputs.array[kParticles].name, " has shape ", inputs[kParticles].shape,
                     "; expected [..., P, D], with the model's D = ", model.state_size);
  }
  if (inputs.has(kNormals)) fail<ValueError>("normals is given, but a custom model draws its own");
  check_size("model", "state components", D, kMaxComponents);
  if (model.parameters.size() > kMaxParameters)
    fail<ValueError>("model has ", model.parameters.size(), " parameters; expected at most ",
                     kMaxParameters);
  for (const Parameter& parameter : model.parameters) {
    check_counter("a parameter's rank", parameter.rank, 0, parameter.array ? 2 : 0);
    if (!parameter.array) continue;
    const Named given{parameter.name, *parameter.array};
    // The previous observations are such a matrix, with any number of rows.
    check_rank(given, parameter.rank, parameter.rank == 1 ? "[..., n]" : "[..., m, n]");
    for (int axis = 1; axis <= parameter.rank; ++axis)
      check_counter(given.name, given.tensor.shape.from_end(axis), 0, kMaxLength);
  }
  check_entries(inputs.named(kObservation), 1, "[..., O]");
  if (inputs.has(kInputs)) {
    check_rank(inputs.named(kInputs), inputs.array[kInputs].own_rank, "[..., T, U]");
    check_entries(inputs.named(kInputs), 1, "[..., U]");
  }
  if (model.observation_size)
    check_axes(inputs, kObservation, {*model.observation_size}, "O", " for this model");
  if (model.input_size) {
    if (inputs.has(kInputs) != (*model.input_size > 0)) {
      fail<ValueError>("inputs ", inputs.has(kInputs) ? "is given, but the model reads none"
                                                      : "is required, since the model reads them");
    }
    check_axes(inputs, kInputs, {*model.input_size}, "U", " for this model");
  }
  check_input_rows(inputs, length);
  check_time(time, length);
}

// For the `length` observations from `time`.
void check_model(const LinearGaussianArgs& model, const Inputs& inputs, int64_t D, int64_t time,
                 int64_t length) {
  const char* for_state =
      inputs.has(kParticles) ? " for particles [..., P, D]" : " for A [..., D, D]";
  const char* for_sensor = " for C [..., O, D]";
  check_rank(inputs.named(kC), 2, "[..., O, D]");
  const int64_t O = model.C.shape.from_end(2);
  check_size("C", "observed components", O, kMaxComponents);
  check_axes(inputs, kA, {D, D}, "D, D", inputs.has(kParticles) ? for_state : "");
  check_axes(inputs, kC, {O, D}, "O, D", for_state);
  check_axes(inputs, kQ, {D, D}, "D, D", for_state);
  check_axes(inputs, kR, {O, O}, "O, O", for_sensor);
  check_axes(inputs, kStateOffset, {D}, "D", for_state);
  check_axes(inputs, kObservationOffset, {O}, "O", for_sensor);
  check_axes(inputs, kInitialMean, {D}, "D", for_state);
  check_axes(inputs, kInitialCov, {D, D}, "D, D", for_state);
  check_axes(inputs, kObservation, {O}, "O", for_sensor);
  if (!model.Q.matrix && !is_variance(model.Q.scale, false)) {
    fail<ValueError>("process_noise is ", model.Q.scale, "; expected a finite number, at least 0");
  }
  if (!model.R.matrix && !is_variance(model.R.scale, true)) {
    fail<ValueError>("obs_noise is ", model.R.scale, "; expected a finite number above 0");
  }

  if (inputs.has(kB) != inputs.has(kInputs)) {
    fail<ValueError>("inputs ", model.B ? "is required, since the model has B"
                                        : "is given, but the model has no B");
  }
  if (model.B) {
    check_rank(inputs.named(kB), 2, "[..., D, U]");
    const int64_t U = model.B->shape.from_end(1);
    check_size("B", "input components", U, kMaxComponents);
    check_axes(inputs, kB, {D, U}, "D, U", for_state);
    check_axes(inputs, kInputs, {U}, "U", " for B [..., D, U]");
    check_input_rows(inputs, length);
  }
  check_time(time, length);
  for (int k = kA; k <= kObservationOffset; ++k) {
    const auto input = static_cast<Input>(k);
    if (!inputs.timed[input] || length_of(inputs, input) >= time + length) continue;
    fail<ValueError>(inputs.array[input].name, " varies over ", length_of(inputs, input),
                     " times; expected at least ", time + length);
  }
}

// Returns the state's size.
int64_t check_particles(const Inputs& inputs) {
  const Named particles = inputs.named(kParticles);
  check_rank(particles, 2, "[..., P, D]");
  const int64_t P = particles.tensor.shape.from_end(2), D = particles.tensor.shape.from_end(1);
  check_size(particles.name, "particles a filter", P, kMaxParticles);
  check_size(particles.name, "state components", D, kMaxComponents);
  check_axes(inputs, kLogWeights, {P}, "P", " for particles [..., P, D]");
  check_axes(inputs, kNormals, {P, D}, "P, D", "");
  return D;
}

}  // namespace

void check_real(Named given) {
  if (given.tensor.dtype == DType::float32 || given.tensor.dtype == DType::float64) return;
  fail<TypeError>(given.name, " has type ", given.tensor.dtype, "; expected float32 or float64");
}

Scheme scheme_named(std::string_view name) {
  return choice<Scheme>("scheme", name,
                        std::array{"systematic", "stratified", "multinomial", "residual"});
}

Keep keep_named(std::string_view name) {
  return choice<Keep>("keep", name, std::array{"likelihood", "summaries", "history", "last"});
}

Shape validate(const StepArgs& args) {
  const Inputs inputs(args);
  check_types(inputs, inputs.named(kParticles), std::get_if<CustomModelArgs>(&args.model));
  const int64_t D = check_particles(inputs);
  std::visit([&](const auto& model) { check_model(model, inputs, D, args.random.time, 1); },
             args.model);
  const Shape batch = broadcast_batch(inputs.array);
  check_random(args.random, inputs.named(kParticles), batch);
  return batch;
}

Shape validate(const ResampleArgs& args) {
  const Inputs inputs(args);
  const Named log_weights = inputs.named(kLogWeights);
  check_types(inputs, log_weights);
  check_rank(log_weights, 1, "[..., P]");
  const int64_t P = args.log_weights.shape.from_end(1), n = args.num_samples.value_or(P);
  check_size("log_weights", "particles a filter", P, kMaxParticles);
  check_counter("num_samples", n, 1, kMaxParticles);
  if (args.scheme != Scheme::systematic)
    check_axes(inputs, kUniform, {n}, "n", ", a draw for each sample");
  const Shape batch = broadcast_batch(inputs.array);
  check_time(args.random.time, 1);
  check_random(args.random, log_weights, batch);
  return batch;
}

Shape validate(const FilterArgs& args) {
  Inputs inputs(args);
  const Named observations = inputs.named(kObservation);
  const auto* custom = std::get_if<CustomModelArgs>(&args.model);
  check_types(inputs, observations, custom);
  check_rank(observations, 2, "[..., T, O]");
  const int64_t length = length_of(inputs, kObservation);
  if (length > kMaxLength)
    fail<ValueError>("observations has ", length, " rows; expected at most ", kMaxLength);
  if (!(args.ess_threshold >= 0 && args.ess_threshold <= 1))
    fail<ValueError>("ess_threshold is ", args.ess_threshold, "; expected 0 to 1");

  int64_t D = 0;
  if (args.start) {
    D = check_particles(inputs);
    check_type(inputs.named(kEarlierLikelihood), DType::float64);
    check_type(inputs.named(kEarlierFailure), DType::int64);
  } else if (custom) {
    check_counter("num_particles", args.num_particles, 1, kMaxParticles);
    D = custom->state_size;
  } else {
    for (const Input input : {kInitialMean, kInitialCov}) {
      if (!inputs.has(input))
        fail<ValueError>(inputs.array[input].name, " is required to start a series");
    }
    check_counter("num_particles", args.num_particles, 1, kMaxParticles);
    check_rank(inputs.named(kA), 2, "[..., D, D]");
    D = inputs[kA].shape.from_end(1);
    check_size("A", "state components", D, kMaxComponents);
  }
  std::visit([&](const auto& model) { check_model(model, inputs, D, args.random.time, length); },
             args.model);

  Shape batch = broadcast_batch(inputs.array);
  if (args.replicates) {
    check_counter("replicates", *args.replicates, 0, kMaxBatch);
    Tensor copies{.shape = {*args.replicates}};
    copies.shape.rank += batch.rank;
    std::fill_n(copies.shape.size.begin() + 1, batch.rank, 1);
    inputs.array[kReplicates] = {"replicates", &copies, 0};
    batch = broadcast_batch(inputs.array);
  }
  check_random(args.random, observations, batch);
  return batch;
}

}  // namespace scifuse::smc
