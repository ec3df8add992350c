#include "smc/cuda/step.cuh"

template void scifuse::smc::run_on_cuda(const Call<StepIo, double>&);
