// The backward pass, as library products over blocks of pairs. With g the result's gradient times
// each pair's scale:
//
//   general   dW = g' O and dO = g W; then da = b dO' and db = a dO. A block is whole rows of
//             pairs, so that it finishes its own part of da, which takes the place of a. On
//             Hopper one kernel may compute O again and take dW from it.
//   shallow   with F = W b, da = F g' and dF = a g; then dW = dF' b and db = dF W. A block is whole
//             columns, and F lies as [h, s, item, j, c].
//   fused     as general, but one kernel takes all the pairs, and stores neither O nor dO.
#include "opm/backward.h"

#include <utility>

#include "opm/general.h"
#include "opm/validate.h"

namespace scifuse::opm {
namespace {

class Backward {
 public:
  Backward(const BackwardCall& call, BackwardSteps& steps)
      : call_(call),
        steps_(steps),
        setup_(call),
        p_(setup_.problem),
        types_(call.types),
        H_(p_.padded_hidden),
        c_z_(p_.padded_pair_channels) {}

  void run() {
    steps_.pack();
    call_.for_each_round([&](const Problem& round) {
      p_ = round;
      if (call_.plan.shape.count() > 0) differentiate_pairs();
      if (call_.gradients.msa || call_.moments.data) differentiate_cells();
    });
    conclude();
  }

 private:
  bool shallow() const { return call_.path == Path::shallow; }
  bool fused() const { return call_.path == Path::fused; }
  bool needs(Side which) const { return call_.needs_side[std::to_underlying(which)]; }

  void multiply(Gemm gemm, bool accumulate = false) {
    gemm.tf32 |= call_.allow_tf32;
    gemm.accumulate = accumulate;
    steps_.multiply(gemm);
  }

  void differentiate_pairs() {
    arrange(p_, Side::a,
            shallow() ? Order{Axis::item, Axis::group, Axis::hidden, Axis::depth, Axis::residue}
                      : kHiddenLast);
    arrange(p_, Side::b,
            shallow() ? Order{Axis::group, Axis::depth, Axis::item, Axis::residue, Axis::hidden}
                      : kResidueLast);
    steps_.project(p_);
    for (int64_t index = 0; index < blocks_per_item(p_, call_.block); ++index) {
      ScaleJob job = call_.scale;
      job.block = block_at(p_, call_.block, index, job.block.counts);
      job.padded_rows = shallow() || fused()
                            ? p_.side[0].padded
                            : round_up(job.block.rows, call_.kept_blocked ? kClusterRows : 1);
      job.accumulate = std::exchange(has_bias_, true);

      if (call_.single_row.blocks == 0) {
        job.block = with_counts(setup_, job.block, [&](const Gemm& gemm) { multiply(gemm); });
        steps_.scale(p_, job);
      }
      if (shallow()) {
        shallow_block(job);
      } else if (fused()) {
        fuse();
      } else {
        if (call_.out_weight.data) add_out_weight(job);
        if (needs(Side::a) || needs(Side::b)) general_block(job);
      }
    }
  }

  void fuse() {
    if (!call_.scale.scaled) return;
    FusedGradientsJob job = call_.fused;
    job.side[0].y.data = job.side[1].x.data = job.weight.z.data = call_.scale.scaled;
    job.items = p_.items;
    share_weight_gradient(job);
    job.accumulate = std::exchange(weight_parts_, job.weight.parts) > 0;
    steps_.fuse(job);
  }

  // Adds g' O for each of `count` batch entries into the parts of dW.
  void add_to_parts(const Matrix& g, const Matrix& outer, int64_t count, int64_t pairs) {
    const Parts& parts = call_.out_weight;
    const int64_t width = parts.size / c_z_;
    for (int64_t first = 0; first < count; first += parts.count) {
      const int64_t batch = smaller<int64_t>(parts.count, count - first);
      const bool accumulate = weight_parts_ > 0;
      if (!accumulate) weight_parts_ = static_cast<int>(batch);  // no later batch is larger
      multiply({c_z_,
                width,
                pairs,
                g.shifted(first * g.batch_stride).transpose(),
                outer.shifted(first * outer.batch_stride),
                {parts.data, types_.accumulator, width, parts.size},
                batch,
                types_.outer != types_.operand},
               accumulate);
    }
  }

  void add_out_weight(const ScaleJob& job) {
    const PairBlock& block = job.block;
    if (const Parts& parts = call_.out_weight; call_.fuses_weight) {
      return steps_.fuse_weight(p_, {block, job.scaled, static_cast<float*>(parts.data),
                                     parts.count, std::exchange(weight_parts_, parts.count) > 0});
    }
    const int64_t rows = int64_t{block.items} * job.padded_rows;
    const int64_t width = int64_t{call_.outer_hidden} * call_.outer_hidden;
    Matrix g{job.widened ? job.widened : job.scaled, types_.outer, c_z_, block.pitch * c_z_};
    if (call_.kept_blocked) {
      const int64_t pairs = rows / call_.out_weight.count * block.pitch;
      const int64_t first_row =
          p_.first_item * round_up(p_.side[0].count, kClusterRows) + block.first_row;
      g.batch_stride = pairs * c_z_;
      const Matrix kept{call_.kept, types_.outer, width, pairs * width};
      return add_to_parts(g, kept.shifted(first_row * block.pitch * width), call_.out_weight.count,
                          pairs);
    }
    if (!call_.kept) multiply(outer_product(setup_, block, p_.padded_depth, call_.intermediate));
    if (call_.joined) {
      const int64_t pairs = rows * block.pitch;
      swap_axes(call_.kept ? kept_block(setup_, p_, block, call_.kept) : call_.intermediate,
                call_.joined, rows, width, block.pitch * size_of(types_.outer),
                call_.plan.device.threads);
      return add_to_parts(g, {call_.joined, types_.outer, pairs, 0, true}, 1, pairs);
    }
    PairBlock strip = block;
    if (call_.kept) strip.pitch = static_cast<int>(call_.plan.block.columns);
    for (; strip.first_column < block.pitch; strip.first_column += strip.pitch) {
      const void* outer =
          call_.kept ? kept_block(setup_, p_, strip, call_.kept) : call_.intermediate;
      add_to_parts(g.from(strip.first_column, 0),
                   {outer, types_.outer, strip.pitch, width * strip.pitch, true}, rows,
                   smaller(strip.pitch, block.pitch - strip.first_column));
    }
  }

  // A side's gradient, laid out like `projected`.
  Matrix gradient_like(const Matrix& projected, Side which, int64_t offset = 0) const {
    return Matrix{call_.side_gradient[std::to_underlying(which)], types_.accumulator,
                  projected.pitch, projected.batch_stride}
        .shifted(offset);
  }

  // Leaves dO in `to`: [rows, (h, k), columns].
  void differentiate_outer(const ScaleJob& job, int64_t rows, int64_t columns, void* to) {
    multiply({H_ * H_,
              columns,
              c_z_,
              {p_.weights.out_weight, types_.operand, H_ * H_, 0, true},
              {job.scaled, types_.operand, c_z_, columns * c_z_, true},
              {to, types_.operand, columns, H_ * H_ * columns},
              rows});
  }

  void general_block(const ScaleJob& job) {
    const PairBlock& block = job.block;
    const int64_t columns = block.pitch, row_size = H_ * H_ * columns,
                  rows = int64_t{block.items} * job.padded_rows;
    if (call_.joined) {
      differentiate_outer(job, 1, rows * columns, call_.joined);
      swap_axes(call_.joined, call_.intermediate, H_ * H_, rows, columns * size_of(types_.operand),
                call_.plan.device.threads);
    } else {
      differentiate_outer(job, rows, columns, call_.intermediate);
    }
    const Matrix outer{call_.intermediate, types_.operand, H_ * columns,
                       job.padded_rows * row_size};
    const Matrix a = projection(setup_, block, Side::a), b = projection(setup_, block, Side::b);
    if (needs(Side::b)) {
      multiply({p_.padded_depth, H_ * columns, block.rows * H_, a, outer, gradient_like(b, Side::b),
                block.items},
               block.first_row > 0);
    }
    if (needs(Side::a))
      multiply(
          {p_.padded_depth, block.rows * H_, H_ * columns, b, outer.transpose(), a, block.items});
  }

  void single_row(const ScaleJob& scale) {
    SingleRowJob job = call_.single_row;
    job.scale = scale;
    steps_.single_row(p_, job);
    if (!job.a_parts) return;
    const int rows = p_.items * p_.padded_hidden, padded = p_.side[0].padded;
    steps_.sum({{{job.a_parts,
                  call_.side_gradient[0],
                  types_.accumulator,
                  job.blocks,
                  int64_t{rows} * padded,
                  {1, rows, padded},
                  {0, padded}}}});
  }

  void shallow_block(const ScaleJob& job) {
    const PairBlock& block = job.block;
    const Projected& side_a = p_.side[0];
    const int64_t cells = int64_t{p_.depth} * block.items * block.pitch, row = block.pitch * c_z_;
    const int64_t b_offset = p_.side[1].offset(0, 0, block.first_column);
    const Matrix a{side_a.values, types_.operand, side_a.padded, side_a.item_stride};
    const Matrix b = Matrix{p_.side[1].values, types_.operand, H_}.shifted(b_offset);
    const Matrix g{job.scaled, types_.operand, row, job.padded_rows * row};
    const Matrix weight_of_h{p_.weights.out_weight, types_.operand, H_ * H_, H_};
    const Matrix folded_of_h{call_.intermediate, types_.operand, c_z_, cells * c_z_};
    const Matrix folded_of_item{call_.intermediate, types_.operand, block.items * row, row};
    const bool needs_folded = needs(Side::b) || call_.out_weight.data;
    if (needs(Side::a)) multiply({cells, c_z_, H_, b, weight_of_h.transpose(), folded_of_h, H_});
    if (call_.single_row.blocks > 0) {
      single_row(job);
    } else {
      if (needs(Side::a)) {
        multiply({H_ * p_.depth, side_a.padded, row, folded_of_item, g.transpose(),
                  gradient_like(a, Side::a), block.items},
                 block.first_column > 0);
      }
      if (needs_folded)
        multiply({H_ * p_.depth, row, side_a.padded, a, g, folded_of_item, block.items});
    }
    if (call_.out_weight.data) {
      const Matrix to{call_.out_weight.data, types_.accumulator, H_, c_z_ * H_};
      multiply({c_z_, H_, cells, folded_of_h.transpose(), b, to, H_},
               std::exchange(weight_parts_, 1) > 0);
    }
    if (!needs(Side::b)) return;
    multiply({cells, H_, c_z_, folded_of_h, weight_of_h,
              Matrix{call_.b_parts, types_.accumulator, H_, cells * H_}, H_});
    steps_.sum({{{.from = call_.b_parts,
                  .to = const_cast<void*>(gradient_like(b, Side::b, b_offset).data),
                  .to_type = types_.accumulator,
                  .parts = p_.padded_hidden,
                  .part_stride = cells * H_,
                  .size = {1, static_cast<int>(cells), p_.padded_hidden},
                  .stride = {0, H_}}}});
  }

  void differentiate_cells() {
    CellJob job = call_.cell;
    job.msa_gradient = call_.gradients.msa;
    for (const int side : {0, 1}) {
      const bool in_place = side == 0 && call_.path == Path::general;
      if (call_.needs_side[side])
        job.side[side] = in_place ? p_.side[side].values : call_.side_gradient[side];
      job.side_type[side] = in_place ? types_.operand : types_.accumulator;
      job.side_parts[side] = call_.fused.side[side].parts;
      job.part_stride[side] = call_.fused.side[side].size() * p_.items;
    }
    const Parts& parts = call_.moments;
    const bool in_rounds = job.rounds.blocks > 0;
    const int64_t cells = int64_t{p_.items} * p_.depth * p_.residues;
    for (job.first = 0; job.first < cells; job.first += call_.cells_at_once) {
      job.count = static_cast<int>(smaller(call_.cells_at_once, cells - job.first));
      job.padded = round_up(job.count,
                            16 * (in_rounds ? CellRounds::warps(p_.padded_channels) : parts.count));
      job.accumulate = std::exchange(has_moments_, true);
      steps_.cells(p_, job);
      if (!parts.data || in_rounds) continue;
      const int64_t run = job.padded / parts.count;
      multiply({2 * H_,
                job.pitch,
                run,
                {job.unmasked, types_.operand, 2 * H_, run * 2 * H_, true},
                {job.standardised, types_.operand, job.pitch, run * job.pitch},
                {parts.data, types_.accumulator, job.pitch, parts.size},
                parts.count},
               job.accumulate);
    }
  }

  void conclude() {
    const auto& to = call_.gradients.weights;
    const auto& type = call_.weight_types;
    const int64_t hidden = call_.outer_hidden;
    const int pitch = call_.cell.pitch;
    SumJob weight{call_.out_weight.data,
                  to[kOutWeight],
                  type[kOutWeight],
                  weight_parts_,
                  call_.out_weight.size,
                  {p_.pair_channels, p_.hidden, p_.hidden},
                  {shallow() ? H_ : hidden * hidden, shallow() ? c_z_ * H_ : hidden},
                  call_.kept_blocked ? call_.outer_hidden : 0,
                  fused() || call_.fuses_weight};
    steps_.sum({{weight,
                 {call_.out_bias.data,
                  to[kOutBias],
                  type[kOutBias],
                  has_bias_ ? call_.out_bias.count : 0,
                  c_z_,
                  {1, 1, p_.pair_channels}},
                 {call_.moments.data,
                  call_.summed_moments,
                  types_.accumulator,
                  has_moments_ ? call_.moments.count : 0,
                  call_.moments.size,
                  {1, 2 * p_.padded_hidden, pitch},
                  {0, pitch}}}});
    if (!call_.moments.data) return;
    DeriveJob job{call_.summed_moments, pitch, call_.cell.rounds.blocks > 0};
    std::copy_n(to.begin(), kOutWeight, job.to);
    std::copy_n(type.begin(), kOutWeight, job.type);
    steps_.derive(job);
  }

  const BackwardCall& call_;
  BackwardSteps& steps_;
  Setup setup_;  // whose problem is the round's
  Problem& p_;
  const Types& types_;
  int64_t H_, c_z_;
  // What has been written so far, and is added to from now on.
  int weight_parts_ = 0;
  bool has_bias_ = false, has_moments_ = false;
};

}  // namespace

void differentiate(const BackwardCall& call, BackwardSteps& steps) { Backward(call, steps).run(); }

}  // namespace scifuse::opm
