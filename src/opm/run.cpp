#include "opm/backward.h"
#include "opm/layout.h"
#include "opm/validate.h"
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

// A caller may offer room that the plan does not use.
template <class Bytes>
Bytes* checked(const Plan& plan, Bytes* kept) {
  if (plan.kept_bytes == 0) return nullptr;
  check_output("kept", kept, static_cast<int64_t>(plan.kept_bytes));
  check_aligned("kept", kept, plan.device);
  return kept;
}

// Those that are not wanted become null.
EachInput<void*> checked(const BackwardPlan& plan, const BackwardArgs& args,
                         const EachInput<void*>& gradients) {
  const auto check = [&](const std::string& input, void* gradient, const Shape& shape) {
    const std::string name = "the gradient of " + input;
    check_output(name.c_str(), gradient, shape.count());
    check_aligned(name.c_str(), gradient, plan.forward.device);
    return gradient;
  };
  EachInput<void*> wanted;
  if (args.wanted.msa) wanted.msa = check("msa", gradients.msa, plan.msa_shape);
  const auto weights = weights_of(args.forward);
  for (std::size_t k = 0; k < weights.size(); ++k) {
    if (args.wanted.weights[k] && weights[k].tensor)
      wanted.weights[k] = check(weights[k].name, gradients.weights[k], weights[k].tensor->shape);
  }
  return wanted;
}

}  // namespace

void run(const Plan& plan, const Args& args, void* result, void* kept, const Resources& resources) {
  if (plan.shape.count() == 0) return;
  check_resources(plan.device, plan.workspace_bytes, {"msa", args.msa}, resources);
  check_output("result", result, plan.shape.count());
  check_aligned("result", result, plan.device);
  kept = checked(plan, kept);
  Arena arena(resources.workspace);
  Call call = lay_out(arena, plan, args, kept);
  call.problem.result = result;
  run_where_it_lives(call, args, resources);
}

void run(const BackwardPlan& plan, const BackwardArgs& args, const void* kept,
         const EachInput<void*>& gradients, const Resources& resources) {
  check_resources(plan.forward.device, plan.workspace_bytes, {"msa", args.forward.msa}, resources);
  const EachInput<void*> wanted = checked(plan, args, gradients);
  Arena arena(resources.workspace);
  BackwardCall call = lay_out(arena, plan, args, wanted.msa);
  call.kept = checked(plan.forward, kept);
  call.gradients = wanted;
  run_where_it_lives(call, args.forward, resources);
}

}  // namespace scifuse::opm
