// A model that is written in C++ runs through the library's loops.
#include <gtest/gtest.h>

#include "scifuse/bench/by_hand.h"
#include "scifuse/smc.h"
#include "scifuse/smc/cpu/functions.h"

namespace scifuse::smc {
namespace {

struct VolatilityCode : ModelCode {
  const void* on_cpu(Isa, int) override {
    return &cpu::kFunctions<xsimd::best_arch, Volatility<1>>;
  }
  const void* on_cuda(int, KernelKind, int, int) override { return nullptr; }
};

TEST(CustomModel, WithoutNoiseItsLikelihoodIsExact) {
  VolatilityCode code;
  const std::array y{1.0, -2.0};
  const std::vector<Parameter> parameters{
      {"y_prev", 0}, {"mu", 0, {}, std::log(4.0)}, {"rho", 0, {}, 0.5}, {"sigma", 0, {}, 0}};
  const FilterArgs args{
      .model = CustomModelArgs{&code, DType::float32, 1, 4, 60, false, parameters},
      .observations = Tensor::contiguous(y.data(), DType::float64, {2, 1}),
      .num_particles = 100,
      .keep = Keep::likelihood};
  const Plan planned = plan(args, properties_of({}));
  std::vector<std::byte> workspace(planned.workspace_bytes);
  std::vector<float> particles(100), log_weights(100);
  double log_total = 0, log_likelihood = 0;
  int64_t failed_at = 0;
  run(planned, args,
      {particles.data(), log_weights.data(), &log_total, &log_likelihood, &failed_at},
      {workspace.data()}, 0, 2);
  EXPECT_EQ(failed_at, -1);
  EXPECT_NEAR(log_likelihood, -2 * (fn::kLogRootTwoPi + std::log(2.0)) - 5.0 / 8, 1e-5);
}

TEST(Samplers, HaveTheirMeans) {
  using V = xsimd::batch<double>;
  using W = cpu::WordBatch<double, V::arch_type>;
  constexpr int kDraws = 40'000;
  std::array<V, 4> sums{V(0), V(0), V(0), V(0)};
  for (uint32_t first = 0; first < kDraws; first += V::size) {
    const fn::Site<V, W> site{{1, 2, 3}, cpu::counting_from<W>(first), 0};
    sums[0] += fn::poisson(site, V(25));
    sums[1] += fn::binomial(site, V(100), V(0.5));
    sums[2] += fn::gamma(site, V(25));
    sums[3] += fn::cos(fn::von_mises(site, V(2)));
  }
  const std::array means{25.0, 50.0, 25.0, 0.697775};
  for (int k = 0; k < 4; ++k)
    EXPECT_NEAR(xsimd::reduce_add(sums[k]) / kDraws, means[k], k < 3 ? 0.1 : 0.01);
}

}  // namespace
}  // namespace scifuse::smc
