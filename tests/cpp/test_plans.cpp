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

opm::Plan outer(const DeviceProperties& device, int64_t S, int64_t N, DType type, int64_t H = 32) {
  const opm::Weights weights{.norm_weight = array({64}, type),
                             .a_weight = array({H, 64}, type),
                             .b_weight = array({H, 64}, type),
                             .out_weight = array({128, H * H}, type)};
  return opm::plan({.msa = array({S, N, 64}, type), .weights = weights}, device);
}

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

TEST(OpmPlan, PathFollowsDepthTypeAndCard) {
  EXPECT_EQ(outer(kHopper, 1, 768, DType::bfloat16).path, opm::Path::shallow);
  EXPECT_EQ(outer(kHopper, 128, 256, DType::bfloat16).path, opm::Path::fused);
  EXPECT_EQ(outer(kAmpere, 128, 256, DType::bfloat16).path, opm::Path::general);
  EXPECT_EQ(outer(kHopper, 128, 256, DType::bfloat16, 64).path, opm::Path::general);
}

TEST(OpmPlan, WorkspaceIsTheProjectionsAndLittleMore) {
  for (const DeviceProperties& device : {kHopper, kAmpere}) {
    constexpr std::size_t kProjections = std::size_t{2} * 1024 * 768 * 32 * 2;
    EXPECT_LT(outer(device, 1024, 768, DType::bfloat16).workspace_bytes, kProjections + (64 << 20));
  }
}

}  // namespace
}  // namespace scifuse
