// The CUDA runtime, for code that includes none of its headers. These functions are defined only
// in a CUDA build, so call them under `if constexpr (kWithCuda)`.
#pragma once

#include "scifuse/runtime.h"

namespace scifuse {

inline constexpr bool kWithCuda = SCIFUSE_WITH_CUDA;

namespace cuda {

int device_count();
DeviceProperties properties_of(Device device);
std::string device_name(Device device);

// For callers that have no framework to manage the card's memory. All use the default stream, and
// copy() waits.
void* allocate(Device device, std::size_t bytes);
void release(Device device, void* memory) noexcept;
void copy(Device device, void* to, const void* from, std::size_t bytes);

void clear(Device device, void* memory, std::size_t bytes, void* stream);
std::size_t total_memory(Device device);
bool is_capturing(Device device, void* stream);
void synchronise(Device device, void* stream);

class DeviceGuard {
 public:
  explicit DeviceGuard(Device device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int previous_ = -1;
};

}  // namespace cuda
}  // namespace scifuse
