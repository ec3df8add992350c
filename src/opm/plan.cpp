// Plans a forward pass: its blocks, what it keeps, and its workspace.
#include "opm/fused_gradients.h"
#include "opm/layout.h"
#include "opm/paths.h"
#include "opm/validate.h"

namespace scifuse::opm {
namespace {

// Larger blocks give the products better shapes and need fewer launches, but leave the cache.
constexpr int64_t kGpuBlockBytes = int64_t{52} << 20;
constexpr int64_t kCpuBlockBytes = int64_t{2} << 20;
constexpr int64_t kCpuFoldBytes = int64_t{256} << 10;
constexpr int64_t kGpuBlockColumns = 1024, kCpuBlockColumns = 128;
// Below this depth, quantising costs more than it saves. Above the next, 32-bit sums overflow.
constexpr int kLeastInt8Depth = 384, kMostInt8Depth = 1 << 17;
// A CPU thread is worth waking for about this many multiply-adds.
constexpr double kWorkPerThread = 1e6;
// OpenBLAS has buffers for only twice as many callers at once.
constexpr int kMostThreads = 64;

// Of at most `most` rows, the number that leaves the fewest of a GPU's multiprocessors idle, for a
// library whose tiles are 128 x 256.
int64_t rows_in_whole_waves(const Plan& plan, const Problem& p, int64_t most, int64_t columns) {
  constexpr int64_t kMultiple = 8, kTries = 8;
  const int64_t all = p.side[0].count, H = p.padded_hidden;
  if (most >= all) return all;
  const auto cost = [&](int64_t rows) {
    const int64_t tiles = ceil_div(rows * H, 128) * ceil_div(columns * H, 256);
    // A block's three launches take as long as a wave does at about this depth.
    return rows == 0 ? 0 : ceil_div(tiles, plan.device.multiprocessors) * (p.depth + 256) + 640;
  };
  const auto total = [&](int64_t rows) { return all / rows * cost(rows) + cost(all % rows); };
  const int64_t largest = larger(most / kMultiple, int64_t{1}) * kMultiple;
  int64_t best = largest;
  for (int64_t rows = largest; rows > larger<int64_t>(largest - kTries * kMultiple, 0);
       rows -= kMultiple) {
    if (total(rows) < total(best)) best = rows;
  }
  return smaller(best, all);
}

Block choose_block(const Plan& plan, const Problem& p, int64_t items) {
  const Types types(plan);
  const bool cuda = plan.device.is_cuda();
  const int64_t rows = p.side[0].count, columns = p.side[1].count, H = p.padded_hidden;
  const int64_t operand = size_of(types.operand), accumulator = size_of(types.accumulator);
  const int64_t folded_residue = p.depth * H * p.padded_pair_channels * operand;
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
  const int64_t pair = H * H * size_of(types.outer) + p.padded_pair_channels * accumulator;
  if (!cuda) {
    const int64_t pairs = kCpuBlockBytes / pair;
    const int64_t width = even_piece(columns, smaller(kCpuBlockColumns, pairs));
    // A short alignment is still cut for several threads, while its products stay tall enough.
    const int64_t shared =
        larger(ceil_div(rows * items * ceil_div(columns, width), 8), ceil_div(96, H));
    return {items_within(kCpuBlockBytes, 0), even_piece(rows, smaller(pairs / width, shared)),
            width};
  }
  const int64_t width =
      even_piece(columns, smaller(kGpuBlockColumns, kGpuBlockBytes / pair / 8), 8);
  const int64_t counts = smaller(rows * width * accumulator, kGpuBlockBytes / 2);
  const int64_t height =
      rows_in_whole_waves(plan, p, (kGpuBlockBytes - counts) / pair / width, width);
  return {height == rows ? items_within(kGpuBlockBytes, rows * width * pair + counts) : 1, height,
          width};
}

}  // namespace

Plan plan(const Args& args, const DeviceProperties& device, std::optional<Path> prefer) {
  Plan plan{.device = device, .product_dtype = product_type(args), .shape = validate(args)};
  plan.dtype = args.residual ? args.residual->dtype : plan.product_dtype;
  if (plan.shape.count() == 0) return plan;
  const int64_t pairs = plan.shape.count() / plan.shape.from_end(1);
  const int64_t items = batch_of(plan).count();
  plan.path = choose_path(plan, args, items, prefer);

  const Problem p = sizes_of(plan, args, plan.path);
  const double cells = static_cast<double>(items) * p.depth * p.side[0].count;
  const double work = p.hidden * (static_cast<double>(pairs) * (p.depth * 32.0 + p.pair_channels) +
                                  cells * p.channels);
  plan.device.threads = static_cast<int>(
      std::clamp<double>(work / kWorkPerThread, 1, smaller(device.threads, kMostThreads)));
  plan.block = choose_block(plan, p, items);
  plan.int8 = args.allow_int8 && plan.path == Path::fused && p.padded_hidden == kHidden &&
              (p.depth >= kLeastInt8Depth || prefer == Path::fused) && p.depth <= kMostInt8Depth;
  const Types types(plan);
  const bool needed =
      plan.path != Path::shallow &&
      p.depth > fused_depth(device, plan.product_dtype, p.hidden, p.pair_channels, prefer);
  // float16 cannot hold a raw sum, so it has nothing to keep.
  if (needed && !args.allow_int8 && types.outer == types.operand &&
      pairs <= args.keep_bytes / p.hidden / p.hidden) {
    const int64_t bytes = bytes_to_keep(plan, p, items);
    plan.kept_bytes = bytes <= args.keep_bytes ? bytes : 0;
  }
  Arena arena;
  lay_out(arena, plan, args);
  plan.workspace_bytes = arena.bytes();
  return plan;
}

}  // namespace scifuse::opm
