#include "runtime/launch.h"

#include <map>
#include <set>

#include "runtime/checks.h"

namespace scifuse::cuda {
namespace {

// This and the next two ask CUDA once, since that takes microseconds. A card may be running code
// that the driver compiled from older PTX, in which await_previous_kernel() does nothing.
bool has_hopper_code(const void* kernel, const Queue& queue) {
  if (queue.properties.compute_capability < 90) return false;
  thread_local std::map<std::pair<const void*, int>, int> versions;
  int& version = versions[{kernel, queue.device.cuda_index}];
  if (version == 0) {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
    // CUDA may not know it for a binary.
    version =
        attributes.ptxVersion > 0 ? attributes.ptxVersion : queue.properties.compute_capability;
  }
  // Plans for this card count on its clusters.
  if (version < 90 && queue.properties.compute_capability == 90) {
    fail<std::runtime_error>(queue.device, " is sm_90, but a kernel was compiled for sm_", version,
                             "; add 90a to CMAKE_CUDA_ARCHITECTURES");
  }
  return version >= 90;
}

void allow_large_blocks(const void* kernel, const Queue& queue) {
  thread_local std::set<std::pair<const void*, int>> allowed;
  if (allowed.contains({kernel, queue.device.cuda_index})) return;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
  const auto room =
      queue.properties.shared_bytes_per_block - static_cast<int>(attributes.sharedSizeBytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, room),
        "raise a kernel's shared memory");
  if (queue.properties.compute_capability >= 90) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
          "allow large clusters");
  }
  allowed.insert({kernel, queue.device.cuda_index});
}

int blocks_that_fit(const void* kernel, const Queue& queue, const Grid& grid,
                    const cudaLaunchConfig_t& config) {
  thread_local std::map<std::pair<const void*, std::array<int, 4>>, int> answers;
  int& answer =
      answers[{kernel, {queue.device.cuda_index, grid.threads, grid.shared_bytes, grid.cluster}}];
  if (answer > 0) return answer;
  int count = 0;
  check(grid.cluster > 1 ? cudaOccupancyMaxActiveClusters(&count, kernel, &config)
                         : cudaOccupancyMaxActiveBlocksPerMultiprocessor(
                               &count, kernel, grid.threads, grid.shared_bytes),
        "count a kernel's blocks");
  return answer = std::max(count, 1) *
                  (grid.cluster > 1 ? grid.cluster : queue.properties.multiprocessors);
}

}  // namespace

void launch(const void* kernel, const Queue& queue, const Grid& grid,
            std::initializer_list<const void*> arguments) {
  const bool hopper = has_hopper_code(kernel, queue);
  if (grid.shared_bytes > 32 * 1024 || grid.cluster > 8) allow_large_blocks(kernel, queue);

  std::array<cudaLaunchAttribute, 2> attributes{};
  attributes[0].id = grid.together ? cudaLaunchAttributeCooperative
                                   : cudaLaunchAttributeProgrammaticStreamSerialization;
  (grid.together ? attributes[0].val.cooperative
                 : attributes[0].val.programmaticStreamSerializationAllowed) = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  cudaLaunchConfig_t config{
      .gridDim = {static_cast<unsigned>(grid.blocks), static_cast<unsigned>(grid.rows), 1},
      .blockDim = {static_cast<unsigned>(grid.threads), static_cast<unsigned>(grid.thread_rows), 1},
      .dynamicSmemBytes = static_cast<std::size_t>(grid.shared_bytes),
      .stream = static_cast<cudaStream_t>(queue.stream),
      .attrs = attributes.data(),
      .numAttrs = grid.cluster > 1 ? 2U : (hopper || grid.together ? 1U : 0U),
  };
  if (grid.persistent)
    config.gridDim.x =
        std::min<unsigned>(config.gridDim.x, blocks_that_fit(kernel, queue, grid, config));
  check(cudaLaunchKernelExC(&config, kernel, const_cast<void**>(arguments.begin())),
        "launch a kernel");
}

}  // namespace scifuse::cuda
