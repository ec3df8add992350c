// The CPU's first pass: the weights, and then layer norm, projections, mask and count terms.
#pragma once

#include <algorithm>
#include <utility>

#include "opm/cpu/rows.h"
#include "opm/gemm.h"
#include "opm/setup.h"
#include "runtime/threads.h"

namespace scifuse::opm::cpu {

// The CPU pads nothing.
template <class Arch, class Real>
void pack(const Setup& setup) {
  for (const PackJob& job : setup.pack.job) {
    if (!job.from) continue;
    parallel_for(job.size[0], setup.plan.device.threads, [&](int64_t x, int) {
      // A transposition reads only as many lines at a time as one set of the cache holds.
      const int run = job.stride[2] == 1 ? job.size[2] : 8;
      for (int z = 0; z < job.size[2]; z += run) {
        for (int64_t y = 0; y < job.size[1]; ++y) {
          load_row(static_cast<Real*>(job.to) + (x * job.size[1] + y) * job.size[2] + z, job.from,
                   job.from_type, x * job.stride[0] + y * job.stride[1] + z * job.stride[2],
                   job.stride[2], smaller(run, job.size[2] - z));
        }
      }
    });
  }
}

// Up to kCellsPerTask cells of one item, counted from `first_cell` over [live s, padded residue].
template <class Arch, class Real>
void project_cells(const Problem& p, Side which, int item, int64_t first_cell, Real* scratch) {
  const int index = std::to_underlying(which), c = p.channels, H = p.hidden;
  const Projected& side = p.side[index];
  const int64_t cells = int64_t{p.live_part(item).depth} * side.padded;
  if (first_cell >= cells) return;
  const auto count = static_cast<int>(smaller<int64_t>(kCellsPerTask, cells - first_cell));
  Real* terms =
      static_cast<Real*>(side.counts) + int64_t{item} * p.depth * side.padded + first_cell;
  const auto* gain = static_cast<const Real*>(p.weights.norm_weight);
  const auto* shift = static_cast<const Real*>(p.weights.norm_bias);

  Real weight[kCellsPerTask];
  int64_t place[kCellsPerTask];
  for (int k = 0; k < count; ++k) {
    const auto s = static_cast<int>((first_cell + k) / side.padded);
    const auto residue = static_cast<int>((first_cell + k) % side.padded);
    const Cell cell{item, p.source_row(item, s), side.first + residue};
    const bool real = residue < side.count;
    weight[k] = real ? mask_of<Real>(p, cell) : 0;
    terms[k] = real ? count_term(p.normalise.convention, which, weight[k]) : 0;
    place[k] = side.offset(item, s, residue);
    Real* row = scratch + int64_t{k} * c;
    if (weight[k] == 0) {  // a masked cell may hold anything
      std::fill_n(row, c, Real(0));
      continue;
    }
    load_standardised<Arch>(p, cell, row);
    for (int e = 0; e < c; ++e) row[e] = shift ? row[e] * gain[e] + shift[e] : row[e] * gain[e];
  }

  Real* projected = scratch + int64_t{kCellsPerTask} * c;
  const DType type = p.operand_type;
  cpu_gemm({count,
            H,
            c,
            {scratch, type, c},
            {p.weights.weight[index], type, c, 0, true},
            {projected, type, H}});

  const auto* bias = static_cast<const Real*>(p.weights.bias[index]);
  for (int k = 0; k < count; ++k, projected += H) {
    Real* to = static_cast<Real*>(side.values) + place[k];
    for (int h = 0; h < H; ++h) {
      to[h * side.hidden_stride] = (bias ? projected[h] + bias[h] : projected[h]) * weight[k];
    }
  }
}

template <class Arch, class Real>
void project(const Setup& setup, const Problem& p) {
  const auto tasks_of = [&](const Projected& side) {
    return ceil_div(int64_t{p.depth} * side.padded, kCellsPerTask);
  };
  const int64_t a_tasks = tasks_of(p.side[0]), item_tasks = a_tasks + tasks_of(p.side[1]);
  parallel_for(p.items * item_tasks, setup.plan.device.threads, [&](int64_t task, int thread) {
    const int64_t part = task % item_tasks;
    const bool is_a = part < a_tasks;
    project_cells<Arch>(p, is_a ? Side::a : Side::b, static_cast<int>(task / item_tasks),
                        (is_a ? part : part - a_tasks) * kCellsPerTask,
                        static_cast<Real*>(setup.cells[thread]));
  });
}

}  // namespace scifuse::opm::cpu
