// The particle filter. Fill in the arguments, plan(), allocate what the plan names, run().
#pragma once

#include <optional>

#include "scifuse/runtime.h"

namespace scifuse::smc {

inline constexpr int64_t kMaxParticles = int64_t{1} << 28;
inline constexpr int kMaxComponents = 256;

// A covariance matrix [..., n, n], or else `scale` squared times the identity.
struct Covariance {
  std::optional<Tensor> matrix;
  double scale = 1;
};

// x' = A x + N(0, Q) and y = C x' + N(0, R). Q may be singular.
struct LinearGaussianArgs {
  Tensor A;  // [..., D, D]
  Tensor C;  // [..., O, D]
  Covariance Q;
  Covariance R;
};

// Addresses Philox draws. Filter f of the batch uses the stream of `first_filter + f`.
struct RandomStream {
  uint64_t key = 0;
  std::optional<Tensor> key_array;  // one int64, read when the step runs, in place of `key`
  int64_t time = 0;
  int64_t first_filter = 0;
  bool common_noise = false;  // every filter uses the stream of `first_filter`
};

// Leading axes are batches of independent filters, and broadcast against each other.
struct StepArgs {
  LinearGaussianArgs model;
  Tensor particles;    // [..., P, D]
  Tensor log_weights;  // [..., P], not necessarily normalised
  Tensor observation;  // [..., O]; NaN marks a missing component
  RandomStream random;
  std::optional<Tensor> normals;  // [..., P, D]: standard normal draws to use in place of ours
  std::optional<Tensor> uniform;  // [...]: the resampling draw in [0, 1), in either type
  bool predict = true;
};

enum class StepPath : unsigned char {
  resident,  // a filter stays with one CPU thread, or one block or cluster: a single launch
  tiled,     // a filter's tiles spread over the whole device, through the workspace
};

struct StepPlan {
  StepPath path = StepPath::resident;
  DeviceProperties device;
  Shape batch;
  int model_width = 0;  // state components held in registers; 0 for the model of run-time size
  int64_t filters_at_once = 0;
  std::size_t workspace_bytes = 0;
};

// Contiguous, 16-byte aligned, and distinct from every input.
struct StepOutputs {
  void* particles = nullptr;         // [batch, P, D]
  void* log_weights = nullptr;       // [batch, P]
  double* log_likelihood = nullptr;  // [batch], optional
  int32_t* ancestors = nullptr;      // [batch, P], optional
};

// Throws ValueError or TypeError. `prefer` is taken if that path can serve the call.
StepPlan plan(const StepArgs& args, const DeviceProperties& device,
              std::optional<StepPath> prefer = {});

// Predicts, weights and resamples. On the CPU a bad covariance throws before any work; on a GPU it
// fails its own filter.
void run(const StepPlan& plan, const StepArgs& args, const StepOutputs& outputs,
         const Resources& resources);

// Throws unless every matrix of `covariance` [..., n, n], on the CPU, is symmetric and positive
// semi-definite or, if asked, definite.
void check_covariance(const char* name, const Tensor& covariance, bool definite);

}  // namespace scifuse::smc
