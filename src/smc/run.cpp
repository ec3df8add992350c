// Describes a call to the kernels or the CPU loops, and hands it over.
#include "runtime/cuda.h"
#include "runtime/float_mode.h"
#include "runtime/isa.h"
#include "smc/call.h"
#include "smc/model_params.h"

namespace scifuse::smc {
namespace {

template <template <class> class IoType, class Real>
void describe(Call<IoType, Real>& call, const Inputs& inputs, const Strides& strides,
              const RandomStream& random) {
  Io<Real>& io = call.io;
  io.num_particles = call.plan.num_particles;
  io.num_tiles = ceil_div(io.num_particles, kTile);
  io.state_size = call.job.state_size;
  io.common_noise = random.common_noise;
  io.time = static_cast<uint32_t>(random.time);
  io.first_filter = static_cast<uint32_t>(random.first_filter);
  io.key = random.key;
  io.key_array = random.key_array ? static_cast<const uint64_t*>(random.key_array->data) : nullptr;
  if (random.streams && random.streams->shape.count() > 0) {
    io.streams = {static_cast<const Stream*>(random.streams->data),
                  static_cast<uint32_t>(call.plan.batch.count() / random.streams->shape.size[0])};
  }
  io.equal_log_weight = static_cast<Real>(-std::log(io.num_particles));
  io.batch = strides.batch();
  io.particles = strides[kParticles];
  io.log_weights = strides[kLogWeights];
  io.resampling = {call.job.scheme, io.num_particles, strides[kUniform],
                   inputs.has(kUniform) && inputs[kUniform].dtype == DType::float64};
}

template <class CallType>
void hand_over(const CallType& call) {
  if (call.plan.batch.count() == 0) return;
  if (!call.device.is_cuda()) {
    const DefaultFloatMode mode;
    with_isa(call.plan.device.isa, [&]<Isa kIsa>() { run_on_cpu<kIsa>(call); });
  } else if constexpr (kWithCuda) {
    const scifuse::cuda::DeviceGuard guard(call.device);
    run_on_cuda(call);
  }
}

// The initial law is a transition with A = 0, and nothing observed.
template <class Real>
void draw_first_particles(const Call<SeriesIo, Real>& series, const Strides& strides) {
  LinearGaussianParams params = series.job.sizes();
  Call<StepIo, Real> call{series.plan,      series.job,  series.device,
                          series.resources, {series.io}, &params};
  call.io.time = kInitialTime;
  call.io.predict = true;
  call.io.log_likelihood = nullptr;
  call.io.particles = params.state_offset = strides.over_time(kInitialMean);
  params.observation_size = 0;
  params.Q = strides.over_time(kInitialCov);
  call.io.shares_model = shares_model(params);
  hand_over(call);
}

// A custom model draws its first particles within its first step, and ignores these. The core holds
// no memory on a GPU, so there they are the outputs.
template <class Real>
Strided ignored_particles(const Call<SeriesIo, Real>& call, const Strides& strides) {
  static constexpr Real kZero = 0;
  if (!call.device.is_cuda()) return {&kZero};
  const int64_t size = call.io.state_size, own = call.io.num_particles * size;
  if constexpr (kWithCuda) {
    scifuse::cuda::clear(call.device, call.io.out_particles,
                         call.plan.batch.count() * own * sizeof(Real), call.resources.stream);
  }
  return strides.dense(call.io.out_particles, own, {size, 1});
}

template <class Real>
void point_at(SeriesIo<Real>& io, const FilterOutputs& outputs, Keep keep) {
  io.out_particles = static_cast<Real*>(outputs.particles);
  io.out_log_weights = static_cast<Real*>(outputs.log_weights);
  io.log_total = outputs.log_total;
  io.log_likelihood = outputs.log_likelihood;
  io.failed_at = outputs.failed_at;
  if (keep == Keep::likelihood) return;
  io.terms = outputs.terms;
  io.ess = static_cast<Real*>(outputs.ess);
  io.mean = static_cast<Real*>(outputs.mean);
  io.variance = static_cast<Real*>(outputs.variance);
  if (keep != Keep::history) return;
  io.all_particles = static_cast<Real*>(outputs.all_particles);
  io.all_log_weights = static_cast<Real*>(outputs.all_log_weights);
  io.all_ancestors = outputs.all_ancestors;
  io.all_log_totals = outputs.all_log_totals;
}

void check_particles(const Plan& plan, const void* particles, const void* log_weights) {
  const int64_t count = plan.batch.count() * plan.num_particles;
  check_output("outputs.particles", particles, count * plan.state_size);
  check_output("outputs.log_weights", log_weights, count);
  check_aligned("outputs.particles", particles, plan.device);
}

void check_outputs(const Plan& plan, const FilterOutputs& outputs, Keep keep, int64_t rows) {
  const int64_t filters = plan.batch.count(), P = plan.num_particles, D = plan.state_size;
  check_particles(plan, outputs.particles, outputs.log_weights);
  check_output("outputs.log_total", outputs.log_total, filters);
  check_output("outputs.log_likelihood", outputs.log_likelihood, filters);
  check_output("outputs.failed_at", outputs.failed_at, filters);
  if (keep == Keep::likelihood) return;
  const int64_t steps = filters * rows;
  check_output("outputs.terms", outputs.terms, steps);
  check_output("outputs.ess", outputs.ess, steps);
  check_output("outputs.mean", outputs.mean, steps * D);
  check_output("outputs.variance", outputs.variance, steps * D);
  if (keep != Keep::history) return;
  check_output("outputs.all_particles", outputs.all_particles, steps * P * D);
  check_aligned("outputs.all_particles", outputs.all_particles, plan.device);
  check_output("outputs.all_log_weights", outputs.all_log_weights, steps * P);
  check_output("outputs.all_ancestors", outputs.all_ancestors, steps * P);
  check_output("outputs.all_log_totals", outputs.all_log_totals, steps);
}

}  // namespace

void run(const Plan& plan, const StepArgs& args, const StepOutputs& outputs,
         const Resources& resources) {
  const Inputs inputs(args);
  check_resources(plan.device, plan.workspace_bytes, inputs.named(kParticles), resources);
  check_particles(plan, outputs.particles, outputs.log_weights);
  if (!plan.device.is_cuda()) check_covariances(inputs, args.random.time, 1);
  const Strides strides(plan, inputs);
  with_real(plan.dtype, [&]<class Real>() {
    Call<StepIo, Real> call{plan, job_of(args), args.particles.device, resources};
    describe(call, inputs, strides, args.random);
    const ModelParams params(args.model, call.job, inputs, strides, args.random.time,
                             call.io.streams, false);
    call.params = params.data();
    call.io.predict = args.predict;
    call.io.resample = true;
    call.io.normals = strides[kNormals];
    call.io.shares_model = params.is_shared();
    call.io.out_particles = static_cast<Real*>(outputs.particles);
    call.io.out_log_weights = static_cast<Real*>(outputs.log_weights);
    call.io.log_likelihood = outputs.log_likelihood;
    call.io.ancestors = outputs.ancestors;
    hand_over(call);
  });
}

void run(const Plan& plan, const ResampleArgs& args, const ResampleOutputs& outputs,
         const Resources& resources) {
  const Inputs inputs(args);
  const int64_t filters = plan.batch.count(),
                samples = args.num_samples.value_or(plan.num_particles);
  check_resources(plan.device, plan.workspace_bytes, inputs.named(kLogWeights), resources);
  check_output("outputs.ancestors", outputs.ancestors, filters * samples);
  with_real(plan.dtype, [&]<class Real>() {
    Call<StepIo, Real> call{plan, job_of(args), args.log_weights.device, resources};
    describe(call, inputs, Strides(plan, inputs), args.random);
    call.io.resample = true;
    call.io.resampling.num_slots = static_cast<int>(samples);
    call.io.log_likelihood = outputs.log_total;
    call.io.ancestors = outputs.ancestors;
    hand_over(call);
  });
}

void run(const Plan& plan, const FilterArgs& args, const FilterOutputs& outputs,
         const Resources& resources, int64_t begin, int64_t end) {
  const Inputs inputs(args);
  const int64_t length = args.observations.shape.from_end(2), P = plan.num_particles;
  if (begin < 0 || end < begin || end > length)
    fail<ValueError>("the range is [", begin, ", ", end, "); expected one within [0, ", length,
                     ")");
  check_resources(plan.device, plan.workspace_bytes, inputs.named(kObservation), resources);
  check_outputs(plan, outputs, args.keep, args.rows_kept());
  if (!plan.device.is_cuda() && begin == 0) check_covariances(inputs, args.random.time, length);
  const Strides strides(plan, inputs);
  with_real(plan.dtype, [&]<class Real>() {
    Call<SeriesIo, Real> call{plan, job_of(args), args.observations.device, resources};
    SeriesIo<Real>& io = call.io;
    describe(call, inputs, strides, args.random);
    const bool starts = begin == 0 && !args.start;
    // A custom model then takes one step, with nothing predicted, observed or kept.
    const bool only_starts = starts && call.job.custom && length == 0;
    point_at(io, outputs, only_starts ? Keep::likelihood : args.keep);
    if (starts && !call.job.custom) draw_first_particles(call, strides);

    const ModelParams params(args.model, call.job, inputs, strides, args.random.time, io.streams,
                             starts);
    call.params = params.data();
    io.time += static_cast<uint32_t>(begin);
    const bool early =
        std::visit([](const auto& model) { return model.starts_before_data; }, args.model);
    io.predict = (io.time > 0 || early) && !only_starts;
    io.first_step = begin;
    io.steps = only_starts ? 1 : static_cast<int>(end - begin);
    io.rows = args.rows_kept();
    io.first_row = begin - (length - io.rows);
    io.first_summary =
        io.rows > 0 ? static_cast<int>(std::clamp<int64_t>(-io.first_row, 0, io.steps)) : io.steps;
    io.filters = static_cast<uint32_t>(plan.batch.count());
    io.least_ess =
        args.ess_threshold < 1 ? args.ess_threshold * static_cast<double>(P) : infinity<double>();
    io.adaptive = args.ess_threshold > 0 && args.ess_threshold < 1;
    io.needs_squares = call.job.summaries || io.adaptive;
    io.earlier_log_likelihood =
        begin > 0 ? strides.dense(outputs.log_likelihood, 1) : strides[kEarlierLikelihood];
    io.earlier_failed_at =
        begin > 0 ? strides.dense(outputs.failed_at, 1) : strides[kEarlierFailure];
    if (starts && call.job.custom) {
      if (io.filters > 0) io.particles = ignored_particles(call, strides);
    } else if (begin > 0 || starts) {
      io.particles = strides.dense(outputs.particles, P * io.state_size, {io.state_size, 1});
      io.log_weights = strides.dense(outputs.log_weights, P, {1});
    }
    hand_over(call);
  });
}

}  // namespace scifuse::smc
