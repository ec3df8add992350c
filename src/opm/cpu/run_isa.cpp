// The CPU's two forward paths. Threads take whole blocks, whose sizes depend on the shapes alone.
#include "opm/cpu/project.h"
#include "opm/general.h"
#include "runtime/isa.h"

namespace scifuse::opm {
namespace {

template <class Real>
void survey(const Problem& p, int item) {
  Live live{};
  for (int s = 0; s < p.depth; ++s) {
    int end = p.residues;
    while (end > 0 && cpu::mask_of<Real>(p, {item, s, end - 1}) == 0) --end;
    if (end > 0) p.live_rows[int64_t{item} * p.depth + live.depth++] = s;
    live.residues = larger(live.residues, end);
  }
  p.live[item] = live;
}

// Row `row` of a block of one item.
template <class Real>
void finish_row(const Problem& p, const PairBlock& block, int row, const Real* products) {
  const Real* counts = static_cast<const Real*>(block.counts) + int64_t{row} * block.pitch;
  const auto* bias = static_cast<const Real*>(p.weights.out_bias);
  const int c_z = p.pair_channels;
  const int64_t first =
      p.result_offset(block.first_item, block.first_row + row, block.first_column);
  with_floating(p.result_type, [&]<class Result>() __attribute__((always_inline)) {
    for (int64_t j = 0; j < block.columns; ++j, products += c_z) {
      const PairFactors<Real> factors = p.normalise(counts[j]);
      const auto value = [&](int c) {
        const Real scaled = products[c] * factors.scale;
        return bias ? scaled + bias[c] * factors.bias : scaled;
      };
      Result* to = static_cast<Result*>(p.result) + first + j * c_z;
      if (!p.residual) {
        for (int c = 0; c < c_z; ++c) to[c] = convert<Result>(value(c));
        continue;
      }
      const Result* residual = static_cast<const Result*>(p.residual) + first + j * c_z;
      for (int c = 0; c < c_z; ++c) to[c] = convert<Result>(value(c) + convert<Real>(residual[c]));
    }
  });
}

template <class Real>
void general_block(const Call& call, const Problem& p, const PairBlock& block, int thread) {
  const Live live = p.live_part(block.first_item);
  auto* const products = static_cast<Real*>(call.products[thread]);
  auto* const outer = static_cast<Real*>(outer_of(call, p, block, thread));
  const int64_t pairs = int64_t{block.rows} * block.pitch;
  if (block.first_row < live_count(p.side[0], live) &&
      block.first_column < live_count(p.side[1], live)) {
    cpu_gemm(count_product(call, block, live.depth));
    cpu_gemm(outer_product(call, block, live.depth, outer));
    if (joins_rows(call.plan, p)) {
      swap_axes(outer, call.joined[thread], block.rows, int64_t{p.hidden} * p.hidden,
                block.pitch * sizeof(Real));
      cpu_gemm(out_product(call, 1, pairs, call.joined[thread], products));
    } else {
      cpu_gemm(out_product(call, block.rows, block.pitch, outer, products));
    }
  } else {
    std::fill_n(static_cast<Real*>(block.counts), pairs, Real(0));
    std::fill_n(products, pairs * p.pair_channels, Real(0));
    if (call.kept) std::fill_n(outer, pairs * p.hidden * p.hidden, Real(0));
  }
  for (int row = 0; row < block.rows; ++row)
    finish_row(p, block, row, products + int64_t{row} * block.pitch * p.pair_channels);
}

// Folds W into the block's rows of a, as [i, (s, k), c]. Each row of the result is then b times
// that.
template <class Real>
void shallow_block(const Call& call, const Problem& p, const PairBlock& block, int thread) {
  const DType type = call.types.operand;
  const int64_t H = p.hidden, c_z = p.pair_channels, inner = p.depth * H;
  const Projected &a = p.side[0], &b = p.side[1];
  void *const folded = call.intermediate[thread], *const products = call.products[thread];
  cpu_gemm(count_product(call, block, p.depth));
  cpu_gemm({int64_t{block.rows} * p.depth,
            H * c_z,
            H,
            Matrix{a.values, type, H}.shifted(a.offset(block.first_item, 0, block.first_row)),
            {p.weights.out_weight, type, H * c_z},
            {folded, type, H * c_z}});
  for (int row = 0; row < block.rows; ++row) {
    cpu_gemm({block.columns,
              c_z,
              inner,
              Matrix{b.values, type, inner}.shifted(b.offset(block.first_item, 0, 0)),
              Matrix{folded, type, c_z}.shifted(row * inner * c_z),
              {products, type, c_z}});
    finish_row(p, block, row, static_cast<Real*>(products));
  }
}

template <class Real>
void run_as(const Call& call) {
  const int threads = call.plan.device.threads;
  cpu::pack<CompiledArch, Real>(call);
  const auto compute = call.plan.path == Path::shallow ? shallow_block<Real> : general_block<Real>;
  const int64_t blocks = blocks_per_item(call.problem, call.plan.block);
  call.for_each_round([&](const Problem& p) {
    for (int item = 0; p.live && item < p.items; ++item) survey<Real>(p, item);
    cpu::project<CompiledArch, Real>(call, p);
    parallel_for(p.items * blocks, threads, [&](int64_t task, int thread) {
      PairBlock block = block_at(p, call.plan.block, task % blocks, call.counts[thread]);
      block.first_item = static_cast<int>(task / blocks);
      block.items = 1;
      compute(call, p, block, thread);
    });
  });
}

}  // namespace

template <Isa>
void run_on_cpu(const Call& call) {
  if (call.types.accumulator == DType::float32) return run_as<float>(call);
  run_as<double>(call);
}

template void run_on_cpu<Isa::SCIFUSE_ISA>(const Call&);

}  // namespace scifuse::opm
