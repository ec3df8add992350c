// A call's arrays as the kernels and CPU loops address them.
#pragma once

#include "smc/inputs.h"

namespace scifuse::smc {

class Strides {
 public:
  Strides(const Plan& plan, const Inputs& inputs) : inputs_(inputs), strided_(inputs.array.size()) {
    std::array<Strided*, kFirstParameter + kMaxParameters> each;
    for (std::size_t k = 0; k < strided_.size(); ++k) each[k] = &strided_[k];
    batch_ = stride_batch(plan.batch, inputs.array, each);
  }

  const BatchShape& batch() const { return batch_; }
  const Strided& operator[](std::size_t input) const { return strided_[input]; }

  // With a first stride for time, from `time` on.
  Strided over_time(Input input, int64_t time = 0) const {
    Strided array = strided_[input];
    if (inputs_.timed[input]) {
      array.data = static_cast<const char*>(array.data) +
                   time * array.stride[0] * size_of(inputs_[input].dtype);
    } else {
      std::shift_right(array.stride, array.stride + 3, 1);
      array.stride[0] = 0;
    }
    return array;
  }

  // An output of `own` elements for each filter, as an input.
  Strided dense(const void* data, int64_t own, std::array<int64_t, 2> stride = {}) const {
    Strided array{data, {stride[0], stride[1]}};
    for (int axis = 0; axis < batch_.rank; own *= batch_.size[axis++])
      array.batch_stride[axis] = own;
    return array;
  }

 private:
  const Inputs& inputs_;
  std::vector<Strided> strided_;
  BatchShape batch_;
};

}  // namespace scifuse::smc
