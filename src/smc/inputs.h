// A call's arrays in one table, which validation checks and run() turns into strides.
#pragma once

#include "runtime/batch.h"
#include "scifuse/smc.h"

namespace scifuse::smc {

// Those from kUniform on have types of their own.
enum Input : unsigned char {
  kParticles,
  kLogWeights,
  kObservation,
  kInputs,
  kA,
  kC,
  kQ,
  kR,
  kB,
  kStateOffset,
  kObservationOffset,
  kInitialMean,
  kInitialCov,
  kNormals,
  kUniform,
  kEarlierLikelihood,
  kEarlierFailure,
  kReplicates,
  kFirstParameter,  // of a custom model; the others follow
};

struct Inputs {
  std::vector<Batched> array = std::vector<Batched>(kFirstParameter);
  std::array<bool, kFirstParameter> timed{};  // its first own axis is time

  explicit Inputs(const StepArgs& args);
  explicit Inputs(const ResampleArgs& args);
  explicit Inputs(const FilterArgs& args);

  bool has(Input input) const { return array[input].tensor != nullptr; }
  const Tensor& operator[](Input input) const { return *array[input].tensor; }
  Named named(Input input) const { return {array[input].name, *array[input].tensor}; }

 private:
  void add(Input input, const char* name, const Tensor* tensor, int rank, bool has_time = false);
  void add_model(const LinearGaussianArgs& model);
  void add_model(const CustomModelArgs& model);
};

// Each checks all but the arrays' values, and returns the batch's shape.
Shape validate(const StepArgs& args);
Shape validate(const ResampleArgs& args);
Shape validate(const FilterArgs& args);

void check_real(Named given);
void check_covariances(const Inputs& inputs, int64_t time, int64_t length);

}  // namespace scifuse::smc
