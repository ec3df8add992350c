#include "smc/model_params.h"

namespace scifuse::smc {
namespace {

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

std::unique_ptr<AnyCustomParams> model_params(const CustomModelArgs& model, const Inputs& inputs,
                                              const Strides& strides, int64_t time,
                                              const StreamTable& streams, bool starts) {
  auto params = std::make_unique_for_overwrite<AnyCustomParams>();
  params->time = time;
  params->starts = starts;
  params->streams = streams;
  const auto fill = [&](std::size_t index, const Strided& strided, const Batched& given,
                        double number) {
    ModelArray& array = params->array[index] = {strided, number, {1, 1}};
    if (!given.tensor) return;
    array.single = given.tensor->dtype == DType::float32;
    for (int axis = 0; axis < given.own_rank; ++axis)
      array.size[axis] = static_cast<int>(given.tensor->shape.from_end(given.own_rank - axis));
  };
  for (const Input input : {kObservation, kInputs}) {
    const std::size_t index = input - kObservation;
    fill(index, strides.over_time(input), inputs.array[input], 0);
    if (!inputs.timed[input]) std::swap(params->array[index].size[0], params->array[index].size[1]);
  }
  for (std::size_t k = 0; k < model.parameters.size(); ++k)
    fill(2 + k, strides[kFirstParameter + k], inputs.array[kFirstParameter + k],
         model.parameters[k].number);
  return params;
}

}  // namespace

bool shares_model(const LinearGaussianParams& params) {
  return std::ranges::all_of(
      std::array{&params.A, &params.C, &params.Q, &params.R, &params.state_offset},
      [](const Strided* array) {
        return std::ranges::all_of(array->batch_stride, [](int64_t stride) { return stride == 0; });
      });
}

ModelParams::ModelParams(const ModelArgs& model, const Job& job, const Inputs& inputs,
                         const Strides& strides, int64_t time, const StreamTable& streams,
                         bool starts) {
  if (job.custom) {
    custom_ = model_params(*job.custom, inputs, strides, time, streams, starts);
  } else {
    built_in_ = model_params(std::get<LinearGaussianArgs>(model), job, strides, time);
  }
}

}  // namespace scifuse::smc
