// The Params that a call gives its model (model.h).
#pragma once

#include <memory>

#include "smc/call.h"
#include "smc/strides.h"

namespace scifuse::smc {

// A kernel copies only as many arrays as its model has.
using AnyCustomParams = CustomParams<2 + kMaxParameters>;

// Whether the filters differ only in what a series prepares at every step.
bool shares_model(const LinearGaussianParams& params);

class ModelParams {
 public:
  ModelParams(const ModelArgs& model, const Job& job, const Inputs& inputs, const Strides& strides,
              int64_t time, const StreamTable& streams, bool starts);

  const void* data() const {
    return custom_ ? static_cast<const void*>(custom_.get()) : &built_in_;
  }
  bool is_shared() const { return !custom_ && shares_model(built_in_); }

 private:
  LinearGaussianParams built_in_{};
  std::unique_ptr<AnyCustomParams> custom_;
};

}  // namespace scifuse::smc
