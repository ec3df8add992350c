// A view of an array that somebody else owns.
#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>
#include <stdexcept>

#include "scifuse/dtype.h"

// What the shared library exports.
#define SCIFUSE_API __attribute__((visibility("default")))

namespace scifuse {

// Messages name the argument, what was given and what is accepted.
struct SCIFUSE_API ValueError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};
struct SCIFUSE_API TypeError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

struct Device {
  int cuda_index = -1;  // negative for the CPU

  bool is_cuda() const { return cuda_index >= 0; }
  bool operator==(const Device&) const = default;
};

inline constexpr int kMaxRank = 12;

struct Shape {
  int rank = 0;
  std::array<int64_t, kMaxRank> size{};

  Shape() = default;
  Shape(std::initializer_list<int64_t> sizes) {
    for (const int64_t n : sizes) size.at(rank++) = n;
  }

  int64_t from_end(int axis) const { return size[rank - axis]; }

  Shape followed_by(std::initializer_list<int64_t> sizes) const {
    Shape longer = *this;
    for (const int64_t n : sizes) longer.size.at(longer.rank++) = n;
    return longer;
  }

  int64_t count() const {
    int64_t product = 1;
    for (int axis = 0; axis < rank; ++axis) product *= size[axis];
    return product;
  }

  bool operator==(const Shape& other) const {
    return rank == other.rank && std::equal(size.begin(), size.begin() + rank, other.size.begin());
  }
};

struct Tensor {
  const void* data = nullptr;
  DType dtype = DType::float32;
  Device device;
  Shape shape;
  std::array<int64_t, kMaxRank> stride{};  // in elements; may be zero or negative

  static Tensor contiguous(const void* data, DType dtype, const Shape& shape, Device device = {}) {
    Tensor tensor{data, dtype, device, shape};
    int64_t step = 1;
    for (int axis = shape.rank - 1; axis >= 0; --axis) {
      tensor.stride[axis] = step;
      step *= shape.size[axis];
    }
    return tensor;
  }
};

SCIFUSE_API const char* name_of(DType type);

}  // namespace scifuse
