// A barrier in shared memory, at which a thread may arrive without waiting, or wait without
// arriving.
#pragma once

#include "scifuse/device.cuh"

namespace scifuse::smc::cuda {

// It goes through rounds 0, 1, 0 and so on. No round may end before the last one's waiters have
// seen theirs end.
struct Signal {
  uint64_t state;

  // By one thread, before a barrier of the block. Each thread that arrives counts.
  __device__ void open(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() {
    asm volatile("{.reg .b64 old; mbarrier.arrive.shared.b64 old, [%0];}" ::"r"(address())
                 : "memory");
  }

  __device__ void wait(int round) const {
    asm volatile(
#if __CUDA_ARCH__ >= 900
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again;}"
#else
        "{.reg .pred p; again: mbarrier.test_wait.parity.shared.b64 p, [%0], %1;"
        "@!p nanosleep.u32 20; @!p bra again;}"
#endif
        ::"r"(address()),
        "r"(round)
        : "memory");
  }

  __device__ uint32_t address() const { return shared_address(&state); }
};

}  // namespace scifuse::smc::cuda
