#include "smc/cuda/series.cuh"

template void scifuse::smc::run_on_cuda(const Call<SeriesIo, float>&);
