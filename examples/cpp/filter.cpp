// Filters a series with the built-in model and with our own, and checks each log-likelihood: one
// against a Kalman filter, and the other against a sum over a grid.
#include <scifuse/smc.h>

#include <iostream>
#include <numbers>
#include <print>

#include "array.h"
#include "volatility.h"

namespace {

using scifuse::Device;
namespace smc = scifuse::smc;

// One for each filter of the batch.
std::vector<double> log_likelihoods(const smc::ModelArgs& model, const scifuse::Tensor& y) {
  const smc::FilterArgs args{.model = model,
                             .observations = y,
                             .num_particles = 1 << 16,
                             .random = {.key = 7},
                             .keep = smc::Keep::likelihood};
  const smc::Plan plan = smc::plan(args, scifuse::properties_of(y.device));

  const Array<float> particles(y.device,
                               plan.batch.followed_by({plan.num_particles, plan.state_size}));
  const Array<float> log_weights(y.device, plan.batch.followed_by({plan.num_particles}));
  const Array<double> log_total(y.device, plan.batch), log_likelihood(y.device, plan.batch);
  const Array<int64_t> failed_at(y.device, plan.batch);
  const Array<std::byte> workspace(y.device, {static_cast<int64_t>(plan.workspace_bytes)});

  const smc::FilterOutputs outputs{particles.data(), log_weights.data(), log_total.data(),
                                   log_likelihood.data(), failed_at.data()};
  smc::run(plan, args, outputs, {.workspace = workspace.data()}, 0, y.shape.from_end(2));
  return log_likelihood.values();
}

double normal_density(double x, double variance) {
  return std::exp(-x * x / (2 * variance)) / std::sqrt(2 * std::numbers::pi * variance);
}

// x' = a x + N(0, q) and y = x + N(0, r), from x = N(0, 1).
double kalman(const std::vector<float>& series, double a, double q, double r) {
  double mean = 0, variance = 1, total = 0;
  for (const double y : series) {
    total += std::log(normal_density(y - mean, variance + r));
    const double gain = variance / (variance + r);
    mean = a * (mean + gain * (y - mean));
    variance = a * a * (1 - gain) * variance + q;
  }
  return total;
}

double on_grid(const std::vector<float>& series, const Volatility& model) {
  constexpr int kCells = 200;
  const auto [mu, rho, sigma] = model;
  const double variance = sigma * sigma / (1 - rho * rho), cell = 14 * std::sqrt(variance) / kCells;
  const auto offset = [&](int k) { return (k - kCells / 2.0) * cell; };
  std::vector<double> mass(kCells);
  for (int k = 0; k < kCells; ++k) mass[k] = cell * normal_density(offset(k), variance);
  double total = 0;
  for (const double y : series) {
    double sum = 0;
    for (int k = 0; k < kCells; ++k) sum += mass[k] *= normal_density(y, std::exp(mu + offset(k)));
    total += std::log(sum);
    std::vector<double> next(kCells);
    for (int to = 0; to < kCells; ++to) {
      for (int k = 0; k < kCells; ++k)
        next[to] +=
            mass[k] / sum * cell * normal_density(offset(to) - rho * offset(k), sigma * sigma);
    }
    mass = next;
  }
  return total;
}

bool agree(const char* what, Device device, double found, double exact) {
  std::println("{}, {}: {:.3f}, and exactly {:.3f}", what, device.is_cuda() ? "GPU" : "CPU", found,
               exact);
  return std::abs(found - exact) < 0.1;
}

bool check(Device device, const std::vector<float>& series) {
  const Array<float> y(device, {std::ssize(series), 1}, series);

  const Array<float> A(device, {1, 1}, {0.8F}), one(device, {1, 1}, {1}), zero(device, {1}, {0});
  const smc::LinearGaussianArgs linear{.A = A,
                                       .C = one,
                                       .Q = {.scale = 0.5},
                                       .R = {.matrix = one},
                                       .initial_mean = zero,
                                       .initial_cov = one};
  const double built_in = log_likelihoods(linear, y)[0];

  const Volatility model{.mu = -0.5, .rho = 0.9, .sigma = 0.3};
  const double own = log_likelihoods(smc::model_args(model), y)[0];

  const std::vector<Volatility> scan{{-1, 0.5, 0.4}, {1, 0.95, 0.2}};
  const Array<Volatility> models(device, {2}, scan);
  const std::vector<double> batch = log_likelihoods(smc::model_args(models.data(), {2}, device), y);

  bool passed = agree("linear Gaussian", device, built_in, kalman(series, 0.8, 0.25, 1));
  passed &= agree("volatility", device, own, on_grid(series, model));
  for (const int k : {0, 1})
    passed &= agree("volatility in a batch", device, batch[k], on_grid(series, scan[k]));
  return passed;
}

}  // namespace

int main() try {
  std::vector<float> series(40);
  for (int t = 0; t < std::ssize(series); ++t)
    series[t] = static_cast<float>(std::sin(0.3 * t * t));
  bool passed = true;
  for (const Device device : devices()) passed &= check(device, series);
  return passed ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
