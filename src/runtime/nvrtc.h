// Compiles and loads kernels at run time. As with cuda.h, call these under `kWithCuda`.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace scifuse::cuda {

std::string nvrtc_version();

// The binary of the one kernel that the expression `kernel` names. It needs no GPU.
std::string compile_kernel(const std::string& source, const std::string& kernel,
                           const std::vector<std::string>& options);

// The kernel then serves every device, until the process ends.
const void* load_kernel(std::string_view binary);

}  // namespace scifuse::cuda
