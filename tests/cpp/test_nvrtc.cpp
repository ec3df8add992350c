// The filter's kernels must compile at run time, where there is no standard library.
#include <gtest/gtest.h>
#include <nvrtc.h>

#include <array>
#include <string>

namespace {

TEST(Nvrtc, CompilesTheFiltersKernels) {
  const char* source = R"(
    #include "scifuse/smc/cuda/packed.cuh"
    #include "scifuse/smc/cuda/series_resident.cuh"
    #include "scifuse/smc/cuda/series_tiled.cuh"
    #include "scifuse/smc/cuda/step.cuh"
    #include "scifuse/smc/linear_gaussian.h"
    using M = scifuse::smc::LinearGaussian<float, 2>;
  )";
  nvrtcProgram program = nullptr;
  ASSERT_EQ(nvrtcCreateProgram(&program, source, "filter.cu", 0, nullptr, nullptr), NVRTC_SUCCESS);
  for (const std::string kernel :
       {"step<M, 1>", "series_resident<M, 2>", "series_tiled<M>", "series_packed<M>"}) {
    nvrtcAddNameExpression(program, ("scifuse::smc::cuda::" + kernel).c_str());
  }
  const std::array options{"-std=c++20", "-arch=sm_90", "--fmad=false", "-default-device",
                           "-I" SCIFUSE_INCLUDE};
  const nvrtcResult status = nvrtcCompileProgram(program, options.size(), options.data());

  std::size_t size = 0;
  nvrtcGetProgramLogSize(program, &size);
  std::string log(size, ' ');
  nvrtcGetProgramLog(program, log.data());
  EXPECT_EQ(status, NVRTC_SUCCESS) << log;
  nvrtcGetCUBINSize(program, &size);
  EXPECT_GT(size, 50'000U);
  nvrtcDestroyProgram(&program);
}

}  // namespace
