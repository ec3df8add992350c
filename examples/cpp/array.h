// scifuse allocates nothing, so a program brings its own arrays. These are the least that will do.
#pragma once

#include <scifuse/runtime.h>

#include <memory>
#include <vector>

#ifdef WITH_CUDA
#include <cuda_runtime.h>
#endif

// The CPU, and the first GPU if there is one.
inline std::vector<scifuse::Device> devices() {
#ifdef WITH_CUDA
  if (scifuse::cuda_device_count() > 0) return {{}, {.cuda_index = 0}};
#endif
  return {{}};
}

template <class T>
class Array {
 public:
  Array(scifuse::Device device, const scifuse::Shape& shape) : device_(device), shape_(shape) {
#ifdef WITH_CUDA
    if (device.is_cuda()) {
      T* memory = nullptr;
      check(cudaMalloc(&memory, bytes()));
      data_.reset(memory, cudaFree);
      return;
    }
#endif
    data_ = std::shared_ptr<T[]>(new T[shape.count()]);
  }

  Array(scifuse::Device device, const scifuse::Shape& shape, const std::vector<T>& values)
      : Array(device, shape) {
    if (std::ssize(values) != shape.count())
      throw std::length_error("values do not fill the shape");
    copy(data(), values.data());
  }

  T* data() const { return data_.get(); }

  operator scifuse::Tensor() const
    requires std::is_floating_point_v<T>
  {
    const auto type = sizeof(T) == 4 ? scifuse::DType::float32 : scifuse::DType::float64;
    return scifuse::Tensor::contiguous(data(), type, shape_, device_);
  }

  // Waits for the work on the default stream.
  std::vector<T> values() const {
    std::vector<T> values(shape_.count());
    copy(values.data(), data());
    return values;
  }

 private:
  std::size_t bytes() const { return shape_.count() * sizeof(T); }

  void copy(T* to, const T* from) const {
#ifdef WITH_CUDA
    if (device_.is_cuda()) return check(cudaMemcpy(to, from, bytes(), cudaMemcpyDefault));
#endif
    std::copy_n(from, shape_.count(), to);
  }

#ifdef WITH_CUDA
  static void check(cudaError_t status) {
    if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
  }
#endif

  scifuse::Device device_;
  scifuse::Shape shape_;
  std::shared_ptr<T[]> data_;
};
