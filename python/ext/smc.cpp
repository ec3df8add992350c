// Tuples hold what the Python side groups:
//   arrays  A, C, Q, R, B, state_offset, observation_offset, and to start a series initial_mean and
//           initial_cov; or else a Program and its parameters
//   random    key, t, first_filter, common_noise
// A key's array is one int64 or, if it is int32, a table of streams (smc::RandomStream).
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include "pacing.h"
#include "program.h"
#include "runtime/checks.h"
#include "step.h"
#include "xla.h"

namespace scifuse::python {
namespace {

Program* program_in(nb::handle value) {
  return nb::isinstance<Program>(value) ? &nb::cast<Program&>(value) : nullptr;
}
Program* program_in(const xla::Value& value) { return value.program(); }

// Compiling for the CPU can fail, which is better said before XLA runs the call.
void compile_ahead(const Host& host, const smc::ModelArgs& model, const smc::Plan& plan) {
  const auto* custom = std::get_if<smc::CustomModelArgs>(&model);
  if (host.rehearses() && host.knows_device() && custom && !plan.device.is_cuda())
    custom->code->on_cpu(plan.device.isa, plan.model_width);
}

template <class Caller>
constexpr bool kFromPython = std::is_same_v<Caller, Python>;

template <class Caller, class Tuple = typename Caller::Tuple>
smc::ModelArgs model_of(typename Caller::Viewer& view, const Tuple& arrays) {
  if (Program* program = program_in(Caller::item(arrays, 0)))
    return program->bind<Caller>(view, arrays);
  return linear_gaussian_of(view, [&](int k) -> decltype(auto) { return Caller::item(arrays, k); });
}

template <class Caller, class Tuple = typename Caller::Tuple, class Value = typename Caller::Value>
smc::RandomStream random_of(typename Caller::Viewer& view, Value key_array, const Tuple& random) {
  smc::RandomStream stream{
      static_cast<uint64_t>(Caller::template as<int64_t>(Caller::item(random, 0))),
      view.optional("key", key_array), Caller::template as<int64_t>(Caller::item(random, 1)),
      Caller::template as<int64_t>(Caller::item(random, 2)),
      Caller::template as<bool>(Caller::item(random, 3))};
  if (stream.key_array && stream.key_array->dtype == DType::int32)
    stream.streams.swap(stream.key_array);
  return stream;
}

// data: particles, log_weights, observation, inputs. draws: normals, uniform, the key's array.
// options: process_noise, obs_noise, predict, whether the likelihood is wanted.
template <class Caller, class Tuple = typename Caller::Tuple, class Value = typename Caller::Value>
auto step(const Value& library, const Tuple& data, const Tuple& arrays, const Tuple& draws,
          const Tuple& random, const Tuple& options, bool want_ancestors) {
  typename Caller::Viewer view;
  smc::StepArgs args{
      .model = model_of<Caller>(view, arrays),
      .particles = view("particles", Caller::item(data, 0)),
      .log_weights = view("log_weights", Caller::item(data, 1)),
      .observation = view("observation", Caller::item(data, 2)),
      .inputs = view.optional("inputs", Caller::item(data, 3)),
      .random = random_of<Caller>(view, Caller::item(draws, 2), random),
      .normals = view.optional("normals", Caller::item(draws, 0)),
      .uniform = view.optional("uniform", Caller::item(draws, 1)),
      .predict = Caller::template as<bool>(Caller::item(options, 2)),
  };
  if (auto* model = std::get_if<smc::LinearGaussianArgs>(&args.model)) {
    model->Q.scale = Caller::template as<double>(Caller::item(options, 0));
    model->R.scale = Caller::template as<double>(Caller::item(options, 1));
  }
  const bool want_likelihood = Caller::template as<bool>(Caller::item(options, 3));
  const typename Caller::Host host(library, Caller::item(data, 0), args.particles.device);
  const smc::Plan plan = smc::plan(args, host.properties(), host.smc_path());
  if constexpr (kFromPython<Caller>) compile_ahead(host, args.model, plan);
  const auto [states, weights, likelihood, ancestors] =
      run_step(host, plan, args, want_likelihood, want_ancestors);
  return Caller::tuple(states.array, weights.array, likelihood.array, ancestors.array);
}

template <class Caller, class Tuple = typename Caller::Tuple, class Value = typename Caller::Value>
auto resample(const Value& library, Value log_weights, Value uniform, Value key_array,
              const Tuple& random, std::string_view scheme, std::optional<int64_t> num_samples) {
  using Output = typename Caller::Host::Output;
  typename Caller::Viewer view;
  const smc::ResampleArgs args{
      view("log_weights", log_weights), num_samples, smc::scheme_named(scheme),
      random_of<Caller>(view, key_array, random), view.optional("uniform", uniform)};
  const typename Caller::Host host(library, log_weights, args.log_weights.device);
  const smc::Plan plan = smc::plan(args, host.properties(), host.smc_path());
  const Output ancestors = host.allocate(
      plan.batch.followed_by({num_samples.value_or(plan.num_particles)}), DType::int32);
  const Output total = host.allocate(plan.batch, DType::float64);
  host.run(plan.workspace_bytes, [&](const Resources& resources) {
    smc::run(plan, args, {ancestors.template as<int32_t>(), total.template as<double>()},
             resources);
  });
  return Caller::tuple(ancestors.array, total.array);
}

// The host overcommits, so there an allocation would succeed and the run be killed part-way.
void check_memory(const smc::Plan& plan, const smc::FilterArgs& args) {
  const auto rows = static_cast<double>(args.rows_kept());
  const double D = plan.state_size, real = size_of(plan.dtype);
  const double filters = static_cast<double>(plan.batch.count()),
               particles = filters * plan.num_particles;
  const double history =
      args.keep == smc::Keep::history ? particles * rows * ((D + 1) * real + 4) : 0;
  const double summaries = filters * rows * ((2 * D + 1) * real + 8);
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
template <class Caller, class Tuple = typename Caller::Tuple, class Value = typename Caller::Value>
auto filter(const Value& library, const Tuple& data, const Tuple& arrays,
            const std::optional<Tuple>& start, Value key_array, const Tuple& random,
            unsigned varying, bool starts_before_data, int64_t num_particles,
            std::optional<int64_t> replicates, std::string_view scheme, double ess_threshold,
            std::string_view keep, [[maybe_unused]] Value progress) {
  using Output = typename Caller::Host::Output;
  typename Caller::Viewer view;
  smc::FilterArgs args{.model = model_of<Caller>(view, arrays),
                       .observations = view("observations", Caller::item(data, 0)),
                       .inputs = view.optional("inputs", Caller::item(data, 1)),
                       .num_particles = num_particles,
                       .replicates = replicates,
                       .random = random_of<Caller>(view, key_array, random),
                       .scheme = smc::scheme_named(scheme),
                       .ess_threshold = ess_threshold,
                       .keep = smc::keep_named(keep)};
  std::visit([&](auto& model) { model.starts_before_data = starts_before_data; }, args.model);
  if (auto* model = std::get_if<smc::LinearGaussianArgs>(&args.model)) {
    const auto bit = [&](int k) { return (varying >> k & 1) != 0; };
    model->time_varying = {bit(0), bit(1), bit(2), bit(3), bit(4), bit(5), bit(6)};
    if (!start) {
      model->initial_mean = view.optional("initial_mean", Caller::item(arrays, 7));
      model->initial_cov = view.optional("initial_cov", Caller::item(arrays, 8));
    }
  }
  if (start) {
    args.start = {view("start.particles", Caller::item(*start, 0)),
                  view("start.log_weights", Caller::item(*start, 1)),
                  view("start.log_likelihood", Caller::item(*start, 2)),
                  view("start.failed_at", Caller::item(*start, 3))};
  }
  const typename Caller::Host host(library, Caller::item(data, 0), args.observations.device);
  const smc::Plan plan = smc::plan(args, host.properties(), host.smc_path());
  if constexpr (kFromPython<Caller>) {
    if (host.knows_device()) check_memory(plan, args);
    compile_ahead(host, args.model, plan);
  }

  const int64_t T = args.rows_kept(), P = plan.num_particles, D = plan.state_size;
  typename Caller::List results;
  const auto add = [&]<class Element>(Element*& pointer, std::initializer_list<int64_t> own,
                                      DType type) {
    const Output output = host.allocate(plan.batch.followed_by(own), type);
    pointer = output.template as<Element>();
    results.append(output.array);
  };
  smc::FilterOutputs outputs;
  add(outputs.particles, {P, D}, plan.dtype);
  add(outputs.log_weights, {P}, plan.dtype);
  add(outputs.log_total, {}, DType::float64);
  add(outputs.log_likelihood, {}, DType::float64);
  add(outputs.failed_at, {}, DType::int64);
  if (args.keep != smc::Keep::likelihood) {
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
  const int64_t length = args.observations.shape.from_end(2);
  host.run(plan.workspace_bytes, [&](const Resources& all) {
    if constexpr (kFromPython<Caller>) {
      run_in_ranges(args.observations.device, all, length, plan.seconds_per_step, progress,
                    [&](const Resources& resources, int64_t begin, int64_t end) {
                      smc::run(plan, args, outputs, resources, begin, end);
                    });
    } else {
      smc::run(plan, args, outputs, all, 0, length);
    }
  });
  return results;
}

}  // namespace

void bind_smc(nb::module_& module) {
  const auto any = nb::arg().none();
  const nb::arg value;
  module.def("smc_step", &step<Python>);
  module.def("smc_resample", &resample<Python>, value, any, any, any, value, value, any);
  module.def("smc_filter", &filter<Python>, value, value, value, any, any, value, value, value,
             value, any, value, value, value, any);
  bind_handler<&step<Xla>>(module, "smc_step");
  bind_handler<&resample<Xla>>(module, "smc_resample");
  bind_handler<&filter<Xla>>(module, "smc_filter");
  module.def("check_covariance", [](const char* name, nb::handle covariance, bool definite) {
    smc::check_covariance(name, Viewer()(name, covariance), definite);
  });
}

}  // namespace scifuse::python
