#include <utility>

#include "opm/general.h"
#include "opm/paths.h"

namespace scifuse::opm {
namespace {

void take_survey(Arena& arena, Problem& p) {
  p.live = arena.take<Live>(p.items);
  p.live_rows = arena.take<int>(int64_t{p.items} * p.depth);
}

void lay_out_fused(Arena& arena, Call& call) {
  Problem& p = call.problem;
  const int bytes = size_of(call.types.operand), planes = planes_of(bytes);
  const int64_t outer = int64_t{p.padded_hidden} * p.padded_hidden;
  for (const Side which : {Side::a, Side::b}) {
    take_side(arena, call, which, which == Side::a ? kClusterRows : kTileColumns,
              int64_t{2} * planes);
    if (!call.plan.int8) continue;
    call.fused.columns[std::to_underlying(which)] = arena.take<Quantisation>(
        int64_t{p.items} * p.side[std::to_underlying(which)].padded * kHidden);
  }
  call.fused.weight =
      arena.take<uint16_t>(round_up(p.pair_channels, kTileChannels) * outer * planes);
  call.fused.kept = call.kept;
  if (planes > 1) return;
  const int64_t parked = larger(ceil_div(p.pair_channels, kTileChannels) - 2, 0);
  call.fused.parked = arena.take<float>(parked * kTileChannels * kTileRows * kTileColumns *
                                        call.plan.device.multiprocessors);
}

void lay_out_shallow(Arena& arena, Call& call) {
  Problem& p = call.problem;
  const Plan& plan = call.plan;
  const int64_t bytes = size_of(call.types.operand);
  const int64_t folded_cell = int64_t{p.padded_hidden} * p.padded_pair_channels * bytes;
  constexpr Order kDepthInside{Axis::item, Axis::group, Axis::residue, Axis::depth, Axis::hidden};
  for (const Side which : {Side::a, Side::b}) {
    take_side(arena, call, which, p.side[std::to_underlying(which)].count, bytes);
    arrange(p, which, plan.device.is_cuda() ? kHiddenLast : kDepthInside);
  }
  if (plan.device.is_cuda()) {
    const int64_t cells = round_up(plan.block.items * p.depth * plan.block.columns, 16);
    call.intermediate =
        PerThread::take(arena, plan, is_small(plan, p, plan.block.items) ? 0 : cells * folded_cell);
    return;
  }
  call.intermediate = PerThread::take(arena, plan, plan.block.rows * p.depth * folded_cell);
  call.products = PerThread::take(arena, plan, plan.block.columns * p.pair_channels * bytes);
  call.counts = PerThread::take(arena, plan, plan.block.rows * plan.block.columns * bytes);
}

void lay_out_general(Arena& arena, Call& call) {
  Problem& p = call.problem;
  const Plan& plan = call.plan;
  const Block& block = plan.block;
  const bool cuda = plan.device.is_cuda();
  const int64_t bytes = size_of(call.types.operand), accumulator = size_of(call.types.accumulator);
  take_side(arena, call, Side::a, round_up(p.side[0].count, cuda ? 8 : 1), bytes);
  take_side(arena, call, Side::b, block.columns, bytes);
  arrange(p, Side::a, kHiddenLast);
  arrange(p, Side::b, kResidueLast);
  const int64_t pairs = (cuda ? block.items : 1) * block.rows * block.columns;
  const int64_t outer = int64_t{p.padded_hidden} * p.padded_hidden * size_of(call.types.outer);
  call.intermediate = PerThread::take(arena, plan, plan.kept_bytes > 0 ? 0 : pairs * outer);
  if (joins_rows(plan, p)) call.joined = PerThread::take(arena, plan, pairs * outer);
  call.products = PerThread::take(arena, plan, pairs * p.padded_pair_channels * accumulator);
  call.counts = PerThread::take(
      arena, plan, (cuda ? block.items * p.side[0].padded * block.columns : pairs) * accumulator);
  if (cuda) call.library = {arena.take_bytes(kLibraryBytes), kLibraryBytes};
}

}  // namespace

int64_t bytes_to_keep(const Plan& plan, const Problem& sizes, int64_t items) {
  const bool fused = plan.path == Path::fused;
  return items * round_up(sizes.side[0].count, fused ? kClusterRows : 1) *
         round_up(sizes.side[1].count, fused ? kTileColumns : plan.block.columns) *
         sizes.padded_hidden * sizes.padded_hidden * size_of(Types(plan).outer);
}

Call lay_out(Arena& arena, const Plan& plan, const Args& args, void* kept) {
  const Types types(plan);
  const OutWeightForm out_weight{plan.path == Path::general ? types.outer : types.operand,
                                 plan.path == Path::shallow && !plan.device.is_cuda()
                                     ? OutWeightForm::transposed
                                     : OutWeightForm::given};
  Call call{
      set_up(arena, plan, args, sizes_of(plan, args, plan.path), plan.block.items, out_weight)};
  call.kept = kept;
  if (plan.path != Path::general) call.problem.term_type = types.accumulator;
  if (args.residual) call.problem.residual = args.residual->data;
  // A library's products on a GPU cannot take their sizes from the device.
  if (args.mask && plan.path == (plan.device.is_cuda() ? Path::fused : Path::general))
    take_survey(arena, call.problem);
  if (plan.path == Path::fused) lay_out_fused(arena, call);
  if (plan.path == Path::shallow) lay_out_shallow(arena, call);
  if (plan.path == Path::general) lay_out_general(arena, call);
  return call;
}

}  // namespace scifuse::opm
