#include "runtime/cuda.h"

#include <vector>

#include "runtime/checks.h"
#include "runtime/launch.h"

namespace scifuse::cuda {

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not report it again
  if (status == cudaErrorMemoryAllocation) throw std::bad_alloc();
  fail<std::runtime_error>("CUDA could not ", what, ": ", cudaGetErrorString(status));
}

int device_count() {
  static const int count = [] {
    int found = 0;
    if (cudaGetDeviceCount(&found) == cudaSuccess) return found;
    cudaGetLastError();
    return 0;
  }();
  return count;
}

DeviceProperties properties_of(Device device) {
  static const std::vector<DeviceProperties> all = [] {
    std::vector<DeviceProperties> found;
    for (int index = 0; index < device_count(); ++index) {
      const auto attribute = [&](cudaDeviceAttr which) {
        int value = 0;
        check(cudaDeviceGetAttribute(&value, which, index), "query the device");
        return value;
      };
      found.push_back(
          {.compute_capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                                 attribute(cudaDevAttrComputeCapabilityMinor),
           .multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
           .shared_bytes_per_block = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)});
    }
    return found;
  }();
  if (device.cuda_index >= device_count()) {
    fail<ValueError>("device is ", device, ", but CUDA ", CUDART_VERSION / 1000, " finds ",
                     device_count(), " GPUs");
  }
  const DeviceProperties& properties = all[device.cuda_index];
  if (properties.compute_capability < 80) {
    fail<ValueError>("device ", device, " is sm_", properties.compute_capability,
                     "; expected sm_80 or later");
  }
  return properties;
}

std::string device_name(Device device) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device.cuda_index), "query the device");
  return properties.name;
}

void* allocate(Device device, std::size_t bytes) {
  const DeviceGuard guard(device);
  void* memory = nullptr;
  check(cudaMallocAsync(&memory, bytes, nullptr), "allocate");
  return memory;
}

void release(Device device, void* memory) noexcept {
  try {
    const DeviceGuard guard(device);
    if (memory) check(cudaFreeAsync(memory, nullptr), "free");
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): CUDA shuts down at exit first
  }
}

void copy(Device device, void* to, const void* from, std::size_t bytes) {
  const DeviceGuard guard(device);
  check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), "copy");
}

void clear(Device device, void* memory, std::size_t bytes, void* stream) {
  const DeviceGuard guard(device);
  check(cudaMemsetAsync(memory, 0, bytes, static_cast<cudaStream_t>(stream)), "clear memory");
}

std::size_t total_memory(Device device) {
  const DeviceGuard guard(device);
  std::size_t free = 0, total = 0;
  check(cudaMemGetInfo(&free, &total), "query the device");
  return total;
}

bool is_capturing(Device device, void* stream) {
  const DeviceGuard guard(device);
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "query a stream");
  return status != cudaStreamCaptureStatusNone;
}

void synchronise(Device device, void* stream) {
  const DeviceGuard guard(device);
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "finish its work");
}

DeviceGuard::DeviceGuard(Device device) {
  if (device_count() == 1) return;  // asking takes a tenth of a microsecond
  int current = 0;
  check(cudaGetDevice(&current), "find the current device");
  if (current == device.cuda_index) return;
  check(cudaSetDevice(device.cuda_index), "select the device");
  previous_ = current;
}

DeviceGuard::~DeviceGuard() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

}  // namespace scifuse::cuda
