// Lays out a backward plan's workspace.
#include <bit>
#include <utility>

#include "opm/backward.h"
#include "opm/backward_plan.h"
#include "opm/general.h"
#include "opm/validate.h"

namespace scifuse::opm {
namespace {

constexpr int64_t kMostPartBytes = int64_t{16} << 20;
constexpr int64_t kBackwardLibraryBytes = int64_t{16} << 20;  // lets it split long sums further

// A power of two, at most `most`.
Parts take_parts(Arena& arena, const Setup& setup, bool wanted, int64_t most, int64_t size) {
  const int64_t bytes = size * size_of(setup.types.accumulator);
  const auto count = static_cast<int>(
      std::bit_floor<uint64_t>(larger<int64_t>(smaller(most, kMostPartBytes / bytes), 1)));
  return {wanted ? arena.take_bytes(count * bytes) : nullptr, count, size};
}

// The alignment's gradient is written last. Until then, in a call of one round, it can hold what
// only the pairs need.
class Scratch {
 public:
  Scratch(Arena& workspace, void* spare, int64_t bytes)
      : workspace_(workspace), spare_(spare), left_(bytes) {}

  // take(arena) takes some arrays, and may be called twice.
  template <class Take>
  void place(Take take) {
    Arena trial;
    take(trial);
    const auto bytes = static_cast<int64_t>(trial.bytes());
    if (bytes > left_) return take(workspace_);
    left_ -= bytes;
    take(spare_);
  }

 private:
  Arena& workspace_;
  Arena spare_;
  int64_t left_;
};

void lay_out_sides(Arena& arena, Scratch& scratch, BackwardCall& call) {
  Problem& p = call.problem;
  const bool shallow = call.path == Path::shallow, fused = call.path == Path::fused;
  const int operand = size_of(call.types.operand);
  take_side(arena, call, Side::a,
            round_up(larger(p.side[0].count, 1), call.plan.device.is_cuda() ? 8 : 1), operand);
  scratch.place([&](Arena& own) { take_side(own, call, Side::b, call.block.columns, operand); });
  for (const Side which : {Side::a, Side::b}) {
    const int side = std::to_underlying(which);
    if (fused) p.side[side].tiles = p.side[side].values;
    if (!call.needs_side[side] || fused || (which == Side::a && !shallow)) continue;
    call.side_gradient[side] =
        arena.take_bytes(int64_t{p.items} * p.padded_depth * p.side[side].padded * p.padded_hidden *
                         size_of(call.types.accumulator));
  }
}

void lay_out_single_row(Arena& arena, BackwardCall& call) {
  const Problem& p = call.problem;
  const DeviceProperties& device = call.plan.device;
  SingleRowJob& job = call.single_row;
  const int64_t warps = call.block.columns * ceil_div(p.padded_pair_channels, 64);
  const int most =
      smaller(SingleRowJob::kMostWarps, device.shared_bytes_per_block / SingleRowJob::kWarpBytes);
  job.warps = static_cast<int>(std::clamp<int64_t>(
      ceil_div(p.items * warps, device.multiprocessors), SingleRowJob::kLeastWarps, most));
  job.blocks = static_cast<int>(ceil_div(warps, job.warps));
  job.folded = call.intermediate;
  if (call.needs_side[0])
    job.a_parts = arena.take<float>(int64_t{job.blocks} * p.items * kHidden * p.side[0].padded);
}

void lay_out_fused_gradients(Arena& arena, BackwardCall& call, bool needs_weight) {
  FusedGradientsJob& job = call.fused =
      plan_fused_gradients(call.problem, call.plan.device.multiprocessors);
  for (const int side : {0, 1}) {
    Contraction& sum = job.side[side];
    if (call.needs_side[side])
      call.side_gradient[side] = sum.to = arena.take<float>(sum.size() * sum.parts * job.items);
  }
  if (needs_weight) job.weight.to = arena.take<float>(job.weight.size() * job.weight.parts);
  call.out_weight = {job.weight.to, job.weight.parts, job.weight.size()};
}

void lay_out_weight_gradient(Arena& arena, BackwardCall& call, bool wanted) {
  using Job = WeightGradientJob;
  const int clusters = call.plan.device.multiprocessors / kClusterTiles,
            parts = larger(clusters / Job::kGroups, 1) * Job::kPartsOfCluster;
  call.out_weight = {wanted ? arena.take<float>(parts * Job::kPartSize) : nullptr, parts,
                     Job::kPartSize};
  Problem& p = call.problem;
  if (wanted)
    p.side[0].tiles =
        arena.take<uint16_t>(int64_t{p.items} * p.padded_depth * p.side[0].padded * kHidden);
}

void lay_out_pairs(Arena& arena, Scratch& scratch, BackwardCall& call, bool needs_weight,
                   bool single_row) {
  const Problem& p = call.problem;
  const Types& types = call.types;
  const Block& block = call.block;
  const int64_t H = p.padded_hidden, c_z = p.padded_pair_channels;
  const bool needs_sides = call.needs_side[0] || call.needs_side[1];
  const int64_t pairs =
      block.items * round_up(block.rows, call.plan.device.is_cuda() ? 8 : 1) * block.columns;
  if (!single_row) {
    call.scale.block.counts = arena.take_bytes(block.items * p.side[0].padded * block.columns *
                                               size_of(types.accumulator));
    if (!needs_weight && !needs_sides) return;
    scratch.place([&](Arena& own) {
      call.scale.scaled = own.take_bytes(pairs * c_z * size_of(types.operand));
    });
  }
  if (call.path == Path::fused) return;
  if (call.path == Path::shallow) {
    const int64_t cells = block.items * p.depth * block.columns;
    call.intermediate = arena.take_bytes(cells * H * c_z * size_of(types.operand));
    call.b_parts = arena.take_bytes(cells * H * H * size_of(types.accumulator));
    if (single_row) lay_out_single_row(arena, call);
    return;
  }
  const bool recomputes = needs_weight && call.plan.kept_bytes == 0 && !call.fuses_weight;
  if (recomputes && types.outer != types.operand)
    call.scale.widened = arena.take<float>(pairs * c_z);
  if (joins_rows(call.plan, p))
    call.joined = arena.take_bytes(pairs * H * H * size_of(types.outer));
  if (recomputes || needs_sides)
    call.intermediate =
        arena.take_bytes(pairs * H * H * size_of(recomputes ? types.outer : types.operand));
}

bool takes_rounds(const BackwardCall& call) {
  const Problem& p = call.problem;
  return size_of(call.types.operand) == 2 && p.padded_hidden <= kHidden &&
         p.padded_channels <= CellRounds::kMostWarps * CellRounds::kChannelsPerWarp &&
         CellRounds::shared_bytes(p.padded_channels) <= call.plan.device.shared_bytes_per_block;
}

void lay_out_moments(Arena& arena, BackwardCall& call) {
  const Problem& p = call.problem;
  CellJob& job = call.cell;
  const bool cuda = call.plan.device.is_cuda(), in_rounds = takes_rounds(call);
  const int64_t cells = int64_t{p.items} * p.depth * p.residues,
                operand = size_of(call.types.operand);
  job.pitch = p.padded_channels + (in_rounds ? CellRounds::kExtraColumns : cuda ? 16 : 1);
  const int64_t size = int64_t{2} * p.padded_hidden * job.pitch;
  if (in_rounds) {
    call.cells_at_once = even_piece(cells, 1 << 30);
    const int warps = CellRounds::warps(p.padded_channels),
              at_once = call.plan.device.multiprocessors * (CellRounds::kMostWarps / warps);
    const int64_t rounds = ceil_div(call.cells_at_once, 16 * warps);
    const auto blocks = static_cast<int>(even_piece(rounds, at_once));
    job.rounds = {blocks, job.wants_moments ? arena.take<float>(blocks * size) : nullptr};
    call.moments = {job.rounds.moment_parts, blocks, size};
  } else {
    const int64_t cell_bytes = (2 * p.padded_hidden + job.pitch) * operand;
    call.cells_at_once =
        even_piece(cells, (cuda ? kGpuBackwardBytes / 2 : kCpuBackwardBytes / 4) / cell_bytes);
    call.moments = take_parts(
        arena, call, job.wants_moments,
        smaller<int64_t>(call.cells_at_once / (operand == 2 ? 512 : 64), cuda ? 128 : 64), size);
  }
  if (job.wants_moments)
    call.summed_moments = arena.take_bytes(size * size_of(call.types.accumulator));
}

void lay_out_cells(Arena& arena, BackwardCall& call) {
  const int64_t cells = call.cells_at_once + int64_t{16} * call.moments.count;
  const int64_t bytes = cells * size_of(call.types.operand);
  call.cell.unmasked = arena.take_bytes(bytes * 2 * call.problem.padded_hidden);
  call.cell.standardised = arena.take_bytes(bytes * call.cell.pitch);
}

void lay_out_transposes(Arena& arena, BackwardCall& call, const Weights& weights) {
  const Problem& p = call.problem;
  for (const int side : {0, 1}) {
    const Tensor& from = side == 0 ? weights.a_weight : weights.b_weight;
    PackJob& job = call.pack.job[kOutBias + 1 + side];
    job = {.from = from.data,
           .stride = {0, from.stride[1], from.stride[0]},
           .size = {1, p.channels, p.hidden},
           .padded = {1, p.padded_channels, round_up(p.padded_hidden, 32)},
           .from_type = from.dtype,
           .to_type = call.types.operand};
    call.cell.transposed[side] = place_weight(arena, job);
  }
}

}  // namespace

BackwardCall lay_out(Arena& arena, const BackwardPlan& plan, const BackwardArgs& args,
                     void* msa_gradient) {
  const Plan& forward = plan.forward;
  const bool cuda = forward.device.is_cuda(), has_pairs = forward.shape.count() > 0;
  const bool fused = plan.path == Path::fused;
  const OutWeightForm form{Types(forward).operand,
                           fused ? OutWeightForm::tiled : OutWeightForm::given};
  Strided gradient;
  BackwardCall call{set_up(arena, forward, args.forward, sizes_for(plan, args), plan.block.items,
                           form, &args.gradient, &gradient),
                    plan.path, plan.block, plan.fuses_weight};
  const Problem& p = call.problem;
  const auto& wanted = args.wanted.weights;
  const auto given = weights_of(args.forward);
  for (std::size_t k = 0; k < given.size(); ++k)
    call.weight_types[k] = given[k].tensor ? given[k].tensor->dtype : DType::float32;
  call.kept_blocked = is_kept_blocked(forward);
  call.outer_hidden =
      sizes_of(forward, args.forward, call.kept_blocked ? Path::fused : Path::general)
          .padded_hidden;

  const bool needs_norm = args.wanted.msa || wanted[kNormWeight] || wanted[kNormBias];
  call.needs_side[0] = has_pairs && (needs_norm || wanted[kAWeight] || wanted[kABias]);
  call.needs_side[1] = has_pairs && (needs_norm || wanted[kBWeight] || wanted[kBBias]);
  call.cell.wants_moments =
      std::any_of(wanted.begin(), wanted.begin() + kOutWeight, std::identity{});
  const bool has_spare = args.wanted.msa && p.items == call.batch_items;
  Scratch scratch(arena, msa_gradient,
                  has_spare ? plan.msa_shape.count() * size_of(p.msa_type) : 0);
  lay_out_sides(arena, scratch, call);
  if (cuda && args.wanted.msa) lay_out_transposes(arena, call, args.forward.weights);
  if (cuda) call.library = {arena.take_bytes(kBackwardLibraryBytes), kBackwardLibraryBytes};

  const int64_t c_z = p.padded_pair_channels, rows = plan.block.items * plan.block.rows;
  if (fused) {
    lay_out_fused_gradients(arena, call, wanted[kOutWeight]);
  } else if (plan.fuses_weight) {
    lay_out_weight_gradient(arena, call, wanted[kOutWeight]);
  } else {
    call.out_weight = take_parts(
        arena, call, wanted[kOutWeight],
        plan.path == Path::shallow || joins_rows(forward, p) ? 1 : smaller<int64_t>(rows, 16),
        c_z * call.outer_hidden * call.outer_hidden);
  }
  const bool single_row = takes_single_row(plan, args, p);
  if (single_row) {
    const int64_t parts = plan.block.items * plan.block.columns;
    call.out_bias = {wanted[kOutBias] ? arena.take<float>(parts * c_z) : nullptr,
                     static_cast<int>(parts), c_z};
  } else {
    call.out_bias =
        take_parts(arena, call, wanted[kOutBias],
                   smaller<int64_t>(rows * plan.block.columns / 64, cuda ? 512 : 32), c_z);
  }
  call.scale = {.gradient = gradient,
                .type = args.gradient.dtype,
                .in_vectors = in_vectors(args.gradient),
                .tiled = fused,
                .bias_parts = call.out_bias.data,
                .parts = call.out_bias.count};

  lay_out_moments(arena, call);

  // The cells come after the pairs, and use the same memory.
  Arena for_cells = arena;
  lay_out_pairs(arena, scratch, call, wanted[kOutWeight], single_row);
  if ((args.wanted.msa || call.cell.wants_moments) && call.cell.rounds.blocks == 0)
    lay_out_cells(for_cells, call);
  if (for_cells.used() > arena.used()) arena = for_cells;
  return call;
}

}  // namespace scifuse::opm
