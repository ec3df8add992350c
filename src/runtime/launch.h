// Launches a kernel on the current device.
#pragma once

#include <cuda_runtime.h>

#include <initializer_list>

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

// From Hopper on, the kernel may start while the one before it in the stream is ending, so it must
// call await_previous_kernel() before it touches global memory. `arguments` point to its arguments.
void launch(const void* kernel, const Queue& queue, const Grid& grid,
            std::initializer_list<const void*> arguments);

template <auto Kernel, class... Arguments>
void launch(const Queue& queue, const Grid& grid, const Arguments&... arguments) {
  [&]<class... Parameters>(void (*kernel)(Parameters...)) {
    // As the kernel's own types. Temporaries last until the launch returns.
    const auto address = [](const auto& argument) { return static_cast<const void*>(&argument); };
    launch(reinterpret_cast<const void*>(kernel), queue, grid,
           {address(static_cast<const Parameters&>(arguments))...});
  }(Kernel);
}

}  // namespace scifuse::cuda
