#include "opm/setup.h"

#include <utility>

#include "opm/validate.h"

namespace scifuse::opm {
namespace {

// Each weight is described by three axes, so that W's two hidden axes are padded separately.
PackJob pack_job(const Problem& p, std::size_t index, const Tensor& from,
                 OutWeightForm::Layout layout) {
  const int c = p.channels, H = p.hidden, c_z = p.pair_channels, H_padded = p.padded_hidden;
  const int64_t outer = from.stride[0], inner = from.stride[from.shape.rank - 1];
  const auto vector = [&](int size, int padded) {
    return PackJob{.stride = {0, 0, inner}, .size = {1, 1, size}, .padded = {1, 1, padded}};
  };
  switch (index) {
    case kNormWeight:
    case kNormBias:
      return vector(c, p.padded_channels);
    case kAWeight:
    case kBWeight:
      return {.stride = {0, outer, inner},
              .size = {1, H, c},
              .padded = {1, H_padded, p.padded_channels}};
    case kABias:
    case kBBias:
      return vector(H, H_padded);
    case kOutBias:
      return vector(c_z, p.padded_pair_channels);
    default:
      if (layout == OutWeightForm::tiled) {
        return {.stride = {inner, H * inner, outer},
                .size = {H, H, c_z},
                .padded = {H_padded, H_padded, p.padded_pair_channels},
                .tiled = true};
      }
      if (layout == OutWeightForm::transposed)
        return {.stride = {H * inner, inner, outer}, .size = {H, H, c_z}, .padded = {H, H, c_z}};
      return {.stride = {outer, H * inner, inner},
              .size = {c_z, H, H},
              .padded = {p.padded_pair_channels, H_padded, H_padded}};
  }
}

// Whether the kernels can read the weight where it is.
bool is_clean(const PackJob& job) {
  int64_t step = 1;
  for (int axis = 2; axis >= 0; step *= job.size[axis--]) {
    if (job.size[axis] != job.padded[axis]) return false;
    if (job.size[axis] > 1 && job.stride[axis] != step) return false;
  }
  return !job.tiled && job.from_type == job.to_type && is_aligned(job.from, 16);
}

void lay_out_weights(Arena& arena, Setup& setup, const Args& args, OutWeightForm out_weight) {
  const auto given = weights_of(args);
  CleanWeights& w = setup.problem.weights;
  const std::array places{&w.norm_weight, &w.norm_bias, &w.weight[0],  &w.bias[0],
                          &w.weight[1],   &w.bias[1],   &w.out_weight, &w.out_bias};
  for (std::size_t k = 0; k < places.size(); ++k) {
    const Tensor* from = given[k].tensor;
    if (!from) continue;
    PackJob& job = setup.pack.job[k];
    job = pack_job(setup.problem, k, *from, out_weight.layout);
    job.from = from->data;
    job.from_type = from->dtype;
    job.to_type = k == kOutWeight ? out_weight.type : setup.types.operand;
    *places[k] = place_weight(arena, job);
  }
}

}  // namespace

Types::Types(const Plan& plan)
    : accumulator(plan.product_dtype == DType::float64 ? DType::float64 : DType::float32) {
  operand = plan.device.is_cuda() ? plan.product_dtype : accumulator;
  // A raw sum over the depth overflows float16. TF32 has its precision, and float32's range.
  outer = operand == DType::float16 ? DType::float32 : operand;
}

Problem sizes_of(const Plan& plan, const Args& args, Path path) {
  Problem p{};
  p.depth = static_cast<int>(args.msa.shape.from_end(3));
  p.residues = static_cast<int>(args.msa.shape.from_end(2));
  p.channels = static_cast<int>(args.msa.shape.from_end(1));
  p.hidden = static_cast<int>(args.weights.a_weight.shape.size[0]);
  p.pair_channels = static_cast<int>(args.weights.out_weight.shape.size[0]);
  const bool cuda = plan.device.is_cuda();
  const int hidden_multiple = path == Path::general ? 8 : path == Path::fused ? 16 : kHidden;
  // cuBLASLt's fast kernels want every size to be a multiple of 8.
  const int depth_multiple = path == Path::general ? 8 : path == Path::fused ? kStageDepth : 1;
  p.padded_depth = round_up(p.depth, cuda ? depth_multiple : 1);
  p.padded_channels = round_up(p.channels, cuda ? 32 : 1);
  p.padded_hidden = round_up(p.hidden, cuda ? hidden_multiple : 1);
  p.padded_pair_channels = round_up(p.pair_channels, cuda ? 8 : 1);
  for (const int side : {0, 1}) {
    const Range range = (side == 0 ? args.rows : args.columns).value_or(Range{0, p.residues});
    p.side[side].first = static_cast<int>(range.begin);
    p.side[side].count = static_cast<int>(range.end - range.begin);
  }
  return p;
}

const void* place_weight(Arena& arena, PackJob& job) {
  // Room is always kept, so that a plan serves weights at any address.
  job.to = arena.take_bytes(int64_t{job.padded[0]} * job.padded[1] * job.padded[2] *
                            size_of(job.to_type));
  return is_clean(job) ? std::exchange(job.from, nullptr) : job.to;
}

Setup set_up(Arena& arena, const Plan& plan, const Args& args, const Problem& sizes,
             int64_t items_at_once, OutWeightForm out_weight, const Tensor* gradient,
             Strided* gradient_strides) {
  const Shape batch = batch_of(plan);
  Setup setup{plan, Types(plan), batch.count(), args.allow_tf32, sizes};
  Problem& p = setup.problem;
  Strided unused;
  p.batch = stride_batch(batch, batched_inputs(args, gradient),
                         std::array{&p.msa, &p.mask, gradient ? gradient_strides : &unused});
  p.items = static_cast<int>(items_at_once);
  p.msa_in_vectors = in_vectors(args.msa);
  p.msa_type = args.msa.dtype;
  p.mask_type = args.mask ? args.mask->dtype : DType::uint8;
  p.mask_bytes = size_of(p.mask_type);
  p.operand_type = p.term_type = setup.types.operand;
  p.result_type = plan.dtype;
  p.norm_eps = args.norm_eps;
  p.channel_share = 1.0 / p.channels;
  p.first_run_share = 1 / static_cast<float>(smaller(p.channels, 32));
  p.normalise = {args.convention, p.depth, args.count_eps};
  lay_out_weights(arena, setup, args, out_weight);
  if (!plan.device.is_cuda()) {
    setup.cells = PerThread::take(
        arena, plan,
        int64_t{kCellsPerTask} * (p.channels + p.hidden) * size_of(setup.types.accumulator));
  }
  return setup;
}

void take_side(Arena& arena, Setup& setup, Side which, int64_t group, int64_t element_bytes) {
  Problem& p = setup.problem;
  Projected& side = p.side[std::to_underlying(which)];
  side.group = static_cast<int>(group);
  side.padded = round_up(side.count, side.group);
  const int64_t rows = int64_t{p.items} * p.padded_depth;
  side.values = arena.take_bytes(rows * side.padded * p.padded_hidden * element_bytes);
  side.counts =
      arena.take_bytes(rows * ceil_div(side.padded, 16) * kTermsPitch * size_of(p.term_type));
}

void arrange(Problem& p, Side which, const Order& order) {
  Projected& side = p.side[std::to_underlying(which)];
  const std::array strides{&side.item_stride, &side.depth_stride, &side.group_stride,
                           &side.residue_stride, &side.hidden_stride};
  const std::array sizes{p.items, p.padded_depth, side.padded / side.group, side.group,
                         p.padded_hidden};
  int64_t step = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    *strides[static_cast<int>(*axis)] = step;
    step *= sizes[static_cast<int>(*axis)];
  }
}

bool in_vectors(const Tensor& tensor) {
  const int last = tensor.shape.rank - 1;
  bool whole =
      is_aligned(tensor.data, 16) && tensor.stride[last] == 1 && tensor.shape.size[last] % 8 == 0;
  for (int axis = 0; axis < last; ++axis)
    whole &= tensor.shape.size[axis] == 1 || tensor.stride[axis] * size_of(tensor.dtype) % 16 == 0;
  return whole;
}

}  // namespace scifuse::opm
