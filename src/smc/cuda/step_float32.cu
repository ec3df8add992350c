#include "smc/cuda/step.cuh"

template void scifuse::smc::run_on_cuda(StepCall<float>, Device, void*);
