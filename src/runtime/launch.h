// Launches a kernel on the current device.
#pragma once

#include <cuda_runtime.h>

#include <array>
#include <atomic>

#include "scifuse/runtime.h"

namespace scifuse::cuda {

// Throws, saying that CUDA could not do `what`.
void check(cudaError_t status, const char* what);

struct Queue {
  Device device;
  DeviceProperties properties;
  void* stream;
};

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
  int rows = 1;             // of `blocks` each
  bool together = false;    // all must run at once
  int thread_rows = 1;      // of `threads` each
  bool persistent = false;  // blocks loop over the work, so launch only as many as run at once
};

// Asking takes microseconds, so the last answer is kept.
template <auto Kernel>
int blocks_that_fit(const Queue& queue, const Grid& grid, const cudaLaunchConfig_t& config) {
  thread_local std::array<int, 4> asked{};
  thread_local int answer = 0;
  const std::array question{queue.device.cuda_index, grid.threads, grid.shared_bytes, grid.cluster};
  if (question == asked) return answer;
  int count = 0;
  check(grid.cluster > 1 ? cudaOccupancyMaxActiveClusters(&count, Kernel, &config)
                         : cudaOccupancyMaxActiveBlocksPerMultiprocessor(
                               &count, Kernel, grid.threads, grid.shared_bytes),
        "count a kernel's blocks");
  asked = question;
  return answer = std::max(count, 1) *
                  (grid.cluster > 1 ? grid.cluster : queue.properties.multiprocessors);
}

// From Hopper on, the kernel may start while the one before it in the stream is ending, so it must
// call await_previous_kernel() before it touches global memory.
template <auto Kernel, class... Arguments>
void launch(const Queue& queue, const Grid& grid, const Arguments&... arguments) {
  const bool hopper = queue.properties.compute_capability >= 90;
  static std::atomic<uint64_t> configured{0};  // a bit for each device
  const uint64_t bit = queue.device.cuda_index < 64 ? uint64_t{1} << queue.device.cuda_index : 0;
  if ((grid.shared_bytes > 32 * 1024 || grid.cluster > 8) && (configured & bit) == 0) {
    cudaFuncAttributes kernel{};
    check(cudaFuncGetAttributes(&kernel, Kernel), "load a kernel");
    const auto room =
        queue.properties.shared_bytes_per_block - static_cast<int>(kernel.sharedSizeBytes);
    check(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, room),
          "raise a kernel's shared memory");
    if (hopper) {
      check(cudaFuncSetAttribute(Kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
            "allow large clusters");
    }
    configured |= bit;
  }

  std::array<cudaLaunchAttribute, 2> attributes{};
  attributes[0].id = grid.together ? cudaLaunchAttributeCooperative
                                   : cudaLaunchAttributeProgrammaticStreamSerialization;
  (grid.together ? attributes[0].val.cooperative
                 : attributes[0].val.programmaticStreamSerializationAllowed) = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  cudaLaunchConfig_t config{
      .gridDim = dim3(static_cast<unsigned>(grid.blocks), grid.rows),
      .blockDim = dim3(grid.threads, grid.thread_rows),
      .dynamicSmemBytes = static_cast<std::size_t>(grid.shared_bytes),
      .stream = static_cast<cudaStream_t>(queue.stream),
      .attrs = attributes.data(),
      .numAttrs = grid.cluster > 1 ? 2U : (hopper || grid.together ? 1U : 0U),
  };
  if (grid.persistent)
    config.gridDim.x =
        std::min<unsigned>(config.gridDim.x, blocks_that_fit<Kernel>(queue, grid, config));
  check(cudaLaunchKernelEx(&config, Kernel, arguments...), "launch a kernel");
}

}  // namespace scifuse::cuda
