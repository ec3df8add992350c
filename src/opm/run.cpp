#include "opm/layout.h"
#include "runtime/cuda.h"
#include "runtime/isa.h"

namespace scifuse::opm {

void run(const Plan& plan, const Args& args, void* result, const Resources& resources) {
  if (plan.shape.count() == 0) return;
  Arena arena(resources.workspace);
  Call call = lay_out(arena, plan, args);
  call.problem.result = result;
  if (!args.msa.device.is_cuda()) {
    with_isa(plan.device.isa, [&]<Isa kIsa>() { run_on_cpu<kIsa>(call); });
  } else if constexpr (kWithCuda) {
    run_on_cuda(call, args.msa.device, resources.stream);
  }
}

}  // namespace scifuse::opm
