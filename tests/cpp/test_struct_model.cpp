// Plain structs as models, on every instruction set and on a GPU if the tests are built for one.
#include <gtest/gtest.h>

#include <numbers>

#include "../../examples/cpp/array.h"
#include "struct_models.h"

namespace scifuse::smc {
namespace {

struct Target {
  Device device;
  DeviceProperties properties;
  Path path;
};

std::vector<Target> targets() {
  std::vector<Target> all;
  for (const Device device : devices()) {
    DeviceProperties properties = properties_of(device);
    for (int isa = static_cast<int>(properties.isa); isa >= 0; --isa) {
      properties.isa = static_cast<Isa>(isa);
      for (const Path path : {Path::resident, Path::tiled})
        all.push_back({device, properties, path});
    }
  }
  return all;
}

std::ostream& operator<<(std::ostream& out, const Target& target) {
  return out << (target.device.is_cuda() ? "cuda" : "cpu") << "_isa"
             << static_cast<int>(target.properties.isa) << "_path" << static_cast<int>(target.path);
}

template <class Real>
struct Series {
  Series(const FilterArgs& args, const Target& target)
      : planned(plan(args, target.properties, target.path)),
        device(target.device),
        length(args.observations.shape.from_end(2)) {
    const auto particles = array<Real>({planned.num_particles, planned.state_size});
    const auto log_weights = array<Real>({planned.num_particles}), ess = array<Real>({length});
    const auto means = array<Real>({length, planned.state_size}),
               variance = array<Real>({length, planned.state_size});
    const auto total = array<double>({}), likelihood = array<double>({}),
               terms = array<double>({length});
    const auto failed_at = array<int64_t>({});
    const Array<std::byte> workspace(device, {static_cast<int64_t>(planned.workspace_bytes)});
    run(planned, args,
        {particles.data(), log_weights.data(), total.data(), likelihood.data(), failed_at.data(),
         terms.data(), ess.data(), means.data(), variance.data()},
        {workspace.data()}, 0, length);
    log_likelihood = likelihood.values();
    mean = means.values();
  }

  template <class T>
  Array<T> array(std::initializer_list<int64_t> own) const {
    return {device, planned.batch.followed_by(own)};
  }

  Plan planned;
  Device device;
  int64_t length;
  std::vector<double> log_likelihood;
  std::vector<Real> mean;
};

class StructModelTest : public testing::TestWithParam<Target> {
 protected:
  // The sum of the walks is itself one, so a scalar Kalman filter is exact.
  template <class M>
  void expect_exact(int64_t particles, int64_t replicates) {
    const Device device = GetParam().device;
    const std::vector<double> y{0.3, quiet_nan<double>(), 1.5, 0.2}, u{0.1, 0.05, -0.02, -0.04};
    const double noise = 0.25;
    const Array<double> observations(device, {4, 1}, y), inputs(device, {4, 1}, u);
    const Series<float> found(
        {.model = model_args(M{static_cast<float>(std::sqrt(noise / M::kStateSize))}),
         .observations = observations,
         .inputs = inputs,
         .num_particles = particles,
         .replicates = replicates},
        GetParam());
    double mean = 0, variance = noise, exact = 0;
    for (int t = 0; t < 4; ++t) {
      if (t > 0 || M::kStartsBeforeData) mean += M::kStateSize * u[t], variance += noise;
      if (is_nan(y[t])) continue;
      exact -= (std::pow(y[t] - mean, 2) / (variance + 1) +
                std::log(2 * std::numbers::pi * (variance + 1))) /
               2;
      mean += variance / (variance + 1) * (y[t] - mean);
      variance /= variance + 1;
    }
    double ratio = 0;  // whose expectation is 1 for any number of particles
    for (const double each : found.log_likelihood)
      ratio += std::exp(each - exact) / static_cast<double>(replicates);
    EXPECT_NEAR(ratio, 1, 0.03) << particles << " particles";
  }
};

// On a GPU these sizes reach each variant of the kernels.
TEST_P(StructModelTest, GuidedFilterIsUnbiased) {
  expect_exact<models::Guided>(30, 8192);
  expect_exact<models::Guided>(1000, 256);
  expect_exact<models::Guided>(8000, 16);
  if (GetParam().device.is_cuda()) expect_exact<models::Guided>(2000, 2048);
}

TEST_P(StructModelTest, WideStateIsUnbiased) { expect_exact<models::Wide>(3000, 8); }

TEST_P(StructModelTest, AnObservationOfAnyLength) {
  constexpr int kSize = models::Scan::kObservationSize;
  const Array<float> y(GetParam().device, {3, kSize}, std::vector<float>(3 * kSize, -0.5));
  const Series<float> found(
      {.model = model_args(models::Scan{}), .observations = y, .num_particles = 500}, GetParam());
  EXPECT_NEAR(found.log_likelihood[0], -3, 1e-5);
}

TEST_P(StructModelTest, SamplersHaveTheirMeansInABatchOfModels) {
  const Device device = GetParam().device;
  const Array<double> squares(device, {5}, {0, 1, 4, 9, 16}), y(device, {2, 2}, {1, 2, 3, 5});
  const std::vector<models::Draws> each{{4, squares.data(), 8}, {2, squares.data(), 1}};
  const Array<models::Draws> batch(device, {2}, each);
  const auto filter = [&](const CustomModelArgs& model) {
    return Series<double>({.model = model, .observations = y, .num_particles = 16'000}, GetParam());
  };
  const Series<double> found = filter(model_args(batch.data(), {2}, device));
  for (int f = 0; f < 2; ++f) {
    EXPECT_NEAR(found.log_likelihood[f], -10, 1e-9);
    const double hits = each[f].trials / 4.0;
    for (int t = 0; t < 2; ++t) {
      const std::array means{each[f].rate * (t + 1), hits, 3.0, 0.697775, 0.25,
                             hits * (0.75 + hits)};
      for (int d = 0; d < 6; ++d)
        EXPECT_NEAR(found.mean[(f * 2 + t) * 6 + d] / means[d], 1, 0.05) << f << t << d;
    }
  }
  EXPECT_EQ(filter(model_args(each[0])).mean,
            std::vector(found.mean.begin(), found.mean.begin() + 12));
}

TEST_P(StructModelTest, AStepWithNothingObservedOnlyPredicts) {
  const auto [device, properties, path] = GetParam();
  for (const int64_t P : {20, 5000}) {
    const Array<float> x(device, {P, 3}, std::vector<float>(3 * P, 1)),
        w(device, {P}, std::vector<float>(P));
    const Array<float> y(device, {1}, {quiet_nan<float>()}), u(device, {1}, {0.5});
    const StepArgs args{model_args(models::Guided{0}), x, w, y, u};
    const Plan planned = plan(args, properties, path);
    const Array<float> moved(device, {P, 3}), weights(device, {P});
    const Array<std::byte> workspace(device, {static_cast<int64_t>(planned.workspace_bytes)});
    run(planned, args, {moved.data(), weights.data()}, {workspace.data()});
    EXPECT_EQ(moved.values(), std::vector<float>(3 * P, 1.5));
  }
}

INSTANTIATE_TEST_SUITE_P(, StructModelTest, testing::ValuesIn(targets()),
                         testing::PrintToStringParamName());

template <class Call>
void expect_refusal(const std::string& start, const Call& call) {
  try {
    call();
    ADD_FAILURE() << "accepted, where this was expected: " << start;
  } catch (const ValueError& error) {
    EXPECT_EQ(std::string(error.what()).substr(0, start.size()), start);
  }
}

TEST(StructModel, RefusesDataOfOtherSizes) {
  const Array<float> one({}, {5, 1}), two({}, {5, 2});
  const auto planning = [&](const CustomModelArgs& model, const Tensor& y,
                            const std::optional<Tensor>& u) {
    return [=] {
      plan(FilterArgs{.model = model, .observations = y, .inputs = u, .num_particles = 8}, {});
    };
  };
  const CustomModelArgs walks = model_args(models::Guided{1});
  expect_refusal("observations has shape [5, 2]", planning(walks, two, one));
  expect_refusal("inputs has shape [5, 2]", planning(walks, one, two));
  expect_refusal("inputs is required", planning(walks, one, {}));
  expect_refusal("inputs is given", planning(model_args(models::Draws{}), two, one));
}

TEST(Run, RefusesWhatThePlanHasNotSeen) {
  const Array<float> y({}, {1, 1}, {0}), room({}, {64});
  const FilterArgs args{
      .model = model_args(models::Guided{1}), .observations = y, .inputs = y, .num_particles = 8};
  Plan planned = plan(args, {});
  std::vector<std::byte> workspace(planned.workspace_bytes);
  double total = 0;
  int64_t failed_at = 0;
  const FilterOutputs outputs{room.data(), room.data(), &total, &total, &failed_at};
  expect_refusal("workspace is null", [&] { run(planned, args, outputs, {}, 0, 1); });
  const auto running = [&] { run(planned, args, outputs, {workspace.data()}, 0, 1); };
  expect_refusal("outputs.terms is null", running);
  planned.device.compute_capability = 90;
  expect_refusal("observations is on cpu, but the plan is for a GPU", running);
}

}  // namespace
}  // namespace scifuse::smc
