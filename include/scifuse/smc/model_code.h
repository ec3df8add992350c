// A model's compiled code, as the library asks for it.
#pragma once

#include "scifuse/runtime.h"

namespace scifuse::smc {

// The kernels under cuda/ that depend on the model.
enum class KernelKind : unsigned char {
  step,
  step_packed,
  step_prepare,
  step_spans,
  series_resident,
  series_packed,
  series_tiled,
  series_compact,
};

class ModelCode {
 public:
  virtual ~ModelCode() = default;

  // `width` is the model's kWidth (model.h). Either may compile, and throw.
  // A cpu::Functions (cpu/functions.h).
  virtual const void* on_cpu(Isa isa, int width) = 0;
  // A kernel, as the CUDA runtime launches it.
  virtual const void* on_cuda(int compute_capability, KernelKind kind, int width, int spread) = 0;
};

}  // namespace scifuse::smc
