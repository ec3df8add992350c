#include "runtime/tensor_map.h"

#include "runtime/checks.h"
#include "runtime/launch.h"

namespace scifuse::cuda {

CUtensorMap map_of_16_bits(const void* data, const std::array<int, 4>& shape,
                           const std::array<int, 4>& box) {
  // The driver's library is not linked, so that the module loads without one.
  static const auto encode = [] {
    void* found = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000,
                                           cudaEnableDefault),
          "find its tensor maps");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(found);
  }();
  std::array<cuuint64_t, 4> sizes{}, strides{};
  std::array<cuuint32_t, 4> box_sizes{}, steps{1, 1, 1, 1};
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    sizes[axis] = shape[axis];
    strides[axis] = shape[axis] * (axis == 0 ? 2 : strides[axis - 1]);  // of the next axis
    box_sizes[axis] = box[axis];
  }
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, shape.size(), const_cast<void*>(data),
             sizes.data(), strides.data(), box_sizes.data(), steps.data(),
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    fail<std::runtime_error>("CUDA could not map an array: ", int{status});
  return map;
}

}  // namespace scifuse::cuda
