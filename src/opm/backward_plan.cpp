#include "opm/backward_plan.h"

#include "opm/backward.h"
#include "opm/validate.h"

namespace scifuse::opm {
namespace {

int fused_depth(const Plan& forward, const Problem& p, std::optional<Path> prefer) {
  if (forward.shape.count() == 0) return 0;
  return opm::fused_depth(forward.device, forward.product_dtype, p.hidden, p.pair_channels, prefer);
}

bool can_fuse(const Plan& forward, const Problem& p, std::optional<Path> prefer) {
  // The scaled gradient is held whole, and few channels are padded to many.
  const int64_t scaled = int64_t{p.side[0].count} * p.side[1].count * gradient_tiles::kLong * 2;
  return p.depth <= fused_depth(forward, p, prefer) &&
         (scaled <= kGpuBackwardBytes || 2 * p.pair_channels >= gradient_tiles::kLong);
}

bool fuses_weight(const BackwardPlan& plan, const Problem& p, std::optional<Path> prefer) {
  const Plan& forward = plan.forward;
  // Its kernel pads the columns to whole lines, and has the same types and widths as the fused
  // path.
  const bool pays = prefer || 3 * round_up(p.side[1].count, kLine) <= 4 * p.side[1].count;
  return plan.path == Path::general && forward.kept_bytes == 0 && pays &&
         fused_depth(forward, p, prefer) > 0;
}

Path choose_path(const Plan& forward, const Problem& p, std::optional<Path> prefer) {
  if (forward.kept_bytes > 0) return Path::general;
  const bool fusable = can_fuse(forward, p, prefer);
  if (prefer) return prefer == Path::fused && !fusable ? Path::general : *prefer;

  // Multiply-adds a pair, counting what it takes to move the intermediates.
  const int bytes = size_of(Types(forward).operand), columns = larger(p.side[1].count, 1);
  const double per_element = bytes * (bytes == 2 ? 90.0 : 8.0), rows = larger(p.side[0].count, 1);
  const double S = p.depth, H = p.padded_hidden, c_z = p.padded_pair_channels,
               L = gradient_tiles::kLong;
  const double shallow = S * H * c_z * (2 + (6 * per_element + 3 * H) / rows);
  // Unless nearly all of its columns are padding, the fused kernel beats the library.
  if (fusable && columns > 8) {
    const double fused =
        H * H * 5 * L * round_up(columns, gradient_tiles::kInner) / round_up(columns, 8) +
        (L - S) * H * 12 * per_element / rows;
    return shallow < fused ? Path::shallow : Path::fused;
  }
  return shallow < H * H * (3 * S + 2 * c_z + 6 * per_element) ? Path::shallow : Path::general;
}

Block choose_block(const BackwardPlan& plan, const BackwardArgs& args, const Problem& p) {
  const Plan& forward = plan.forward;
  const Types types(forward);
  const bool cuda = forward.device.is_cuda();
  const int64_t multiple = cuda ? 8 : 1, H = p.padded_hidden, c_z = p.padded_pair_channels;
  const int64_t operand = size_of(types.operand), accumulator = size_of(types.accumulator);
  const int64_t rows = larger(p.side[0].count, 1), columns = larger(p.side[1].count, 1);
  const int64_t items = larger<int64_t>(batch_of(forward).count(), 1);
  const int64_t bytes =
      cuda ? larger(kGpuBackwardBytes, rows * columns * c_z * operand) : kCpuBackwardBytes;

  Block block{1, rows, round_up(columns, multiple)};
  int64_t block_bytes = 0;
  if (plan.path == Path::shallow) {
    const int64_t column = (rows + 8) * (c_z * operand + accumulator) +
                           p.depth * H * (c_z * operand + H * accumulator);
    if (!takes_single_row(plan, args, p))
      block.columns = even_piece(columns, bytes / column, multiple);
    block_bytes = block.columns * column;
  } else if (plan.path == Path::fused) {
    block.columns = round_up(columns, gradient_tiles::kInner);
    block_bytes = round_up(rows, multiple) * block.columns * c_z * operand;
  } else {
    const int64_t row = block.columns * (H * H + c_z) * size_of(types.outer);
    block.rows = even_piece(rows, bytes / row, is_kept_blocked(forward) ? kClusterRows : multiple);
    block_bytes = block.rows * row;
  }
  if (block.rows < rows || block.columns < columns) return block;
  const int64_t projections =
      int64_t{p.padded_depth} * (p.residues + 32) * H * 2 * (operand + accumulator);
  block.items = even_piece(items, bytes / (block_bytes + projections));
  return block;
}

}  // namespace

Problem sizes_for(const BackwardPlan& plan, const BackwardArgs& args) {
  Problem p = sizes_of(plan.forward, args.forward, Path::general);
  if (plan.path == Path::shallow) p.padded_depth = p.depth;
  if (plan.fuses_weight) p.padded_depth = round_up(p.depth, kStageDepth);
  if (plan.path == Path::fused) p.padded_depth = p.padded_pair_channels = gradient_tiles::kLong;
  return p;
}

bool is_kept_blocked(const Plan& plan) { return plan.kept_bytes > 0 && plan.path == Path::fused; }

bool takes_single_row(const BackwardPlan& plan, const BackwardArgs& args, const Problem& p) {
  const DType type = Types(plan.forward).operand;
  // Its kernel rounds the bias's factor to that type.
  if (type == DType::float16 && args.forward.convention == Convention::alphafold &&
      args.forward.count_eps < 2e-5)
    return false;
  return plan.path == Path::shallow && p.depth == 1 && size_of(type) == 2 &&
         args.gradient.dtype == type && p.padded_hidden == kHidden;
}

BackwardPlan plan(const BackwardArgs& args, const DeviceProperties& device,
                  std::optional<Path> prefer) {
  BackwardPlan plan{.forward = opm::plan(args.forward, device, prefer)};
  const Plan& forward = plan.forward;
  validate(args, forward.shape);
  const Problem p = sizes_of(forward, args.forward, Path::general);
  plan.msa_shape = batch_of(forward).followed_by({p.depth, p.residues, p.channels});
  plan.path = choose_path(forward, p, prefer);
  plan.fuses_weight = fuses_weight(plan, p, prefer);
  plan.block = choose_block(plan, args, sizes_for(plan, args));
  Arena arena;
  lay_out(arena, plan, args);
  plan.workspace_bytes = arena.bytes();
  return plan;
}

}  // namespace scifuse::opm
