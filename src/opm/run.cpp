#include "opm/backward.h"
#include "opm/layout.h"
#include "runtime/checks.h"
#include "runtime/cuda.h"
#include "runtime/float_mode.h"
#include "runtime/isa.h"

namespace scifuse::opm {
namespace {

template <class AnyCall>
void run_where_it_lives(const AnyCall& call, const Args& args, const Resources& resources) {
  if (!args.msa.device.is_cuda()) {
    const DefaultFloatMode mode;
    with_isa(call.plan.device.isa, [&]<Isa kIsa>() { run_on_cpu<kIsa>(call); });
  } else if constexpr (kWithCuda) {
    run_on_cuda(call, args.msa.device, resources.stream);
  }
}

}  // namespace

void run(const Plan& plan, const Args& args, void* result, void* kept, const Resources& resources) {
  if (plan.shape.count() == 0) return;
  check_resources(plan.device, plan.workspace_bytes, {"msa", args.msa}, resources);
  check_output("result", result, plan.shape.count());
  check_aligned("result", result, plan.device);
  check_aligned("kept", kept, plan.device);
  Arena arena(resources.workspace);
  Call call = lay_out(arena, plan, args, kept);
  call.problem.result = result;
  run_where_it_lives(call, args, resources);
}

void run(const BackwardPlan& plan, const BackwardArgs& args, const void* kept,
         const EachInput<void*>& gradients, const Resources& resources) {
  check_resources(plan.forward.device, plan.workspace_bytes, {"msa", args.forward.msa}, resources);
  check_aligned("kept", kept, plan.forward.device);
  check_aligned("gradients.msa", gradients.msa, plan.forward.device);
  for (const void* gradient : gradients.weights)
    check_aligned("one of gradients.weights", gradient, plan.forward.device);
  Arena arena(resources.workspace);
  BackwardCall call = lay_out(arena, plan, args);
  call.kept = kept;
  call.gradients = gradients;
  run_where_it_lives(call, args.forward, resources);
}

}  // namespace scifuse::opm
