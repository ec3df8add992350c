// Loops of C++ calls on arrays that speed.py owns. Each call plans anew, as one from PyTorch does.
#include <cstdio>

#include "../../examples/cpp/volatility.h"
#include "scifuse/opm.h"

namespace {

using namespace scifuse;

// A contiguous array.
struct View {
  void* data;
  int64_t dtype, cuda_index, rank, size[4];

  operator Tensor() const {
    Shape shape;
    for (int axis = 0; axis < rank; ++axis) shape = shape.followed_by({size[axis]});
    return Tensor::contiguous(data, static_cast<DType>(dtype), shape,
                              {static_cast<int>(cuda_index)});
  }
  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

template <class Args, class Run>
int repeat(int calls, const Args& args, const View& workspace, Run run) try {
  for (int call = 0; call < calls; ++call) {
    const auto planned = plan(args, properties_of(Tensor(workspace).device));
    if (planned.workspace_bytes > static_cast<std::size_t>(workspace.size[0]))
      throw std::bad_alloc();
    run(planned, Resources{workspace.data});
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

opm::Args opm_args(const View* in) {
  return {in[0], in[1], {in[2], in[3], in[4], in[5], in[6], in[7], in[8], in[9]}};
}

smc::LinearGaussianArgs linear_gaussian(const View* in) {
  return {.A = in[0],
          .C = in[1],
          .Q = {in[2]},
          .R = {in[3]},
          .initial_mean = in[4],
          .initial_cov = in[5]};
}

int series(int calls, const smc::ModelArgs& model, const View& y, const View* out,
           const View& workspace) {
  const smc::FilterArgs args{.model = model,
                             .observations = y,
                             .num_particles = out[1].size[1],
                             .ess_threshold = 1,
                             .keep = smc::Keep::likelihood};
  return repeat(calls, args, workspace, [&](const auto& plan, const Resources& resources) {
    smc::run(
        plan, args,
        {out[0].data, out[1].data, out[2].as<double>(), out[3].as<double>(), out[4].as<int64_t>()},
        resources, 0, y.size[1]);
  });
}

}  // namespace

extern "C" {

SCIFUSE_API int pairs(int calls, const View* in, const View* out, const View* workspace) {
  const opm::Args args = opm_args(in);
  return repeat(calls, args, *workspace, [&](const auto& plan, const Resources& resources) {
    opm::run(plan, args, out[0].data, nullptr, resources);
  });
}

SCIFUSE_API int pairs_and_gradients(int calls, const View* in, const View* out,
                                    const View* workspace) {
  opm::BackwardArgs args{opm_args(in), in[10], {true}};
  args.wanted.weights.fill(true);
  opm::EachInput<void*> gradients{out[1].data};
  for (int k = 0; k < 8; ++k) gradients.weights[k] = out[2 + k].data;
  int failed = 0;
  for (int call = 0; call < calls && !failed; ++call) {
    failed = pairs(1, in, out, workspace) ||
             repeat(1, args, *workspace, [&](const auto& plan, const Resources& resources) {
               opm::run(plan, args, nullptr, gradients, resources);
             });
  }
  return failed;
}

SCIFUSE_API int step(int calls, const View* in, const View* out, const View* workspace) {
  const smc::StepArgs args{.model = linear_gaussian(in),
                           .particles = in[6],
                           .log_weights = in[7],
                           .observation = in[8],
                           .random = {.time = 1}};
  return repeat(calls, args, *workspace, [&](const auto& plan, const Resources& resources) {
    smc::run(plan, args, {out[0].data, out[1].data, out[2].as<double>()}, resources);
  });
}

SCIFUSE_API int linear_series(int calls, const View* in, const View* out, const View* workspace) {
  return series(calls, linear_gaussian(in), in[6], out, *workspace);
}

SCIFUSE_API int volatility_series(int calls, const View* in, const View* out,
                                  const View* workspace) {
  return series(calls, smc::model_args(Volatility{-1, 0.97, 0.2}), in[0], out, *workspace);
}
}
