// Describes a call to the kernels or the CPU loops, and hands it over.
#include "runtime/cuda.h"
#include "runtime/isa.h"
#include "smc/call.h"
#include "smc/inputs.h"

namespace scifuse::smc {
namespace {

class Strides {
 public:
  Strides(const Plan& plan, const Inputs& inputs) : inputs_(inputs) {
    std::array<Strided*, kInputCount> each{};
    for (int k = 0; k < kInputCount; ++k) each[k] = &strided_[k];
    batch_ = stride_batch(plan.batch, inputs.array, each);
  }

  const BatchShape& batch() const { return batch_; }
  const Strided& operator[](Input input) const { return strided_[input]; }

  // With a first stride for time, from `time` on.
  Strided over_time(Input input, int64_t time = 0) const {
    Strided array = strided_[input];
    if (inputs_.timed[input]) {
      array.data = static_cast<const char*>(array.data) +
                   time * array.stride[0] * size_of(inputs_[input].dtype);
    } else {
      std::shift_right(array.stride, array.stride + 3, 1);
      array.stride[0] = 0;
    }
    return array;
  }

  // An output of `own` elements for each filter, as an input.
  Strided dense(const void* data, int64_t own, std::array<int64_t, 2> stride = {}) const {
    Strided array{data, {stride[0], stride[1]}};
    for (int axis = 0; axis < batch_.rank; own *= batch_.size[axis++])
      array.batch_stride[axis] = own;
    return array;
  }

 private:
  const Inputs& inputs_;
  std::array<Strided, kInputCount> strided_;
  BatchShape batch_;
};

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
  io.equal_log_weight = static_cast<Real>(-std::log(io.num_particles));
  io.batch = strides.batch();
  io.particles = strides[kParticles];
  io.log_weights = strides[kLogWeights];
  io.resampling = {call.job.scheme, io.num_particles, strides[kUniform],
                   inputs.has(kUniform) && inputs[kUniform].dtype == DType::float64};
}

LinearGaussianParams model_params(const LinearGaussianArgs& model, const Job& job,
                                  const Strides& strides, int64_t time) {
  using Params = LinearGaussianParams;
  const TimeVarying& varies = model.time_varying;
  int last_part = model.B || varies.state_offset ? Params::kDrift : Params::kMeasurement;
  if (varies.A) last_part = Params::kTransition;
  if (varies.Q) last_part = Params::kProcessNoise;
  return {.state_size = job.state_size,
          .observation_size = job.observation_size,
          .input_size = model.B ? static_cast<int>(model.B->shape.from_end(1)) : 0,
          .varying_parts = last_part + 1,
          .sensor_varies = varies.C || varies.R,
          .process_scale = model.Q.scale,
          .observation_precision = 1 / model.R.scale,
          .observation = strides.over_time(kObservation),
          .observation_offset = strides.over_time(kObservationOffset, time),
          .C = strides.over_time(kC, time),
          .R = strides.over_time(kR, time),
          .state_offset = strides.over_time(kStateOffset, time),
          .B = strides.over_time(kB, time),
          .inputs = strides.over_time(kInputs),
          .A = strides.over_time(kA, time),
          .Q = strides.over_time(kQ, time)};
}

bool shares_model(const LinearGaussianParams& params) {
  return std::ranges::all_of(
      std::array{&params.A, &params.C, &params.Q, &params.R, &params.state_offset},
      [](const Strided* array) {
        return std::ranges::all_of(array->batch_stride, [](int64_t stride) { return stride == 0; });
      });
}

template <class CallType>
void hand_over(const CallType& call) {
  if (call.plan.batch.count() == 0) return;
  if (!call.device.is_cuda()) {
    with_isa(call.plan.device.isa, [&]<Isa kIsa>() { run_on_cpu<kIsa>(call); });
  } else if constexpr (kWithCuda) {
    const scifuse::cuda::DeviceGuard guard(call.device);
    run_on_cuda(call);
  }
}

// The initial law is a transition with A = 0, and nothing observed.
template <class Real>
void draw_first_particles(const Call<SeriesIo, Real>& series, const Strides& strides) {
  Call<StepIo, Real> call{series.plan,      series.job,  series.device,
                          series.resources, {series.io}, series.job.sizes()};
  call.io.time = kInitialTime;
  call.io.predict = true;
  call.io.log_likelihood = nullptr;
  call.io.particles = call.params.state_offset = strides.over_time(kInitialMean);
  call.params.observation_size = 0;
  call.params.Q = strides.over_time(kInitialCov);
  call.io.shares_model = shares_model(call.params);
  hand_over(call);
}

template <class Real>
void point_at(SeriesIo<Real>& io, const FilterOutputs& outputs, Keep keep) {
  io.out_particles = static_cast<Real*>(outputs.particles);
  io.out_log_weights = static_cast<Real*>(outputs.log_weights);
  io.log_total = outputs.log_total;
  io.log_likelihood = outputs.log_likelihood;
  io.failed_at = outputs.failed_at;
  if (keep < Keep::summaries) return;
  io.terms = outputs.terms;
  io.ess = static_cast<Real*>(outputs.ess);
  io.mean = static_cast<Real*>(outputs.mean);
  io.variance = static_cast<Real*>(outputs.variance);
  if (keep < Keep::history) return;
  io.all_particles = static_cast<Real*>(outputs.all_particles);
  io.all_log_weights = static_cast<Real*>(outputs.all_log_weights);
  io.all_ancestors = outputs.all_ancestors;
  io.all_log_totals = outputs.all_log_totals;
}

}  // namespace

void run(const Plan& plan, const StepArgs& args, const StepOutputs& outputs,
         const Resources& resources) {
  const Inputs inputs(args);
  if (!plan.device.is_cuda()) check_covariances(inputs, args.random.time, 1);
  const Strides strides(plan, inputs);
  with_real(plan.dtype, [&]<class Real>() {
    Call<StepIo, Real> call{plan, job_of(args), args.particles.device, resources};
    describe(call, inputs, strides, args.random);
    call.params = model_params(args.model, call.job, strides, args.random.time);
    call.io.predict = args.predict;
    call.io.resample = true;
    call.io.normals = strides[kNormals];
    call.io.shares_model = shares_model(call.params);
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
  with_real(plan.dtype, [&]<class Real>() {
    Call<StepIo, Real> call{plan, job_of(args), args.log_weights.device, resources};
    describe(call, inputs, Strides(plan, inputs), args.random);
    call.io.resample = true;
    call.io.resampling.num_slots = static_cast<int>(args.num_samples.value_or(plan.num_particles));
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
  if (!plan.device.is_cuda() && begin == 0) check_covariances(inputs, args.random.time, length);
  const Strides strides(plan, inputs);
  with_real(plan.dtype, [&]<class Real>() {
    Call<SeriesIo, Real> call{plan, job_of(args), args.observations.device, resources};
    SeriesIo<Real>& io = call.io;
    describe(call, inputs, strides, args.random);
    point_at(io, outputs, args.keep);
    if (begin == 0 && !args.start) draw_first_particles(call, strides);

    call.params = model_params(args.model, call.job, strides, args.random.time);
    io.time += static_cast<uint32_t>(begin);
    io.predict = io.time > 0 || args.model.starts_before_data;
    io.first_step = begin;
    io.length = length;
    io.steps = static_cast<int>(end - begin);
    io.filters = static_cast<uint32_t>(plan.batch.count());
    io.least_ess =
        args.ess_threshold < 1 ? args.ess_threshold * static_cast<double>(P) : infinity<double>();
    io.adaptive = args.ess_threshold > 0 && args.ess_threshold < 1;
    io.needs_squares = call.job.summaries || io.adaptive;
    io.earlier_log_likelihood =
        begin > 0 ? strides.dense(outputs.log_likelihood, 1) : strides[kEarlierLikelihood];
    io.earlier_failed_at =
        begin > 0 ? strides.dense(outputs.failed_at, 1) : strides[kEarlierFailure];
    if (begin > 0 || !args.start) {
      io.particles = strides.dense(outputs.particles, P * io.state_size, {io.state_size, 1});
      io.log_weights = strides.dense(outputs.log_weights, P, {1});
    }
    hand_over(call);
  });
}

}  // namespace scifuse::smc
