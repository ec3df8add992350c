#include <unistd.h>

#include <fstream>

#include "runtime/checks.h"
#include "runtime/cuda.h"
#include "runtime/threads.h"

namespace scifuse {
namespace {

Isa best_isa() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::baseline;
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512cd");
  return avx512 ? Isa::avx512 : Isa::avx2;
#else
  return Isa::baseline;
#endif
}

}  // namespace

DeviceProperties properties_of(Device device) {
  if (!device.is_cuda()) return {.isa = best_isa(), .threads = default_thread_count()};
  if constexpr (kWithCuda) return cuda::properties_of(device);
  fail<ValueError>("device is ", device, ", but this scifuse was built without CUDA");
}

double memory_of(Device device) {
  if constexpr (kWithCuda) {
    if (device.is_cuda()) return static_cast<double>(cuda::total_memory(device));
  }
  const double physical =
      static_cast<double>(sysconf(_SC_PHYS_PAGES)) * static_cast<double>(sysconf(_SC_PAGESIZE));
  double limit = 0;
  return std::ifstream("/sys/fs/cgroup/memory.max") >> limit ? smaller(limit, physical) : physical;
}

bool built_with_cuda() { return kWithCuda; }

int cuda_device_count() {
  if constexpr (kWithCuda) return cuda::device_count();
  return 0;
}

std::string cuda_device_name(Device device) {
  properties_of(device);
  if constexpr (kWithCuda) return cuda::device_name(device);
  return {};
}

}  // namespace scifuse
