#include "opm/validate.h"

namespace scifuse::opm {
namespace {

constexpr int64_t kMaxCells = int64_t{1} << 32;

void check_floating(Named given) {
  if (is_floating(given.tensor.dtype)) return;
  fail<TypeError>(given.name, " has type ", given.tensor.dtype,
                  "; expected float16, bfloat16, float32 or float64");
}

void check_range(const char* name, const std::optional<Range>& range, int64_t residues) {
  if (!range || (0 <= range->begin && range->begin <= range->end && range->end <= residues)) return;
  fail<ValueError>(name, " is [", range->begin, ", ", range->end, "); expected a range within [0, ",
                   residues, ")");
}

void check_epsilon(const char* name, double value) {
  if (value >= 0 && std::isfinite(value)) return;
  fail<ValueError>(name, " is ", value, "; expected a finite number, at least 0");
}

void check_types(const Args& args) {
  const Named msa{"msa", args.msa};
  check_floating(msa);
  if (args.mask) check_same_device({"mask", *args.mask}, msa);
  for (const Batched& weight : weights_of(args)) {
    if (!weight.tensor) continue;
    check_same_device({weight.name, *weight.tensor}, msa);
    check_floating({weight.name, *weight.tensor});
    if (!args.autocast) check_same_dtype({weight.name, *weight.tensor}, msa);
  }
  if (args.allow_int8 && size_of(product_type(args)) != 2) {
    fail<TypeError>("precision is int8, but msa has type ", args.msa.dtype,
                    "; expected float16 or bfloat16, or autocast");
  }
  if (!args.autocast) return;
  if (*args.autocast != DType::float16 && *args.autocast != DType::bfloat16) {
    fail<TypeError>("autocast is ", *args.autocast, "; expected float16 or bfloat16");
  }
  if (args.msa.dtype != *args.autocast && args.msa.dtype != DType::float32) {
    fail<TypeError>("msa has type ", args.msa.dtype, "; expected float32 or ", *args.autocast,
                    " under autocast");
  }
}

void check_weight_shapes(const Weights& w, int64_t c) {
  check_rank({"a_weight", w.a_weight}, 2, "[H, c]");
  check_rank({"out_weight", w.out_weight}, 2, "[c_z, H * H]");
  const int64_t H = w.a_weight.shape.from_end(2), c_z = w.out_weight.shape.from_end(2);
  check_size("a_weight", "rows", H, kMaxHidden);
  check_size("out_weight", "rows", c_z, kMaxChannels);
  check_shape({"norm_weight", w.norm_weight}, {c}, "[c] for msa [..., S, N, c]");
  if (w.norm_bias) check_shape({"norm_bias", *w.norm_bias}, {c}, "[c]");
  check_shape({"a_weight", w.a_weight}, {H, c}, "[H, c]");
  if (w.a_bias) check_shape({"a_bias", *w.a_bias}, {H}, "[H]");
  check_shape({"b_weight", w.b_weight}, {H, c}, "[H, c]");
  if (w.b_bias) check_shape({"b_bias", *w.b_bias}, {H}, "[H]");
  check_shape({"out_weight", w.out_weight}, {c_z, H * H}, "[c_z, H * H]");
  if (w.out_bias) check_shape({"out_bias", *w.out_bias}, {c_z}, "[c_z]");
}

void check_like_result(Named given, const Args& args, const Shape& result) {
  check_same_device(given, {"msa", args.msa});
  check_shape(given, result, "[..., N, N, c_z]");
  const DType type = product_type(args), found = given.tensor.dtype;
  if (found == type || (size_of(type) == 2 && found == DType::float32)) return;
  fail<TypeError>(given.name, " has type ", found, "; expected ", type,
                  size_of(type) == 2 ? " or float32" : "");
}

void check_dense(Named given) {
  const Tensor& tensor = given.tensor;
  const Tensor dense = Tensor::contiguous(nullptr, tensor.dtype, tensor.shape);
  bool fits = !tensor.device.is_cuda() || is_aligned(tensor.data, 16);
  for (int axis = 0; axis < tensor.shape.rank; ++axis)
    fits &= tensor.shape.size[axis] == 1 || tensor.stride[axis] == dense.stride[axis];
  if (fits || tensor.shape.count() == 0) return;
  fail<ValueError>(given.name, " is strided or unaligned; expected a contiguous array");
}

}  // namespace

Convention convention_named(std::string_view name) {
  return choice<Convention>(
      "convention", name,
      std::array{"per_residue", "alphafold", "boltz", "esmfold", "rosettafold"});
}

std::array<Batched, 3> batched_inputs(const Args& args, const Tensor* gradient) {
  return {{{"msa", &args.msa, 3}, {"mask", pointer_to(args.mask), 2}, {"gradient", gradient, 3}}};
}

std::array<Batched, 8> weights_of(const Args& args) {
  const Weights& w = args.weights;
  return {{{"norm_weight", &w.norm_weight, 1},
           {"norm_bias", pointer_to(w.norm_bias), 1},
           {"a_weight", &w.a_weight, 2},
           {"a_bias", pointer_to(w.a_bias), 1},
           {"b_weight", &w.b_weight, 2},
           {"b_bias", pointer_to(w.b_bias), 1},
           {"out_weight", &w.out_weight, 2},
           {"out_bias", pointer_to(w.out_bias), 1}}};
}

Shape validate(const Args& args) {
  check_types(args);
  check_rank({"msa", args.msa}, 3, "[..., S, N, c]");
  const Shape& shape = args.msa.shape;
  const int64_t S = shape.from_end(3), N = shape.from_end(2), c = shape.from_end(1);
  check_size("msa", "rows", S, kMaxDepth);
  check_size("msa", "residues", N, kMaxResidues);
  check_size("msa", "cells", S * N, kMaxCells);
  check_size("msa", "channels", c, kMaxChannels);
  if (args.mask)
    check_own_shape({"mask", *args.mask}, {S, N}, "[..., S, N] for msa [..., S, N, c]");
  check_weight_shapes(args.weights, c);
  check_range("rows", args.rows, N);
  check_range("columns", args.columns, N);
  check_epsilon("norm_eps", args.norm_eps);
  check_epsilon("count_eps", args.count_eps);
  if (args.keep_bytes < 0)
    fail<ValueError>("keep_bytes is ", args.keep_bytes, "; expected at least 0");

  const Range rows = args.rows.value_or(Range{0, N}), columns = args.columns.value_or(Range{0, N});
  const Shape result = broadcast_batch(batched_inputs(args))
                           .followed_by({rows.end - rows.begin, columns.end - columns.begin,
                                         args.weights.out_weight.shape.size[0]});
  double elements = 1;
  for (int axis = 0; axis < result.rank; ++axis) elements *= static_cast<double>(result.size[axis]);
  if (elements > 0x1p48)
    fail<ValueError>("msa gives a result of shape ", result, "; expected at most 2^48 elements");
  if (args.residual) {
    check_like_result({"residual", *args.residual}, args, result);
    check_dense({"residual", *args.residual});
  }
  return result;
}

void validate(const BackwardArgs& args, const Shape& result) {
  check_like_result({"gradient", args.gradient}, args.forward, result);
  broadcast_batch(batched_inputs(args.forward, &args.gradient));
  if (args.forward.allow_int8)
    fail<ValueError>("precision is int8, which has no gradients; expected full precision");
  const auto weights = weights_of(args.forward);
  for (std::size_t k = 0; k < weights.size(); ++k) {
    if (args.wanted.weights[k] && !weights[k].tensor)
      fail<ValueError>(weights[k].name, " is absent, but its gradient is wanted");
  }
}

}  // namespace scifuse::opm
