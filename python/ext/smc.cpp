// Tuples hold what the Python side groups:
//   arrays  A, C, Q, R, B, state_offset, observation_offset, and to start a series initial_mean and
//           initial_cov; or else a Program and its parameters
//   random    key, t, first_filter, common_noise
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include "pacing.h"
#include "program.h"
#include "runtime/checks.h"

namespace scifuse::python {
namespace {

using Output = Host::Output;

nb::handle item(const nb::tuple& tuple, Py_ssize_t index) {
  PyObject* found = PyTuple_GetItem(tuple.ptr(), index);
  if (!found) throw nb::python_error();
  return found;
}

smc::ModelArgs model_of(Viewer& view, const nb::tuple& arrays) {
  if (nb::isinstance<Program>(item(arrays, 0)))
    return nb::cast<Program&>(item(arrays, 0)).bind(view, arrays);
  return smc::LinearGaussianArgs{
      .A = view("A", item(arrays, 0)),
      .C = view("C", item(arrays, 1)),
      .Q = {view.optional("Q", item(arrays, 2))},
      .R = {view.optional("R", item(arrays, 3))},
      .B = view.optional("B", item(arrays, 4)),
      .state_offset = view.optional("state_offset", item(arrays, 5)),
      .observation_offset = view.optional("observation_offset", item(arrays, 6))};
}

smc::RandomStream random_of(Viewer& view, nb::handle key_array, const nb::tuple& random) {
  return {static_cast<uint64_t>(nb::cast<int64_t>(item(random, 0))),
          view.optional("key", key_array), nb::cast<int64_t>(item(random, 1)),
          nb::cast<int64_t>(item(random, 2)), nb::cast<bool>(item(random, 3))};
}

// data: particles, log_weights, observation, inputs. draws: normals, uniform, the key's array.
// options: process_noise, obs_noise, predict, whether the likelihood is wanted.
nb::tuple step(const nb::tuple& adapter, const nb::tuple& data, const nb::tuple& arrays,
               const nb::tuple& draws, const nb::tuple& random, const nb::tuple& options,
               bool want_ancestors) {
  Viewer view;
  smc::StepArgs args{
      .model = model_of(view, arrays),
      .particles = view("particles", item(data, 0)),
      .log_weights = view("log_weights", item(data, 1)),
      .observation = view("observation", item(data, 2)),
      .inputs = view.optional("inputs", item(data, 3)),
      .random = random_of(view, item(draws, 2), random),
      .normals = view.optional("normals", item(draws, 0)),
      .uniform = view.optional("uniform", item(draws, 1)),
      .predict = nb::cast<bool>(item(options, 2)),
  };
  if (auto* model = std::get_if<smc::LinearGaussianArgs>(&args.model)) {
    model->Q.scale = nb::cast<double>(item(options, 0));
    model->R.scale = nb::cast<double>(item(options, 1));
  }
  const bool want_likelihood = nb::cast<bool>(item(options, 3));
  const Host host(adapter, item(data, 0), args.particles.device);
  const smc::Plan plan = smc::plan(args, host.properties(), preferences().smc);

  const Shape slots = plan.batch.followed_by({plan.num_particles});
  const Output states =
      host.allocate(slots.followed_by({args.particles.shape.from_end(1)}), plan.dtype);
  const Output weights = host.allocate(slots, plan.dtype);
  const Output likelihood = want_likelihood ? host.allocate(plan.batch, DType::float64) : Output{};
  const Output ancestors = want_ancestors ? host.allocate(slots, DType::int32) : Output{};
  const smc::StepOutputs outputs{states.data, weights.data, likelihood.as<double>(),
                                 ancestors.as<int32_t>()};
  host.run(plan.workspace_bytes,
           [&](const Resources& resources) { smc::run(plan, args, outputs, resources); });
  return nb::make_tuple(states.array, weights.array, likelihood.array, ancestors.array);
}

nb::tuple resample(const nb::tuple& adapter, nb::handle log_weights, nb::handle uniform,
                   nb::handle key_array, const nb::tuple& random, std::string_view scheme,
                   std::optional<int64_t> num_samples) {
  Viewer view;
  const smc::ResampleArgs args{view("log_weights", log_weights), num_samples,
                               smc::scheme_named(scheme), random_of(view, key_array, random),
                               view.optional("uniform", uniform)};
  const Host host(adapter, log_weights, args.log_weights.device);
  const smc::Plan plan = smc::plan(args, host.properties(), preferences().smc);
  const Output ancestors = host.allocate(
      plan.batch.followed_by({num_samples.value_or(plan.num_particles)}), DType::int32);
  const Output total = host.allocate(plan.batch, DType::float64);
  host.run(plan.workspace_bytes, [&](const Resources& resources) {
    smc::run(plan, args, {ancestors.as<int32_t>(), total.as<double>()}, resources);
  });
  return nb::make_tuple(ancestors.array, total.array);
}

// The host overcommits, so there an allocation would succeed and the run be killed part-way.
void check_memory(const smc::Plan& plan, const smc::FilterArgs& args) {
  const double length = static_cast<double>(args.observations.shape.from_end(2));
  const double D = plan.state_size, real = size_of(plan.dtype);
  const double filters = static_cast<double>(plan.batch.count()),
               particles = filters * plan.num_particles;
  const double history =
      args.keep == smc::Keep::history ? particles * length * ((D + 1) * real + 4) : 0;
  const double summaries =
      args.keep >= smc::Keep::summaries ? filters * length * ((2 * D + 1) * real + 8) : 0;
  const double bytes =
      history + summaries + particles * (D + 1) * real + static_cast<double>(plan.workspace_bytes);
  constexpr double kGiB = 1 << 30;
  if (bytes < kGiB / 4) return;
  const double room = memory_of(args.observations.device);
  if (bytes <= room) return;
  std::ostringstream message;
  message.precision(3);
  message << (history > 0 ? "keep='history'" : "this run") << " needs " << bytes / kGiB
          << " GiB, but " << args.observations.device << " has " << room / kGiB
          << " GiB; keep less, or run fewer particles, filters or observations at a time";
  PyErr_SetString(PyExc_MemoryError, message.str().c_str());
  throw nb::python_error();
}

// data: observations, inputs. start: None, or as smc::Start. `varying` has a bit for each of
// `arrays`. Returns the arrays of smc::FilterOutputs that `keep` asks for, in order.
nb::list filter(const nb::tuple& adapter, const nb::tuple& data, const nb::tuple& arrays,
                const std::optional<nb::tuple>& start, nb::handle key_array,
                const nb::tuple& random, unsigned varying, bool starts_before_data,
                int64_t num_particles, std::optional<int64_t> replicates, std::string_view scheme,
                double ess_threshold, std::string_view keep, nb::handle progress) {
  Viewer view;
  smc::FilterArgs args{.model = model_of(view, arrays),
                       .observations = view("observations", item(data, 0)),
                       .inputs = view.optional("inputs", item(data, 1)),
                       .num_particles = num_particles,
                       .replicates = replicates,
                       .random = random_of(view, key_array, random),
                       .scheme = smc::scheme_named(scheme),
                       .ess_threshold = ess_threshold,
                       .keep = smc::keep_named(keep)};
  std::visit([&](auto& model) { model.starts_before_data = starts_before_data; }, args.model);
  if (auto* model = std::get_if<smc::LinearGaussianArgs>(&args.model)) {
    const auto bit = [&](int k) { return (varying >> k & 1) != 0; };
    model->time_varying = {bit(0), bit(1), bit(2), bit(3), bit(4), bit(5), bit(6)};
    if (!start) {
      model->initial_mean = view.optional("initial_mean", item(arrays, 7));
      model->initial_cov = view.optional("initial_cov", item(arrays, 8));
    }
  }
  if (start) {
    args.start = {
        view("start.particles", item(*start, 0)), view("start.log_weights", item(*start, 1)),
        view("start.log_likelihood", item(*start, 2)), view("start.failed_at", item(*start, 3))};
  }
  const Host host(adapter, item(data, 0), args.observations.device);
  const smc::Plan plan = smc::plan(args, host.properties(), preferences().smc);
  check_memory(plan, args);

  const int64_t T = args.observations.shape.from_end(2), P = plan.num_particles,
                D = plan.state_size;
  nb::list results;
  const auto add = [&]<class Element>(Element*& pointer, std::initializer_list<int64_t> own,
                                      DType type) {
    const Output output = host.allocate(plan.batch.followed_by(own), type);
    pointer = output.as<Element>();
    results.append(output.array);
  };
  smc::FilterOutputs outputs;
  add(outputs.particles, {P, D}, plan.dtype);
  add(outputs.log_weights, {P}, plan.dtype);
  add(outputs.log_total, {}, DType::float64);
  add(outputs.log_likelihood, {}, DType::float64);
  add(outputs.failed_at, {}, DType::int64);
  if (args.keep >= smc::Keep::summaries) {
    add(outputs.terms, {T}, DType::float64);
    add(outputs.ess, {T}, plan.dtype);
    add(outputs.mean, {T, D}, plan.dtype);
    add(outputs.variance, {T, D}, plan.dtype);
  }
  if (args.keep == smc::Keep::history) {
    add(outputs.all_particles, {T, P, D}, plan.dtype);
    add(outputs.all_log_weights, {T, P}, plan.dtype);
    add(outputs.all_ancestors, {T, P}, DType::int32);
    add(outputs.all_log_totals, {T}, DType::float64);
  }
  host.run(plan.workspace_bytes, [&](const Resources& all) {
    run_in_ranges(args.observations.device, all, T, plan.seconds_per_step, progress,
                  [&](const Resources& resources, int64_t begin, int64_t end) {
                    smc::run(plan, args, outputs, resources, begin, end);
                  });
  });
  return results;
}

}  // namespace

void bind_smc(nb::module_& module) {
  const auto any = nb::arg().none();
  const nb::arg value;
  module.def("smc_step", &step);
  module.def("smc_resample", &resample, value, any, any, any, value, value, any);
  module.def("smc_filter", &filter, value, value, value, any, any, value, value, value, value, any,
             value, value, value, any);
  module.def("check_covariance", [](const char* name, nb::handle covariance, bool definite) {
    smc::check_covariance(name, Viewer()(name, covariance), definite);
  });
}

}  // namespace scifuse::python
