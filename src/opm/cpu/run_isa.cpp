// The CPU's two paths. Threads take whole blocks, whose sizes depend on the shapes alone.
#include "opm/cpu/project.h"
#include "opm/general.h"
#include "runtime/isa.h"
#include "runtime/threads.h"

namespace scifuse::opm {
namespace {

// The CPU pads nothing.
template <class Real>
void pack(const PackJob& job, int threads) {
  if (!job.from) return;
  parallel_for(job.size[0], threads, [&](int64_t x, int) {
    for (int64_t y = 0; y < job.size[1]; ++y) {
      cpu::load_row(static_cast<Real*>(job.to) + (x * job.size[1] + y) * job.size[2], job.from,
                    job.from_type, x * job.stride[0] + y * job.stride[1], job.stride[2],
                    job.size[2]);
    }
  });
}

template <class Real>
void project(const Call& call, const Problem& p) {
  const auto tasks_of = [&](const Projected& side) {
    return ceil_div(int64_t{p.depth} * side.padded, kCellsPerTask);
  };
  const int64_t a_tasks = tasks_of(p.side[0]), item_tasks = a_tasks + tasks_of(p.side[1]);
  parallel_for(p.items * item_tasks, call.plan.device.threads, [&](int64_t task, int thread) {
    const int64_t part = task % item_tasks;
    const bool is_a = part < a_tasks;
    cpu::project_cells<CompiledArch>(call, p, is_a ? Side::a : Side::b,
                                     static_cast<int>(task / item_tasks),
                                     (is_a ? part : part - a_tasks) * kCellsPerTask,
                                     static_cast<Real*>(call.scratch(thread).cells));
  });
}

// Row `row` of a block of one item.
template <class Real>
void finish_row(const Problem& p, const Unfinished& block, int row, const Real* products) {
  const Real* counts = static_cast<const Real*>(block.counts) + int64_t{row} * block.pitch;
  const auto* bias = static_cast<const Real*>(p.weights.out_bias);
  const int c_z = p.pair_channels;
  with_floating(p.result_type, [&]<class Result>() __attribute__((always_inline)) {
    Result* to = static_cast<Result*>(p.result) +
                 p.result_offset(block.first_item, block.first_row + row, block.first_column);
    for (int j = 0; j < block.columns; ++j, to += c_z, products += c_z) {
      const PairFactors<Real> factors = p.normalise(counts[j]);
      for (int c = 0; c < c_z; ++c) {
        const Real scaled = products[c] * factors.scale;
        to[c] = convert<Result>(bias ? scaled + bias[c] * factors.bias : scaled);
      }
    }
  });
}

template <class Real>
void general_block(const Call& call, const Problem& p, const Unfinished& block, void* outer) {
  multiply_block(call, block, outer, cpu_gemm);
  for (int64_t row = 0; row < block.rows; ++row) {
    finish_row(p, block, static_cast<int>(row),
               static_cast<const Real*>(block.products) + row * block.pitch * p.pair_channels);
  }
}

// Folds W into the block's rows of a, as [i, (s, k), c]. Each row of the result is then b times
// that.
template <class Real>
void shallow_block(const Call& call, const Problem& p, const Unfinished& block, void* folded) {
  const DType type = call.types.operand;
  const int64_t H = p.hidden, c_z = p.pair_channels, inner = p.depth * H;
  const Projected &a = p.side[0], &b = p.side[1];
  cpu_gemm(count_product(call, block));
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
              {block.products, type, c_z}});
    finish_row(p, block, row, static_cast<const Real*>(block.products));
  }
}

template <class Real>
void run_as(const Call& call) {
  const int threads = call.plan.device.threads;
  for (const PackJob& job : call.pack.job) pack<Real>(job, threads);
  const auto compute = call.plan.path == Path::shallow ? shallow_block<Real> : general_block<Real>;
  const int64_t blocks = blocks_per_item(call);
  call.for_each_round([&](const Problem& p) {
    project<Real>(call, p);
    parallel_for(p.items * blocks, threads, [&](int64_t task, int thread) {
      const Scratch scratch = call.scratch(thread);
      compute(call, p, block_at(call, scratch, static_cast<int>(task / blocks), 1, task % blocks),
              scratch.intermediate);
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
