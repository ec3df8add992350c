#include "smc/validate.h"

#include <vector>

#include "scifuse/smc/covariance.h"

namespace scifuse::smc {
namespace {

void check_real(Named given) {
  if (given.tensor.dtype == DType::float32 || given.tensor.dtype == DType::float64) return;
  fail<TypeError>(given.name, " has type ", given.tensor.dtype, "; expected float32 or float64");
}

void check_counter(const char* name, int64_t value, int64_t limit) {
  if (value < 0 || value > limit) fail<ValueError>(name, " is ", value, "; expected 0 to ", limit);
}

void check_random(const RandomStream& random, Named particles, int64_t filters) {
  check_counter("t", random.time, kMaxBatch);
  check_counter("first_filter", random.first_filter, kMaxBatch + 1 - larger<int64_t>(filters, 1));
  if (!random.key_array) return;
  const Tensor& key = *random.key_array;
  if (key.dtype != DType::int64) fail<TypeError>("key has type ", key.dtype, "; expected int64");
  if (key.shape.count() != 1) fail<ValueError>("key has shape ", key.shape, "; expected one element");
  check_same_device({"key", key}, particles);
}

template <class Real>
void check_matrices(const char* name, const Tensor& covariance, bool definite) {
  // A matrix that is repeated along a stride of zero is checked once.
  Tensor distinct = covariance;
  for (int axis = 0; axis < distinct.shape.rank - 2; ++axis) {
    int64_t& size = distinct.shape.size[axis];
    if (distinct.stride[axis] == 0) size = smaller<int64_t>(size, 1);
  }
  const std::array inputs{Batched{name, &distinct, 2}};
  const Shape shape = broadcast_batch(inputs);
  Strided matrices;
  const BatchShape batch = stride_batch(shape, inputs, std::array{&matrices});

  const auto n = static_cast<int>(covariance.shape.from_end(1));
  std::vector<Real> scratch(static_cast<std::size_t>(n) * (n + 1));
  const SquareMatrix<Real> copy{scratch.data() + n, n, n};
  for (int64_t item = 0; item < shape.count(); ++item) {
    const Real* matrix = matrices.at<Real>(batch, item);
    for (int row = 0; row < n; ++row) {
      for (int column = 0; column < n; ++column) {
        copy(row, column) = matrix[row * matrices.stride[0] + column * matrices.stride[1]];
      }
    }
    if (factorise(copy, scratch.data(), definite, SoloTeam{}, [](int) {})) continue;
    fail<ValueError>(name, shape.count() > 1 ? " (matrix " + std::to_string(item) + ")" : "",
                     " is not a covariance in ", covariance.dtype,
                     "; expected it to be finite, symmetric and positive ",
                     definite ? "definite" : "semi-definite");
  }
}

}  // namespace

std::array<Batched, 9> batched_inputs(const StepArgs& args) {
  return {{{"particles", &args.particles, 2},
           {"log_weights", &args.log_weights, 1},
           {"normals", pointer_to(args.normals), 2},
           {"uniform", pointer_to(args.uniform), 0},
           {"A", &args.model.A, 2},
           {"C", &args.model.C, 2},
           {"Q", pointer_to(args.model.Q.matrix), 2},
           {"R", pointer_to(args.model.R.matrix), 2},
           {"observation", &args.observation, 1}}};
}

Shape validate(const StepArgs& args) {
  const Named particles{"particles", args.particles};
  const LinearGaussianArgs& model = args.model;
  check_real(particles);
  const auto inputs = batched_inputs(args);
  for (const Batched& input : inputs) {
    if (!input.tensor) continue;
    check_same_device({input.name, *input.tensor}, particles);
    check_real({input.name, *input.tensor});
    if (input.own_rank > 0) check_same_dtype({input.name, *input.tensor}, particles);
  }

  check_rank(particles, 2, "[..., P, D]");
  check_rank({"C", model.C}, 2, "[..., O, D]");
  const int64_t P = args.particles.shape.from_end(2), D = args.particles.shape.from_end(1);
  const int64_t O = model.C.shape.from_end(2);
  check_size("particles", "particles a filter", P, kMaxParticles);
  check_size("particles", "state components", D, kMaxComponents);
  check_size("C", "observed components", O, kMaxComponents);
  check_own_shape({"A", model.A}, {D, D}, "[..., D, D] for particles [..., P, D]");
  check_own_shape({"C", model.C}, {O, D}, "[..., O, D] for particles [..., P, D]");
  check_own_shape({"log_weights", args.log_weights}, {P}, "[..., P] for particles [..., P, D]");
  check_own_shape({"observation", args.observation}, {O}, "[..., O] for C [..., O, D]");
  if (args.normals) check_own_shape({"normals", *args.normals}, {P, D}, "[..., P, D]");

  if (model.Q.matrix) {
    check_own_shape({"Q", *model.Q.matrix}, {D, D}, "[..., D, D]");
  } else if (!is_variance(model.Q.scale, false)) {
    fail<ValueError>("process_noise is ", model.Q.scale, "; expected a finite number, at least 0");
  }
  if (model.R.matrix) {
    check_own_shape({"R", *model.R.matrix}, {O, O}, "[..., O, O] for C [..., O, D]");
  } else if (!is_variance(model.R.scale, true)) {
    fail<ValueError>("obs_noise is ", model.R.scale, "; expected a finite number above 0");
  }

  const Shape batch = broadcast_batch(inputs);
  check_random(args.random, particles, args.random.common_noise ? 1 : batch.count());
  return batch;
}

void check_covariance(const char* name, const Tensor& covariance, bool definite) {
  const Named given{name, covariance};
  check_real(given);
  check_rank(given, 2, "[..., n, n]");
  const int64_t n = covariance.shape.from_end(2);
  check_size(name, "rows", n, kMaxComponents);
  check_own_shape(given, {n, n}, "[..., n, n]");
  if (covariance.device.is_cuda()) fail<ValueError>(name, " is on a GPU; expected the CPU");
  if (covariance.dtype == DType::float32) return check_matrices<float>(name, covariance, definite);
  check_matrices<double>(name, covariance, definite);
}

}  // namespace scifuse::smc
