// AlphaFold's outer-product mean of a random alignment, checked against plain loops.
#include <scifuse/opm.h>

#include <iostream>
#include <numeric>
#include <print>
#include <random>

#include "array.h"

namespace {

using scifuse::Device;
namespace opm = scifuse::opm;

constexpr int S = 21, N = 13, c = 16, H = 8, c_z = 24;

std::vector<float> pair_representation(const scifuse::Tensor& msa, const scifuse::Tensor& mask,
                                       const opm::Weights& weights) {
  const opm::Args args{
      .msa = msa, .mask = mask, .weights = weights, .convention = opm::Convention::alphafold};
  const opm::Plan plan = opm::plan(args, scifuse::properties_of(msa.device));

  const Array<float> z(msa.device, plan.shape);
  const Array<std::byte> workspace(msa.device, {static_cast<int64_t>(plan.workspace_bytes)});
  opm::run(plan, args, z.data(), nullptr, {.workspace = workspace.data()});
  return z.values();
}

struct Problem {
  Array<float> msa, mask, norm_weight, a_weight, b_weight, out_weight, out_bias;
};

Problem random_problem(Device device) {
  std::mt19937 engine(0);  // NOLINT(bugprone-random-generator-seed): the check must repeat
  const auto filled = [&](const scifuse::Shape& shape, auto distribution) {
    std::vector<float> values(shape.count());
    for (float& value : values) value = distribution(engine);
    return Array<float>(device, shape, values);
  };
  const std::normal_distribution<float> normal;
  return {filled({S, N, c}, normal), filled({S, N}, std::bernoulli_distribution(0.8)),
          filled({c}, normal),       filled({H, c}, normal),
          filled({H, c}, normal),    filled({c_z, H * H}, normal),
          filled({c_z}, normal)};
}

// The masked projection [S, N, H] of the normalised alignment.
std::vector<double> project(const Problem& problem, const Array<float>& weight) {
  const auto msa = problem.msa.values(), mask = problem.mask.values(),
             gain = problem.norm_weight.values(), w = weight.values();
  std::vector<double> projection(S * N * H);
  for (int cell = 0; cell < S * N; ++cell) {
    const float* x = &msa[cell * c];
    double mean = 0, variance = 0;
    for (int k = 0; k < c; ++k) mean += x[k] / double{c};
    for (int k = 0; k < c; ++k) variance += (x[k] - mean) * (x[k] - mean) / c;
    for (int h = 0; h < H; ++h) {
      for (int k = 0; k < c; ++k)
        projection[cell * H + h] +=
            (x[k] - mean) / std::sqrt(variance + 1e-5) * gain[k] * w[h * c + k] * mask[cell];
    }
  }
  return projection;
}

std::vector<double> plain_loops(const Problem& problem) {
  const auto a = project(problem, problem.a_weight), b = project(problem, problem.b_weight);
  const auto mask = problem.mask.values(), w = problem.out_weight.values(),
             bias = problem.out_bias.values();
  std::vector<double> z;
  for (int pair = 0; pair < N * N; ++pair) {
    std::vector<double> outer(H * H);
    double count = 1e-3;
    for (int s = 0; s < S; ++s) {
      const int i = s * N + pair / N, j = s * N + pair % N;
      count += mask[i] * mask[j];
      for (int k = 0; k < H * H; ++k) outer[k] += a[i * H + k / H] * b[j * H + k % H];
    }
    for (int out = 0; out < c_z; ++out)
      z.push_back(
          std::inner_product(outer.begin(), outer.end(), &w[out * H * H], double{bias[out]}) /
          count);
  }
  return z;
}

bool check(Device device) {
  const Problem problem = random_problem(device);
  const opm::Weights weights{.norm_weight = problem.norm_weight,
                             .a_weight = problem.a_weight,
                             .b_weight = problem.b_weight,
                             .out_weight = problem.out_weight,
                             .out_bias = problem.out_bias};
  const std::vector<float> found = pair_representation(problem.msa, problem.mask, weights);
  const std::vector<double> exact = plain_loops(problem);
  double error = 0, size = 0;
  for (std::size_t k = 0; k < exact.size(); ++k) {
    error += std::pow(found.at(k) - exact[k], 2);
    size += std::pow(exact[k], 2);
  }
  const double relative = std::sqrt(error / size);
  std::println("outer-product mean, {}: relative error {:.1e}", device.is_cuda() ? "GPU" : "CPU",
               relative);
  return relative < 2e-6;
}

}  // namespace

int main() try {
  bool passed = true;
  for (const Device device : devices()) passed &= check(device);
  return passed ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
