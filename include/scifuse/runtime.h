// What the machine offers, and what a call may use of it.
#pragma once

#include <cstddef>
#include <functional>
#include <string>

#include "scifuse/tensor.h"

namespace scifuse {

// `baseline` is SSE2 on x86-64 and NEON on Arm.
enum class Isa : unsigned char { baseline, avx2, avx512 };

// Calls body.template operator()<isa>().
template <class Body>
void with_isa([[maybe_unused]] Isa isa, Body body) {
#ifdef __x86_64__
  if (isa == Isa::avx512) return body.template operator()<Isa::avx512>();
  if (isa == Isa::avx2) return body.template operator()<Isa::avx2>();
#endif
  body.template operator()<Isa::baseline>();
}

struct DeviceProperties {
  Isa isa = Isa::baseline;     // CPU only
  int threads = 1;             // CPU only: how many a call may use
  int compute_capability = 0;  // 90 for Hopper; 0 for the CPU
  int multiprocessors = 0;
  int shared_bytes_per_block = 0;

  bool is_cuda() const { return compute_capability > 0; }
};

// `workspace` holds at least the plan's `workspace_bytes`, on the inputs' device.
struct Resources {
  void* workspace = nullptr;
  void* stream = nullptr;  // a cudaStream_t
  // Asked often, on the calling thread, during a series on the CPU. If it ever says true, the call
  // returns early and its outputs mean nothing.
  std::function<bool()> interrupted;
};

SCIFUSE_API DeviceProperties properties_of(Device device);

// In bytes: the device's or, on the CPU, the container's if that is less.
SCIFUSE_API double memory_of(Device device);

SCIFUSE_API bool built_with_cuda();
SCIFUSE_API int cuda_device_count();  // 0 without a driver
SCIFUSE_API std::string cuda_device_name(Device device);
SCIFUSE_API std::string cpu_blas_name();

}  // namespace scifuse
