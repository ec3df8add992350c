// A struct's code for the CPU, which scifuse_add_model() instantiates for each instruction set.
#pragma once

#include "scifuse/smc/cpu/functions.h"
#include "scifuse/smc/struct_program.h"

namespace scifuse::smc {

template <class M, Isa>
const void* struct_functions() {
  return &cpu::kFunctions<xsimd::best_arch,
                          Traced<StructProgram<M>, planned_width(M::kStateSize, true)>>;
}

// In place of cuda/struct_code.cuh's, for a model that is not compiled for a GPU.
template <class M>
const void* struct_kernel(KernelKind, int, int) {
  throw ValueError(
      "model has no code for a GPU; expected CUDA among scifuse_add_model's arguments");
}

}  // namespace scifuse::smc
