// The CPU's steps of the backward pass. Each is cut into tasks by the shapes alone.
#include "opm/backward.h"
#include "opm/cpu/project.h"
#include "runtime/isa.h"

namespace scifuse::opm {
namespace {

template <class Real>
class CpuSteps final : public BackwardSteps {
 public:
  explicit CpuSteps(const BackwardCall& call) : call_(call), threads_(call.plan.device.threads) {}

  void pack() override { cpu::pack<CompiledArch, Real>(call_); }
  void project(const Problem& p) override { cpu::project<CompiledArch, Real>(call_, p); }
  void multiply(const Gemm& gemm) override { cpu_gemm_in_parallel(gemm, threads_); }

  void scale(const Problem& p, const ScaleJob& job) override {
    const int64_t pairs = int64_t{job.block.items} * job.block.rows * job.block.pitch;
    parallel_for(job.parts, threads_, [&](int64_t part, int) {
      Real* const bias =
          job.bias_parts ? numbers(job.bias_parts) + part * p.pair_channels : nullptr;
      for (int first = 0; first < p.pair_channels; first += kRun) {
        const int count = smaller(kRun, p.pair_channels - first);
        double sums[kRun] = {};
        for (int64_t pair = pairs * part / job.parts; pair < pairs * (part + 1) / job.parts; ++pair)
          scale_run(p, job, pair, first, count, sums);
        for (int c = 0; bias && c < count; ++c)
          bias[first + c] = static_cast<Real>(sums[c]) + (job.accumulate ? bias[first + c] : 0);
      }
    });
  }

  void cells(const Problem& p, const CellJob& job) override {
    parallel_for(ceil_div(job.padded, kCellsPerTask), threads_, [&](int64_t task, int thread) {
      const int first = static_cast<int>(task) * kCellsPerTask;
      const int count = smaller(kCellsPerTask, job.padded - first);
      Real weights[kCellsPerTask], scales[kCellsPerTask];
      for (int k = 0; k < count; ++k) weights[k] = gather(p, job, first + k);
      cpu::standardise<CompiledArch>(p, numbers(job.standardised) + int64_t{first} * job.pitch,
                                     job.pitch, count, weights, scales);
      if (job.msa_gradient && first < job.count)
        through_norm(p, job, first, scales, numbers(call_.cells[thread]));
    });
  }

  void sum(const SumJobs& jobs) override {
    for (const SumJob& job : jobs.job) {
      if (!job.to) continue;
      const int64_t rows = int64_t{job.size[0]} * job.size[1], width = job.size[2];
      const int64_t share = ceil_div(kRun * kRun, width * larger(job.parts, 1));
      parallel_for(ceil_div(rows, share), threads_, [&](int64_t task, int) {
        for (int64_t row = task * share; row < smaller((task + 1) * share, rows); ++row) {
          for (int first = 0; first < width; first += kRun) sum_run(job, row, first);
        }
      });
    }
  }

  void derive(const DeriveJob& job) override {
    const Problem& p = call_.problem;
    for (int c = 0; c < p.channels; ++c) {
      DeriveJob::Sums sums;
      for (int row = 0; row < 2 * p.hidden; ++row) job.add_entry<Real, Real>(p, row, c, sums);
      job.write_norm(c, sums);
    }
  }

 private:
  static constexpr int kRun = 256;  // channels that are taken at once, on the stack

  static Real* numbers(void* data) { return static_cast<Real*>(data); }

  static void scale_run(const Problem& p, const ScaleJob& job, int64_t pair, int first, int count,
                        double* sums) {
    const PairBlock& block = job.block;
    const auto j = static_cast<int>(pair % block.pitch), row = static_cast<int>(pair / block.pitch);
    Real unused[kRun];
    Real* const to = job.scaled ? numbers(job.scaled) + pair * p.pair_channels + first : unused;
    if (j >= block.columns) return std::fill(to, to + count, Real(0));
    const Cell at{row / block.rows, block.first_row + row % block.rows, block.first_column + j};
    const int64_t stride = job.gradient.stride[2];
    cpu::load_row(to, job.gradient.data, job.type, p.offset_of(job.gradient, at) + first * stride,
                  stride, count);
    const PairFactors<Real> factors = p.normalise(numbers(block.counts)[pair]);
    for (int c = 0; c < count; ++c) {
      sums[c] += to[c] * factors.bias;
      to[c] *= factors.scale;
    }
  }

  // Fills a cell's rows of the job's two arrays. Returns its weight. It is yet to be standardised.
  static Real gather(const Problem& p, const CellJob& job, int64_t index) {
    Real* const unmasked = numbers(job.unmasked) + index * 2 * p.hidden;
    Real* const standardised = numbers(job.standardised) + index * job.pitch;
    const Cell cell = job.cell(p, static_cast<int>(index));
    const Real weight = index < job.count ? cpu::mask_of<Real>(p, cell) : 0;
    for (int side = 0; side < 2; ++side) {
      const int64_t at = weight == 0 ? -1 : job.side_offset(p, side, cell);
      const auto* from = static_cast<const Real*>(job.side[side]);
      Real* const to = unmasked + side * p.hidden;
      const int64_t stride = p.side[side].hidden_stride;
      if (at < 0) std::fill_n(to, p.hidden, Real(0));
      for (int h = 0; at >= 0 && h < p.hidden; ++h) to[h] = from[at + h * stride] * weight;
    }
    standardised[p.channels] = 1;
    cpu::load_cell(p, cell, weight, standardised);
    return weight;
  }

  static void through_norm(const Problem& p, const CellJob& job, int64_t first, const Real* scales,
                           Real* scratch) {
    const int64_t count = smaller<int64_t>(kCellsPerTask, job.count - first), H = p.hidden;
    const int c = p.channels;
    const DType type = p.operand_type;
    for (int side = 0; side < 2; ++side) {
      cpu_gemm({count, c, H, Matrix{job.unmasked, type, 2 * H}.from(first, side * H),
                Matrix{p.weights.weight[side], type, c}, Matrix{scratch, type, c}, 1, false,
                side > 0});
    }
    const auto* gain = static_cast<const Real*>(p.weights.norm_weight);
    for (int64_t k = 0; k < count; ++k) {
      Real* const u = scratch + k * c;
      const Real* const x = numbers(job.standardised) + (first + k) * job.pitch;
      for (int e = 0; e < c; ++e) u[e] *= gain[e];
      const Real mean = cpu::mean_of<CompiledArch>(u, c), scale = scales[k];
      const Real along =
          cpu::sum_over<CompiledArch>(u, x, c, [](auto a, auto b) { return a * b; }) /
          static_cast<Real>(c);
      cpu::store_row(job.msa_gradient, p.msa_type, job.msa_offset(p, static_cast<int>(first + k)),
                     c, [&](int e) { return (u[e] - mean - x[e] * along) * scale; });
    }
  }

  static void sum_run(const SumJob& job, int64_t row, int first) {
    const int count = smaller(kRun, job.size[2] - first);
    const int64_t offset = job.offset(row, first);
    double sums[kRun];
    std::fill_n(sums, count, 0.0);
    for (int part = 0; part < job.parts; ++part) {
      const Real* from = static_cast<const Real*>(job.from) + offset + part * job.part_stride;
      for (int k = 0; k < count; ++k) sums[k] += from[k];
    }
    cpu::store_row(job.to, job.to_type, row * job.size[2] + first, count,
                   [&](int k) { return sums[k]; });
  }

  const BackwardCall& call_;
  int threads_;
};

template <class Real>
void run_as(const BackwardCall& call) {
  CpuSteps<Real> steps(call);
  differentiate(call, steps);
}

}  // namespace

template <Isa>
void run_on_cpu(const BackwardCall& call) {
  if (call.types.accumulator == DType::float32) return run_as<float>(call);
  run_as<double>(call);
}

template void run_on_cpu<Isa::SCIFUSE_ISA>(const BackwardCall&);

}  // namespace scifuse::opm
