// A struct's kernels, which scifuse_add_model() instantiates.
#pragma once

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#error "a model needs sm_80 or later; set CMAKE_CUDA_ARCHITECTURES, for example to 80;90"
#endif

#include "scifuse/smc/cuda/variants.cuh"
#include "scifuse/smc/struct_program.h"

namespace scifuse::smc {

template <class M>
const void* struct_kernel(KernelKind kind, int width, int spread) {
  const void* function = nullptr;
  const auto offer = [&]<class Compiled>() {
    if (width != Compiled::kWidth) return;
    function = kind < KernelKind::series_resident ? cuda::step_kernel_of<Compiled>(kind, spread)
                                                  : cuda::series_kernel_of<Compiled>(kind, spread);
  };
  using Held = Traced<StructProgram<M>, planned_width(M::kStateSize, false)>;
  offer.template operator()<Held>();
  // A narrow state fits every card's shared memory, unless the observation is very long.
  if constexpr (!shape_of<Held>().narrow() || sizeof(StructShared<M>) > 14 << 10)
    offer.template operator()<Traced<StructProgram<M>, 0>>();
  // Only the compact kernel leaves a single component unpadded.
  using Single = Traced<StructProgram<M>, 1>;
  if constexpr (M::kStateSize == 1 && CompactShape::takes(shape_of<Single>())) {
    if (width == 1) function = cuda::address_of(cuda::series_compact<Single>);
  }
  if (!function) throw std::logic_error("a model lacks kernels of width " + std::to_string(width));

  // The library has its own copy of the CUDA runtime, which knows a kernel only by this handle.
  cudaKernel_t kernel = nullptr;
  if (const cudaError_t status = cudaGetKernel(&kernel, function); status != cudaSuccess) {
    cudaGetLastError();
    throw std::runtime_error(std::string("CUDA could not load a model's kernel: ") +
                             cudaGetErrorString(status));
  }
  return kernel;
}

}  // namespace scifuse::smc
