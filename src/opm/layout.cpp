#include "opm/layout.h"

#include "opm/validate.h"

namespace scifuse::opm {
namespace {

// Each weight is described by three axes, so that W's two hidden axes are padded separately.
PackJobs pack_jobs(const Plan& plan, const Args& args, const Problem& p, const Types& types) {
  const auto weights = weights_of(args);
  const int c = p.channels, H = p.hidden, c_z = p.pair_channels;
  const int c_padded = p.padded_channels, H_padded = p.padded_hidden;
  PackJobs jobs{};
  for (std::size_t k = 0; k < weights.size(); ++k) {
    const Tensor* from = weights[k].tensor;
    if (!from) continue;
    const int64_t outer = from->stride[0], inner = from->stride[from->shape.rank - 1];
    PackJob& job = jobs.job[k];
    const auto vector = [&](int size, int padded) {
      return PackJob{.stride = {0, 0, inner}, .size = {1, 1, size}, .padded = {1, 1, padded}};
    };
    if (k < 2) {
      job = vector(c, c_padded);
    } else if (k == 2 || k == 4) {
      job = {.stride = {0, outer, inner}, .size = {1, H, c}, .padded = {1, H_padded, c_padded}};
    } else if (k == 3 || k == 5) {
      job = vector(H, H_padded);
    } else if (k == 7) {
      job = vector(c_z, p.padded_pair_channels);
    } else if (plan.path == Path::shallow && !on_cuda(plan)) {
      job = {.stride = {H * inner, inner, outer}, .size = {H, H, c_z}, .padded = {H, H, c_z}};
    } else {
      job = {.stride = {outer, H * inner, inner},
             .size = {c_z, H, H},
             .padded = {p.padded_pair_channels, H_padded, H_padded}};
    }
    job.from = from->data;
    job.from_type = from->dtype;
    job.to_type = k == 6 ? types.intermediate : types.operand;
  }
  return jobs;
}

// Whether the kernels can read the weight where it is.
bool is_clean(const PackJob& job) {
  int64_t step = 1;
  for (int axis = 2; axis >= 0; step *= job.size[axis--]) {
    if (job.size[axis] != job.padded[axis]) return false;
    if (job.size[axis] > 1 && job.stride[axis] != step) return false;
  }
  return job.from_type == job.to_type && is_aligned(job.from, 16);
}

void lay_out_weights(Arena& arena, Call& call, const Args& args) {
  call.pack = pack_jobs(call.plan, args, call.problem, call.types);
  CleanWeights& w = call.problem.weights;
  const std::array places{&w.norm_weight, &w.norm_bias, &w.weight[0],  &w.bias[0],
                          &w.weight[1],   &w.bias[1],   &w.out_weight, &w.out_bias};
  for (std::size_t k = 0; k < places.size(); ++k) {
    PackJob& job = call.pack.job[k];
    // Room is always kept, so that a plan serves weights at any address.
    job.to = arena.take_bytes(int64_t{job.padded[0]} * job.padded[1] * job.padded[2] *
                              size_of(job.to_type));
    const bool packed = job.from && !is_clean(job);
    *places[k] = packed ? job.to : job.from;
    if (!packed) job.from = nullptr;
  }
}

void lay_out_side(Arena& arena, Call& call, Side which) {
  const Plan& plan = call.plan;
  const Problem& p = call.problem;
  Projected& side = call.problem.side[static_cast<int>(which)];
  const bool is_a = which == Side::a;
  const int64_t H = p.padded_hidden, S = p.padded_depth;
  const auto columns = static_cast<int>(plan.block.columns);
  int64_t width = H;

  side.padded = side.count;
  side.hidden_stride = 1;
  if (plan.path == Path::fused) {
    side.padded = round_up(side.count, is_a ? kClusterTiles * kTileRows : kTileColumns);
  } else if (plan.path == Path::shallow && on_cuda(plan)) {
    side.padded = is_a ? side.count : columns;
    if (!is_a) width = H * p.pair_channels;
  } else if (plan.path == Path::general) {
    side.padded = round_up(side.count, is_a ? (on_cuda(plan) ? 8 : 1) : columns);
  }
  side.group = side.padded;
  side.item_stride = S * side.padded * width;
  side.depth_stride = side.padded * width;
  side.residue_stride = width;
  if (plan.path == Path::shallow && !on_cuda(plan)) {  // [residue, s, h]
    side.depth_stride = H;
    side.residue_stride = S * H;
  } else if (plan.path == Path::general && !is_a) {  // [s, block, k, residue in the block]
    side.group = columns;
    side.group_stride = H * columns;
    side.hidden_stride = columns;
    side.residue_stride = 1;
  }
  side.values = arena.take_bytes(plan.block.items * side.item_stride * size_of(call.types.operand));
  side.counts = arena.take_bytes(plan.block.items * S * round_up(side.padded, 16) *
                                 size_of(call.types.accumulator));
}

Scratch take_scratch(Arena& arena, const Call& call) {
  const Problem& p = call.problem;
  const Block& block = call.plan.block;
  const bool cuda = on_cuda(call.plan);
  const int64_t rows = (cuda ? block.items : 1) * block.rows, H = p.padded_hidden;
  const int64_t accumulator = size_of(call.types.accumulator);
  const bool folded = call.plan.path == Path::shallow;
  const int64_t per_row = folded ? p.depth * H * p.pair_channels : block.columns * H * H;
  return {
      arena.take_bytes(rows * per_row * size_of(call.types.intermediate)),
      arena.take_bytes((folded ? 1 : rows) * block.columns * p.padded_pair_channels * accumulator),
      arena.take_bytes(rows * block.columns * accumulator),
      arena.take_bytes(cuda ? 0 : kCellsPerTask * (p.channels + H) * accumulator),
  };
}

}  // namespace

Types::Types(const Plan& plan)
    : accumulator(plan.dtype == DType::float64 ? DType::float64 : DType::float32) {
  operand = on_cuda(plan) ? plan.dtype : accumulator;
  // A raw sum over the depth overflows float16. TF32 has its precision, and float32's range.
  const bool widen = plan.path == Path::general && operand == DType::float16;
  intermediate = widen ? DType::float32 : operand;
}

Scratch Call::scratch(int thread) const {
  const auto mine = [&](void* first) {
    return static_cast<std::byte*>(first) + thread * scratch_pitch;
  };
  return {mine(first_scratch.intermediate), mine(first_scratch.products),
          mine(first_scratch.counts), mine(first_scratch.cells)};
}

Problem sizes_of(const Plan& plan, const Args& args) {
  Problem p{};
  p.depth = static_cast<int>(args.msa.shape.from_end(3));
  p.channels = static_cast<int>(args.msa.shape.from_end(1));
  p.hidden = static_cast<int>(args.weights.a_weight.shape.size[0]);
  p.pair_channels = static_cast<int>(args.weights.out_weight.shape.size[0]);
  const bool cuda = on_cuda(plan);
  p.padded_depth = round_up(p.depth, plan.path == Path::fused ? kStageDepth : 1);
  p.padded_channels = round_up(p.channels, cuda ? 64 : 1);
  p.padded_hidden = round_up(p.hidden, !cuda ? 1 : plan.path == Path::general ? 8 : kHidden);
  p.padded_pair_channels = round_up(p.pair_channels, cuda ? 8 : 1);
  const Range all{0, args.msa.shape.from_end(2)};
  for (const int side : {0, 1}) {
    const Range range = (side == 0 ? args.rows : args.columns).value_or(all);
    p.side[side].first = static_cast<int>(range.begin);
    p.side[side].count = static_cast<int>(range.end - range.begin);
  }
  p.result_columns = p.side[1].count;
  return p;
}

Call lay_out(Arena& arena, const Plan& plan, const Args& args) {
  Shape batch = plan.shape;
  batch.rank -= 3;
  Call call{.plan = plan,
            .types = Types(plan),
            .batch_items = batch.count(),
            .allow_tf32 = args.allow_tf32,
            .problem = sizes_of(plan, args)};
  Problem& p = call.problem;
  p.batch = stride_batch(batch, batched_inputs(args), std::array{&p.msa, &p.mask});
  p.msa_type = args.msa.dtype;
  p.mask_type = args.mask ? args.mask->dtype : DType::uint8;
  p.result_type = plan.dtype;
  p.norm_eps = args.norm_eps;
  p.channel_share = 1.0 / p.channels;
  p.first_slab_share = 1.0 / smaller(p.channels, 64);
  p.normalise = {args.convention, args.count_eps};

  lay_out_weights(arena, call, args);
  lay_out_side(arena, call, Side::a);
  lay_out_side(arena, call, Side::b);
  if (plan.path == Path::fused) {
    call.tiled_weight = arena.take<uint16_t>(int64_t{kTileChannels} * kHidden * kHidden);
  } else if (plan.path == Path::general || !on_cuda(plan)) {
    call.library_space = arena.take_bytes(on_cuda(plan) ? kLibraryBytes : 0);
    const int64_t before = arena.used();
    call.first_scratch = take_scratch(arena, call);
    call.scratch_pitch = arena.used() - before;
    arena.take_bytes((plan.device.threads - 1) * call.scratch_pitch);
  }
  return call;
}

}  // namespace scifuse::opm
