#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include "opm/fused_gradients.h"
#include "opm/validate.h"
#include "xla.h"

namespace scifuse::python {
namespace {

using Span = std::optional<std::pair<int64_t, int64_t>>;

// The convention, both epsilons, the autocast type, whether TF32 and int8 are allowed, and the
// preferred path or -1.
using Options =
    std::tuple<std::string_view, double, double, std::optional<std::string_view>, bool, bool, int>;

std::optional<opm::Range> range_of(const Span& span) {
  if (!span) return {};
  return opm::Range{span->first, span->second};
}

// What both passes are given. `arrays` is the alignment, the mask, and the weights in the order of
// opm::Weights. `kept` is bytes, or None.
template <class Caller>
struct Given {
  typename Caller::Viewer view;
  opm::Args args;
  std::optional<opm::Path> prefer;
  void* kept = nullptr;

  Given(const typename Caller::Tuple& arrays, const Options& options,
        typename Caller::Value kept_array, const Span& rows, const Span& columns) {
    const auto& [convention, norm_eps, count_eps, autocast, allow_tf32, allow_int8, path] = options;
    args = {
        .msa = view("msa", arrays[0]),
        .mask = view.optional("mask", arrays[1]),
        .weights = {view("norm_weight", arrays[2]), view.optional("norm_bias", arrays[3]),
                    view("a_weight", arrays[4]), view.optional("a_bias", arrays[5]),
                    view("b_weight", arrays[6]), view.optional("b_bias", arrays[7]),
                    view("out_weight", arrays[8]), view.optional("out_bias", arrays[9])},
        .convention = opm::convention_named(convention),
        .norm_eps = norm_eps,
        .count_eps = count_eps,
        .autocast = autocast ? std::optional(dtype_named(*autocast)) : std::nullopt,
        .allow_tf32 = allow_tf32,
        .rows = range_of(rows),
        .columns = range_of(columns),
        .allow_int8 = allow_int8,
    };
    if (path >= 0) prefer = static_cast<opm::Path>(path);
    if (const auto bytes = view.optional("kept", kept_array)) {
      kept = const_cast<void*>(bytes->data);
      args.keep_bytes = bytes->shape.count();
    }
  }
};

template <class Caller, class Tuple = typename Caller::Tuple, class Value = typename Caller::Value>
auto outer_product_mean(const Value& library, const Tuple& arrays, const Options& options,
                        Value residual, bool in_place, Value kept, const Span& rows,
                        const Span& columns) {
  Given<Caller> given(arrays, options, kept, rows, columns);
  opm::Args& args = given.args;
  args.residual = given.view.optional("residual", residual);
  const typename Caller::Host host(library, arrays[0], args.msa.device);
  const opm::Plan plan = opm::plan(args, host.properties(), given.prefer);
  const auto result = in_place && args.residual
                          ? typename Caller::Host::Output{Caller::same(residual),
                                                          const_cast<void*>(args.residual->data)}
                          : host.allocate(plan.shape, plan.dtype);
  host.run(plan.workspace_bytes, [&](const Resources& resources) {
    opm::run(plan, args, result.data, given.kept, resources);
  });
  return result.array;
}

// Returns the wanted gradients only. `wanted` is for the alignment and then each weight.
template <class Caller, class Tuple = typename Caller::Tuple, class Value = typename Caller::Value>
auto outer_product_mean_backward(const Value& library, const Tuple& arrays, const Options& options,
                                 Value gradient, const std::array<bool, 9>& wanted, Value kept,
                                 const Span& rows, const Span& columns) {
  Given<Caller> given(arrays, options, kept, rows, columns);
  opm::BackwardArgs args{given.args, given.view("gradient", gradient), {wanted[0]}};
  std::copy(wanted.begin() + 1, wanted.end(), args.wanted.weights.begin());
  const typename Caller::Host host(library, arrays[0], args.forward.msa.device);
  const opm::BackwardPlan plan = opm::plan(args, host.properties(), given.prefer);

  typename Caller::List found;
  const auto allocate = [&](const Shape& shape, DType dtype) {
    const auto output = host.allocate(shape, dtype);
    found.append(output.array);
    return output.data;
  };
  opm::EachInput<void*> gradients;
  if (args.wanted.msa) gradients.msa = allocate(plan.msa_shape, args.forward.msa.dtype);
  const auto weights = opm::weights_of(args.forward);
  for (std::size_t k = 0; k < weights.size(); ++k) {
    if (args.wanted.weights[k])
      gradients.weights[k] = allocate(weights[k].tensor->shape, weights[k].tensor->dtype);
  }
  host.run(plan.workspace_bytes, [&](const Resources& resources) {
    opm::run(plan, args, given.kept, gradients, resources);
  });
  return found;
}

std::size_t bytes_to_keep(const nb::tuple& arrays, const Options& options, int64_t most) {
  Given<Python> given(arrays, options, nb::none(), {}, {});
  given.args.keep_bytes = most;
  return opm::plan(given.args, properties_of(given.args.msa.device), given.prefer).kept_bytes;
}

int fused_depth(int gpu, std::string_view products, int64_t hidden, int64_t pair_channels) {
  if (gpu >= cuda_device_count()) return 0;
  return opm::fused_depth(properties_of({gpu}), dtype_named(products), hidden, pair_channels,
                          preferences().opm);
}

}  // namespace

void bind_opm(nb::module_& module) {
  const auto any = nb::arg().none();
  const nb::arg value;
  const auto absent = nb::arg().none() = nb::none();
  module.def("outer_product_mean", &outer_product_mean<Python>, value, value, value, any, value,
             any, absent, absent);
  module.def("outer_product_mean_backward", &outer_product_mean_backward<Python>, value, value,
             value, value, value, any, absent, absent);
  bind_handler<&outer_product_mean<Xla>>(module, "outer_product_mean");
  bind_handler<&outer_product_mean_backward<Xla>>(module, "outer_product_mean_backward");
  module.def("opm_bytes_to_keep", &bytes_to_keep);
  module.def("opm_fused_depth", &fused_depth);
  module.def("check_convention", [](std::string_view name) { opm::convention_named(name); });
  module.def("preferred_opm_path",
             [] { return preferences().opm ? static_cast<int>(*preferences().opm) : -1; });
}

}  // namespace scifuse::python
