// The particle filter. Fill in the arguments, plan(), allocate what the plan names, run().
//
// Leading axes of every array are batches of independent filters, and broadcast against each other.
// plan() throws ValueError or TypeError. On the CPU, run() throws before any work if a covariance
// is not one; on a GPU that fails its own filter. Outputs are contiguous and 16-byte aligned.
#pragma once

#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "scifuse/smc/limits.h"
#include "scifuse/smc/model_code.h"
#include "scifuse/smc/scheme.h"

namespace scifuse::smc {

// A covariance matrix [..., n, n], or else `scale` squared times the identity.
struct Covariance {
  std::optional<Tensor> matrix;
  double scale = 1;
};

// These parameters have an axis of time, counted from 0, before their own.
struct TimeVarying {
  bool A, C, Q, R, B, state_offset, observation_offset;
};

// x' = A x + B u + state_offset + N(0, Q) and y = C x' + observation_offset + N(0, R).
struct LinearGaussianArgs {
  Tensor A;      // [..., D, D]
  Tensor C;      // [..., O, D]
  Covariance Q;  // may be singular
  Covariance R;
  std::optional<Tensor> B;                   // [..., D, U]
  std::optional<Tensor> state_offset;        // [..., D]
  std::optional<Tensor> observation_offset;  // [..., O]
  std::optional<Tensor> initial_mean;        // [..., D]; only the start of a series needs it
  std::optional<Tensor> initial_cov;         // [..., D, D], likewise; may be singular
  TimeVarying time_varying{};
  bool starts_before_data = false;  // if not, a series predicts nothing at time 0
};

struct Parameter {
  const char* name;
  int rank;                     // of its own axes: 0, 1 or 2
  std::optional<Tensor> array;  // float32 or float64
  double number = 0;            // in its place, for rank 0
};

// A model whose code is compiled apart from the library, and is given CustomParams
// (smc/custom_params.h). Its observations and inputs may have either floating type.
// model_args() (smc/struct_model.h) makes one of a plain struct.
struct CustomModelArgs {
  ModelCode* code;
  DType dtype;  // of the particles
  int state_size;
  int scratch_size;
  double operations;  // for each particle and step, roughly
  bool heavy;         // its kHeavy (smc/model.h)
  std::vector<Parameter> parameters;
  bool starts_before_data = false;
  // O and U, if the code is compiled for them.
  std::optional<int> observation_size;
  std::optional<int> input_size;
  bool counted = false;  // `operations` is no guess, and the code has kernels of width 0
};

using ModelArgs = std::variant<LinearGaussianArgs, CustomModelArgs>;

// Addresses Philox draws. Filter f of the batch uses the stream of `first_filter + f`.
struct RandomStream {
  uint64_t key = 0;
  std::optional<Tensor> key_array;  // one int64, read when the call runs, in place of `key`
  int64_t time = 0;                 // of the call's first observation
  int64_t first_filter = 0;
  bool common_noise = false;  // every filter uses the stream of `first_filter`
  // In place of `key`, `time` and `first_filter`, and read when the call runs: contiguous int32
  // [n, 4], whose rows hold the key's low and high halves, the time and the first filter. Each
  // serves an n-th of the batch as if that were a call of its own. Time-varying parameters then
  // begin at the call's first observation. A step predicts at any time but 0, and a series without
  // a start needs time 0.
  std::optional<Tensor> streams;
};

enum class Path : unsigned char {
  resident,  // a filter stays with one CPU thread, or one block or cluster
  tiled,     // a filter's tiles spread over the device, through the workspace
};

struct Plan {
  Path path = Path::resident;
  DeviceProperties device;
  DType dtype = DType::float32;
  Shape batch;
  int num_particles = 0;
  int state_size = 0;
  int model_width = 0;  // state components held in registers; 0 for the model of run-time size
  int64_t filters_at_once = 0;
  int blocks_per_filter = 1;    // of a tiled series on a GPU
  double seconds_per_step = 0;  // a rough estimate, on the high side
  std::size_t workspace_bytes = 0;
};

// Predicts, weights and resamples systematically.
struct StepArgs {
  ModelArgs model;
  Tensor particles;              // [..., P, D]
  Tensor log_weights;            // [..., P], not necessarily normalised
  Tensor observation;            // [..., O]; NaN marks a missing component
  std::optional<Tensor> inputs;  // [..., U]
  RandomStream random;
  std::optional<Tensor> normals;  // [..., P, D]: standard normal draws to use in place of ours
  std::optional<Tensor> uniform;  // [...]: the resampling draw in [0, 1), in either type
  bool predict = true;
};

// Distinct from every input.
struct StepOutputs {
  void* particles = nullptr;         // [batch, P, D]
  void* log_weights = nullptr;       // [batch, P]
  double* log_likelihood = nullptr;  // [batch], optional
  int32_t* ancestors = nullptr;      // [batch, P], optional
};

// `prefer` is taken if that path can serve the call.
SCIFUSE_API Plan plan(const StepArgs& args, const DeviceProperties& device,
                      std::optional<Path> prefer = {});
SCIFUSE_API void run(const Plan& plan, const StepArgs& args, const StepOutputs& outputs,
                     const Resources& resources);

struct ResampleArgs {
  Tensor log_weights;                  // [..., P]
  std::optional<int64_t> num_samples;  // P by default
  Scheme scheme = Scheme::systematic;
  RandomStream random;
  std::optional<Tensor> uniform;  // [...] for systematic, else [..., n]: draws in place of ours
};

struct ResampleOutputs {
  int32_t* ancestors = nullptr;  // [batch, n]
  double* log_total = nullptr;   // [batch]
};

SCIFUSE_API Plan plan(const ResampleArgs& args, const DeviceProperties& device,
                      std::optional<Path> prefer = {});
SCIFUSE_API void run(const Plan& plan, const ResampleArgs& args, const ResampleOutputs& outputs,
                     const Resources& resources);

// `last` is the summaries of the last observation alone.
enum class Keep : unsigned char { likelihood, summaries, history, last };

// The outputs of an earlier run, to go on from.
struct Start {
  Tensor particles;       // [..., P, D]
  Tensor log_weights;     // [..., P]
  Tensor log_likelihood;  // [...], float64
  Tensor failed_at;       // [...], int64
};

struct FilterArgs {
  ModelArgs model;
  Tensor observations;           // [..., T, O]
  std::optional<Tensor> inputs;  // [..., T, U]
  std::optional<Start> start;
  int64_t num_particles = 0;          // unless there is a start
  std::optional<int64_t> replicates;  // adds a first batch axis
  RandomStream random;
  Scheme scheme = Scheme::systematic;
  double ess_threshold = 0.5;
  Keep keep = Keep::summaries;

  // The T of the outputs.
  int64_t rows_kept() const {
    const int64_t length = observations.shape.from_end(2);
    return keep == Keep::likelihood ? 0 : keep == Keep::last ? smaller<int64_t>(length, 1) : length;
  }
};

// Particles are weighted, not resampled, and log-weights are not normalised.
struct FilterOutputs {
  void* particles = nullptr;         // [batch, P, D]
  void* log_weights = nullptr;       // [batch, P]
  double* log_total = nullptr;       // [batch]: of those weights
  double* log_likelihood = nullptr;  // [batch]
  int64_t* failed_at = nullptr;      // [batch]
  // Unless Keep::likelihood. With Keep::last, T is at most 1.
  double* terms = nullptr;   // [batch, T]
  void* ess = nullptr;       // [batch, T]
  void* mean = nullptr;      // [batch, T, D]
  void* variance = nullptr;  // [batch, T, D]
  // With Keep::history.
  void* all_particles = nullptr;     // [batch, T, P, D]
  void* all_log_weights = nullptr;   // [batch, T, P]
  int32_t* all_ancestors = nullptr;  // [batch, T, P]
  double* all_log_totals = nullptr;  // [batch, T]
};

SCIFUSE_API Plan plan(const FilterArgs& args, const DeviceProperties& device,
                      std::optional<Path> prefer = {});

// Runs the steps [begin, end). Ranges follow one another from 0, with the same outputs, and give
// the same bits wherever they are cut.
SCIFUSE_API void run(const Plan& plan, const FilterArgs& args, const FilterOutputs& outputs,
                     const Resources& resources, int64_t begin, int64_t end);

SCIFUSE_API Scheme scheme_named(std::string_view name);
SCIFUSE_API Keep keep_named(std::string_view name);

// Throws unless every matrix of `covariance` [..., n, n], on the CPU, is symmetric and positive
// semi-definite or, if asked, definite.
SCIFUSE_API void check_covariance(const char* name, const Tensor& covariance, bool definite);

}  // namespace scifuse::smc
