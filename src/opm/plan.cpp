// Chooses the path and the size of its blocks.
#include "opm/layout.h"
#include "opm/validate.h"

namespace scifuse::opm {
namespace {

// Larger blocks give the products better shapes and need fewer launches, but leave the cache.
constexpr int64_t kGpuBlockBytes = int64_t{48} << 20;
constexpr int64_t kCpuBlockBytes = int64_t{2} << 20;
constexpr int64_t kCpuFoldBytes = int64_t{256} << 10;
constexpr int64_t kBlockColumns = 256;
// The fused kernel does more work than the shallow one past this depth, but on faster instructions.
constexpr int kFusedFromDepth = 8;
constexpr int kMostShallowDepth = 64;
// A CPU thread is worth waking for about this many multiply-adds.
constexpr double kWorkPerThread = 1e6;

// As few pieces of at most `most` as cover `size`, and as equal as `multiple` allows.
int64_t even_piece(int64_t size, int64_t most, int64_t multiple = 1) {
  return round_up(ceil_div(size, ceil_div(size, larger<int64_t>(most, 1))), multiple);
}

Path choose_path(const Plan& plan, const Problem& p, std::optional<Path> prefer) {
  const bool cuda = on_cuda(plan);
  const bool can_fold = !cuda || p.hidden <= kHidden;
  const bool can_fuse = plan.device.compute_capability == 90 && size_of(plan.dtype) == 2 &&
                        p.hidden <= kHidden && p.pair_channels <= kTileChannels &&
                        p.pair_channels % 8 == 0;
  if (prefer == Path::general || (prefer == Path::shallow && can_fold) ||
      (prefer == Path::fused && can_fuse)) {
    return *prefer;
  }
  if (can_fuse) return p.depth >= kFusedFromDepth ? Path::fused : Path::shallow;
  // Multiply-adds a pair.
  const int64_t folded = int64_t{p.depth} * (cuda ? kHidden : p.hidden) * p.pair_channels;
  const int64_t plain = int64_t{p.hidden} * p.hidden * (p.depth + p.pair_channels);
  return can_fold && folded < plain && p.depth <= kMostShallowDepth ? Path::shallow : Path::general;
}

Block choose_block(const Plan& plan, const Problem& p, int64_t items) {
  const Types types(plan);
  const bool cuda = on_cuda(plan);
  const int64_t rows = p.side[0].count, columns = p.side[1].count, H = p.padded_hidden;
  const int64_t operand = size_of(types.operand), accumulator = size_of(types.accumulator);
  const int64_t folded_residue = p.depth * H * p.pair_channels * operand;
  const int64_t projections = (rows + columns + 64) * p.padded_depth * (H * operand + accumulator);
  const auto items_within = [&](int64_t bytes, int64_t item_bytes) {
    return even_piece(items, bytes / (item_bytes + projections));
  };

  if (plan.path == Path::fused) {
    // A round's tiles are counted in 32 bits.
    const int64_t tiles = ceil_div(rows, kTileRows) * ceil_div(columns, kTileColumns);
    return {items_within(int64_t{1} << 32, 4 * tiles), rows, columns};
  }
  if (plan.path == Path::shallow && cuda) {
    return {items_within(kGpuBlockBytes, columns * folded_residue), rows,
            even_piece(columns, kGpuBlockBytes / folded_residue)};
  }
  if (plan.path == Path::shallow) {
    return {items_within(kCpuBlockBytes, 0),
            even_piece(rows, smaller<int64_t>(kCpuFoldBytes / folded_residue, 8)), columns};
  }
  const int64_t pair =
      H * H * size_of(types.intermediate) + (p.padded_pair_channels + 1) * accumulator;
  const int64_t pairs = (cuda ? kGpuBlockBytes : kCpuBlockBytes) / pair, multiple = cuda ? 8 : 1;
  Block block;
  block.columns = even_piece(columns, smaller(kBlockColumns / (cuda ? 1 : 2), pairs), multiple);
  block.rows = even_piece(rows, pairs / block.columns / multiple * multiple, multiple);
  block.items = cuda ? items_within(kGpuBlockBytes, block.rows * block.columns * pair)
                     : items_within(kCpuBlockBytes, 0);
  return block;
}

}  // namespace

Plan plan(const Args& args, const DeviceProperties& device, std::optional<Path> prefer) {
  const Shape batch = validate(args);
  Plan plan{.device = device, .dtype = args.autocast.value_or(args.msa.dtype)};
  const Problem p = sizes_of(plan, args);
  plan.shape = batch.followed_by({p.side[0].count, p.side[1].count, p.pair_channels});
  const double pairs = static_cast<double>(batch.count()) * p.side[0].count * p.side[1].count;
  if (pairs == 0) return plan;
  if (pairs * p.pair_channels > 0x1p48) {
    fail<ValueError>("msa gives a result of shape ", plan.shape,
                     "; expected at most 2^48 elements");
  }

  const double cells = static_cast<double>(batch.count()) * p.depth * p.side[0].count;
  const double work = p.hidden * (pairs * (p.depth * 32.0 + p.pair_channels) + cells * p.channels);
  plan.device.threads =
      static_cast<int>(std::clamp<double>(work / kWorkPerThread, 1, device.threads));
  plan.path = choose_path(plan, p, prefer);
  plan.block = choose_block(plan, sizes_of(plan, args), batch.count());
  Arena arena;
  lay_out(arena, plan, args);
  plan.workspace_bytes = arena.bytes();
  return plan;
}

}  // namespace scifuse::opm
