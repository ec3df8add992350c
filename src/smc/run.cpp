#include "runtime/cuda.h"
#include "runtime/isa.h"
#include "smc/step.h"
#include "smc/validate.h"

namespace scifuse::smc {
namespace {

template <class Real>
void run_as(const StepPlan& plan, const StepArgs& args, const StepOutputs& outputs,
            const Resources& resources) {
  StepCall<Real> call{plan, {}, {}, {}};
  StepIo<Real>& io = call.io;
  LinearGaussianParams& params = call.params;
  io.batch = stride_batch(plan.batch, batched_inputs(args),
                          std::array{&io.particles, &io.log_weights, &io.normals, &io.uniform,
                                     &params.A, &params.C, &params.Q, &params.R, &params.observation});
  io.num_particles = static_cast<int>(args.particles.shape.from_end(2));
  io.state_size = static_cast<int>(args.particles.shape.from_end(1));
  io.predict = args.predict;
  io.uniform_is_double = args.uniform && args.uniform->dtype == DType::float64;

  const RandomStream& random = args.random;
  io.key_array = random.key_array ? static_cast<const uint64_t*>(random.key_array->data) : nullptr;
  io.key = random.key;
  io.time = static_cast<uint32_t>(random.time);
  io.first_filter = static_cast<uint32_t>(random.first_filter);
  io.common_noise = random.common_noise;

  io.out_particles = static_cast<Real*>(outputs.particles);
  io.out_log_weights = static_cast<Real*>(outputs.log_weights);
  io.log_likelihood = outputs.log_likelihood;
  io.ancestors = outputs.ancestors;
  io.equal_log_weight = static_cast<Real>(-std::log(io.num_particles));

  params.process_scale = args.model.Q.scale;
  params.observation_scale = args.model.R.scale;
  params.state_size = io.state_size;
  params.observation_size = static_cast<int>(args.observation.shape.from_end(1));

  Arena arena(resources.workspace);
  call.work = lay_out<Real>(arena, plan, params, io.num_particles);
  if (!args.particles.device.is_cuda()) {
    with_isa(plan.device.isa, [&]<Isa kIsa>() { run_on_cpu<kIsa>(call); });
  } else if constexpr (kWithCuda) {
    run_on_cuda(call, args.particles.device, resources.stream);
  }
}

}  // namespace

void run(const StepPlan& plan, const StepArgs& args, const StepOutputs& outputs,
         const Resources& resources) {
  if (!args.particles.device.is_cuda()) {
    if (args.model.Q.matrix) check_covariance("Q", *args.model.Q.matrix, false);
    if (args.model.R.matrix) check_covariance("R", *args.model.R.matrix, true);
  }
  if (plan.batch.count() == 0) return;
  if (args.particles.dtype == DType::float32) return run_as<float>(plan, args, outputs, resources);
  run_as<double>(plan, args, outputs, resources);
}

}  // namespace scifuse::smc
