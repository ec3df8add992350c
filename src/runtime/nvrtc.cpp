#include "runtime/nvrtc.h"

#include <nvrtc.h>

#include <memory>

#include "runtime/cuda_library.h"
#include "runtime/launch.h"

namespace scifuse::cuda {
namespace {

const Library& nvrtc() {
  static const Library library("nvrtc", CUDART_VERSION / 1000, "compiling a model for a GPU");
  return library;
}

#define SCIFUSE_NVRTC(function) nvrtc().find<decltype(function)>(#function)

void check_nvrtc(nvrtcResult status) {
  if (status != NVRTC_SUCCESS)
    fail<std::runtime_error>("NVRTC failed: ", SCIFUSE_NVRTC(nvrtcGetErrorString)(status));
}

template <class Measure, class Read>
std::string output_of(nvrtcProgram program, Measure measure, Read read) {
  std::size_t size = 0;
  check_nvrtc(measure(program, &size));
  std::string output(size, '\0');
  check_nvrtc(read(program, output.data()));
  return output;
}

}  // namespace

std::string nvrtc_version() {
  int major = 0, minor = 0;
  check_nvrtc(SCIFUSE_NVRTC(nvrtcVersion)(&major, &minor));
  return std::to_string(major) + "." + std::to_string(minor);
}

std::string compile_kernel(const std::string& source, const std::string& kernel,
                           const std::vector<std::string>& options) {
  nvrtcProgram program = nullptr;
  check_nvrtc(
      SCIFUSE_NVRTC(nvrtcCreateProgram)(&program, source.c_str(), "model.cu", 0, nullptr, nullptr));
  const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> owner(
      &program, SCIFUSE_NVRTC(nvrtcDestroyProgram));
  check_nvrtc(SCIFUSE_NVRTC(nvrtcAddNameExpression)(program, kernel.c_str()));
  std::vector<const char*> words(options.size());
  std::ranges::transform(options, words.begin(), &std::string::c_str);
  if (SCIFUSE_NVRTC(nvrtcCompileProgram)(program, static_cast<int>(words.size()), words.data()) !=
      NVRTC_SUCCESS) {
    fail<std::runtime_error>("NVRTC could not compile the model:\n",
                             output_of(program, SCIFUSE_NVRTC(nvrtcGetProgramLogSize),
                                       SCIFUSE_NVRTC(nvrtcGetProgramLog)));
  }
  return output_of(program, SCIFUSE_NVRTC(nvrtcGetCUBINSize), SCIFUSE_NVRTC(nvrtcGetCUBIN));
}

const void* load_kernel(std::string_view binary) {
  cudaLibrary_t library = nullptr;
  check(cudaLibraryLoadData(&library, binary.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
        "load a model's kernel");
  cudaKernel_t kernel = nullptr;
  check(cudaLibraryEnumerateKernels(&kernel, 1, library), "find a model's kernel");
  return kernel;
}

}  // namespace scifuse::cuda
