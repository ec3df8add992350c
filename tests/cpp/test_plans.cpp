// A plan depends only on shapes and properties, so every card's choices are tested without one.
#include <gtest/gtest.h>

#include "scifuse/opm.h"
#include "scifuse/smc.h"

namespace scifuse {
namespace {

constexpr DeviceProperties kHopper{
    .compute_capability = 90, .multiprocessors = 132, .shared_bytes_per_block = 227 << 10};
constexpr DeviceProperties kAmpere{
    .compute_capability = 86, .multiprocessors = 82, .shared_bytes_per_block = 99 << 10};

Tensor array(const Shape& shape, DType type = DType::float32) {
  return Tensor::contiguous(nullptr, type, shape, {0});
}

smc::LinearGaussianArgs model(int64_t D, DType type) {
  return {.A = array({D, D}, type),
          .C = array({2, D}, type),
          .initial_mean = array({D}, type),
          .initial_cov = array({D, D}, type)};
}

smc::Plan step(const DeviceProperties& device, int64_t B, int64_t P, int64_t D,
               DType type = DType::float32) {
  return smc::plan(smc::StepArgs{model(D, type), array({B, P, D}, type), array({B, P}, type),
                                 array({B, 2}, type)},
                   device);
}

smc::Plan series(const DeviceProperties& device, int64_t B, int64_t P, int64_t T) {
  return smc::plan(
      smc::FilterArgs{
          .model = model(4, DType::float32), .observations = array({B, T, 2}), .num_particles = P},
      device);
}

opm::Args alignment(int64_t S, int64_t N, DType type, int64_t H = 32) {
  const opm::Weights weights{.norm_weight = array({64}, type),
                             .a_weight = array({H, 64}, type),
                             .b_weight = array({H, 64}, type),
                             .out_weight = array({128, H * H}, type)};
  return {.msa = array({S, N, 64}, type), .weights = weights};
}

opm::Plan outer(const DeviceProperties& device, int64_t S, int64_t N, DType type, int64_t H = 32) {
  return opm::plan(alignment(S, N, type, H), device);
}

opm::BackwardPlan backward(int64_t S, int64_t N, const opm::EachInput<bool>& wanted) {
  return opm::plan(opm::BackwardArgs{alignment(S, N, DType::bfloat16),
                                     array({N, N, 128}, DType::bfloat16), wanted},
                   kHopper);
}

constexpr opm::EachInput<bool> kEverything{true, {true, false, true, false, true, false, true}};

TEST(StepPlan, SmallFiltersNeedNoWorkspace) {
  EXPECT_EQ(step(kHopper, 16, 1024, 4).workspace_bytes, 0U);
  EXPECT_EQ(step(kHopper, 256, 16384, 4).path, smc::Path::resident);
  EXPECT_EQ(step(kHopper, 256, 16385, 4).path, smc::Path::tiled);
}

TEST(StepPlan, OtherCardsHaveNoClustersAndLessSharedMemory) {
  EXPECT_EQ(step(kAmpere, 16, 1024, 4).path, smc::Path::resident);
  EXPECT_EQ(step(kAmpere, 16, 1025, 4).path, smc::Path::tiled);
  EXPECT_EQ(step(kHopper, 16, 1024, 16, DType::float64).model_width, 16);
  EXPECT_EQ(step(kAmpere, 16, 1024, 16, DType::float64).model_width, 0);
}

TEST(StepPlan, ASliceOfACardHasSmallerClusters) {
  DeviceProperties slice = kHopper;
  slice.multiprocessors = 60;
  EXPECT_EQ(step(slice, 16, 8192, 4).path, smc::Path::resident);
  EXPECT_EQ(step(slice, 16, 8193, 4).path, smc::Path::tiled);
}

TEST(SeriesPlan, MemoryDoesNotGrowWithLength) {
  const std::size_t bytes = series(kHopper, 1, 1 << 22, 10).workspace_bytes;
  EXPECT_EQ(series(kHopper, 1, 1 << 22, 1'000'000).workspace_bytes, bytes);
  EXPECT_LT(bytes, std::size_t{33} << 22);
}

TEST(SeriesPlan, OneLargeFilterFillsTheCard) {
  for (const DeviceProperties& device : {kHopper, kAmpere}) {
    EXPECT_GE(series(device, 1, 1 << 24, 10).blocks_per_filter, 2 * device.multiprocessors);
  }
}

TEST(StepPlan, TheCpuPacksTinyFiltersOnlyWhereThatRepaysPreparingMoreModels) {
  const auto packs = [](int64_t B, int64_t D) {
    const auto bytes = [&](int64_t filters) {
      return step({.threads = 1}, filters, 2, D).workspace_bytes;
    };
    return bytes(B) > bytes(1);
  };
  EXPECT_TRUE(packs(110, 2));
  EXPECT_FALSE(packs(110, 53));
  EXPECT_TRUE(packs(2768, 9));
}

TEST(Outputs, OnAGpuAreRefusedUnlessAligned) {
  alignas(16) std::array<float, 2> room{};
  const smc::StepArgs args{model(4, DType::float32), array({8, 4}), array({8}), array({2})};
  EXPECT_THROW(smc::run(smc::plan(args, kHopper), args, {&room[1], room.data()}, {}), ValueError);
  const opm::Args msa = alignment(2, 4, DType::float32);
  EXPECT_THROW(opm::run(opm::plan(msa, kHopper), msa, &room[1], nullptr, {room.data()}),
               ValueError);
}

TEST(Outputs, ThatThePlanNamesMustBeGiven) {
  alignas(16) std::array<float, 1> room{};
  opm::Args msa = alignment(100, 4, DType::float32);
  const opm::BackwardArgs args{msa, array({4, 4, 128}), {.msa = true}};
  EXPECT_THROW(opm::run(opm::plan(args, kHopper), args, nullptr, {}, {room.data()}), ValueError);
  msa.keep_bytes = 1 << 30;
  EXPECT_THROW(opm::run(opm::plan(msa, kHopper), msa, room.data(), nullptr, {room.data()}),
               ValueError);
}

TEST(OpmPlan, PathFollowsDepthTypeAndCard) {
  EXPECT_EQ(outer(kHopper, 1, 768, DType::bfloat16).path, opm::Path::shallow);
  EXPECT_EQ(outer(kHopper, 128, 256, DType::bfloat16).path, opm::Path::fused);
  EXPECT_EQ(outer(kAmpere, 128, 256, DType::bfloat16).path, opm::Path::general);
  EXPECT_EQ(outer(kHopper, 128, 256, DType::bfloat16, 64).path, opm::Path::general);
  EXPECT_EQ(outer(kHopper, 128, 256, DType::float32).path, opm::Path::fused);
  EXPECT_EQ(outer(kHopper, 16384, 17, DType::bfloat16).path, opm::Path::general);
  EXPECT_EQ(outer(kAmpere, 4, 256, DType::bfloat16).path, opm::Path::shallow);
}

TEST(OpmPlan, WorkspaceIsTheProjectionsAndLittleMore) {
  for (const DeviceProperties& device : {kHopper, kAmpere}) {
    constexpr std::size_t kProjections = std::size_t{2} * 1024 * 768 * 32 * 2;
    EXPECT_LT(outer(device, 1024, 768, DType::bfloat16).workspace_bytes, kProjections + (64 << 20));
  }
}

TEST(OpmPlan, KeepsTheOuterProductOnlyWithinTheBudget) {
  opm::Args args = alignment(129, 256, DType::bfloat16);
  args.keep_bytes = int64_t{256} * 256 * 2048;
  EXPECT_EQ(opm::plan(args, kHopper).kept_bytes, args.keep_bytes);
  --args.keep_bytes;
  EXPECT_EQ(opm::plan(args, kHopper).kept_bytes, 0U);
}

TEST(OpmBackwardPlan, IsFusedWhereItsPaddingCostsLittle) {
  EXPECT_EQ(backward(128, 256, kEverything).path, opm::Path::fused);
  EXPECT_EQ(backward(129, 256, kEverything).path, opm::Path::general);
  EXPECT_EQ(backward(100, 5, kEverything).path, opm::Path::general);
  EXPECT_EQ(backward(4, 256, kEverything).path, opm::Path::shallow);
  EXPECT_LT(backward(128, 256, kEverything).workspace_bytes, std::size_t{96} << 20);

  opm::Args args = alignment(128, 256, DType::bfloat16);
  args.keep_bytes = 1 << 30;
  EXPECT_EQ(opm::plan(args, kHopper).kept_bytes, 0U);
  EXPECT_GT(opm::plan(args, kAmpere).kept_bytes, 0U);
}

TEST(OpmBackwardPlan, FusesTheWeightsGradientUnlessItIsKeptOrMostlyPadding) {
  EXPECT_TRUE(backward(1024, 768, kEverything).fuses_weight);
  EXPECT_FALSE(backward(1024, 70, kEverything).fuses_weight);

  opm::BackwardArgs args{alignment(1024, 256, DType::bfloat16),
                         array({256, 256, 128}, DType::bfloat16), kEverything};
  EXPECT_FALSE(opm::plan(args, kAmpere).fuses_weight);
  EXPECT_FALSE(opm::plan(args, kHopper, opm::Path::general).fuses_weight);
  args.forward.keep_bytes = 1 << 30;
  EXPECT_FALSE(opm::plan(args, kHopper).fuses_weight);
}

TEST(OpmBackwardPlan, MemoryIsBoundedAndFollowsWhatIsWanted) {
  EXPECT_EQ(backward(1, 768, kEverything).path, opm::Path::shallow);
  EXPECT_EQ(backward(1024, 768, kEverything).path, opm::Path::general);
  EXPECT_LT(backward(1024, 768, kEverything).workspace_bytes, std::size_t{450} << 20);
  constexpr opm::EachInput<bool> kOneSide{false, {false, false, true}};
  EXPECT_LT(backward(1024, 768, kOneSide).workspace_bytes, std::size_t{350} << 20);
}

}  // namespace
}  // namespace scifuse
