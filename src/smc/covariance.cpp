// Checks the values of covariances that are on the CPU.
#include "scifuse/smc/covariance.h"

#include <vector>

#include "smc/inputs.h"

namespace scifuse::smc {
namespace {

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

void check_covariances(const Inputs& inputs, int64_t time, int64_t length) {
  for (const Input input : {kQ, kR, kInitialCov}) {
    if (!inputs.has(input)) continue;
    Tensor used = inputs[input];
    if (inputs.timed[input]) {
      const int axis = used.shape.rank - 3;
      used.data =
          static_cast<const char*>(used.data) + time * used.stride[axis] * size_of(used.dtype);
      used.shape.size[axis] = length;
    }
    check_covariance(inputs.array[input].name, used, input == kR);
  }
}

}  // namespace scifuse::smc
