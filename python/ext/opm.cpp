#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>

#include "arrays.h"

namespace scifuse::python {
namespace {

using Span = std::optional<std::pair<int64_t, int64_t>>;

std::optional<opm::Range> range_of(const Span& span) {
  if (!span) return {};
  return opm::Range{span->first, span->second};
}

// `w` holds the weights in the order of opm::Weights.
nb::object outer_product_mean(const nb::tuple& adapter, nb::handle msa, nb::handle mask,
                              const nb::tuple& w, std::string_view convention, double norm_eps,
                              double count_eps, std::optional<std::string_view> autocast,
                              bool allow_tf32, const Span& rows, const Span& columns) {
  Viewer view;
  const opm::Args args{
      .msa = view("msa", msa),
      .mask = view.optional("mask", mask),
      .weights = {view("norm_weight", w[0]), view.optional("norm_bias", w[1]),
                  view("a_weight", w[2]), view.optional("a_bias", w[3]), view("b_weight", w[4]),
                  view.optional("b_bias", w[5]), view("out_weight", w[6]),
                  view.optional("out_bias", w[7])},
      .convention = opm::convention_named(convention),
      .norm_eps = norm_eps,
      .count_eps = count_eps,
      .autocast = autocast ? std::optional(dtype_named(*autocast)) : std::nullopt,
      .allow_tf32 = allow_tf32,
      .rows = range_of(rows),
      .columns = range_of(columns),
  };
  const Host host(adapter, msa, args.msa.device);
  const opm::Plan plan = opm::plan(args, host.properties(), preferences().opm);
  const auto result = host.allocate(plan.shape, plan.dtype);
  host.run(plan.workspace_bytes,
           [&](const Resources& resources) { opm::run(plan, args, result.data, resources); });
  return result.array;
}

}  // namespace

void bind_opm(nb::module_& module) {
  const auto any = nb::arg().none();
  const nb::arg value;
  module.def("outer_product_mean", &outer_product_mean, value, any, any, value, value, value, value,
             any, value, any, any);
  module.def("check_convention", [](std::string_view name) { opm::convention_named(name); });
}

}  // namespace scifuse::python
