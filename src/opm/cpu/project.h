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

// Up to kCellsPerTask cells of one item, counted from `first` over [live s, `width` residues].
template <class Real>
struct Cells {
  int item, width;
  int64_t first;
  int count;
  Real weight[kCellsPerTask];

  // Calls visit(k, s, residue).
  template <class Visit>
  SCIFUSE_INLINE void for_each(Visit visit) const {
    auto s = static_cast<int>(first / width), residue = static_cast<int>(first % width);
    for (int k = 0; k < count; ++k) {
      visit(k, s, residue);
      if (++residue == width) residue = 0, ++s;
    }
  }
};

template <class Arch, class Real>
void normalise(const Problem& p, const Projected& side, Cells<Real>& cells, Real* rows) {
  const int64_t c = p.channels;
  cells.for_each([&](int k, int s, int residue) {
    const Cell cell{cells.item, p.source_row(cells.item, s), side.first + residue};
    cells.weight[k] = residue < side.count ? mask_of<Real>(p, cell) : 0;
    load_cell(p, cell, cells.weight[k], rows + k * c);
  });
  Real scales[kCellsPerTask];
  standardise<Arch>(p, rows, c, cells.count, cells.weight, scales);
  const auto* gain = static_cast<const Real*>(p.weights.norm_weight);
  const auto* shift = static_cast<const Real*>(p.weights.norm_bias);
  for (Real* row = rows; row < rows + cells.count * c; row += c) {
    for (int e = 0; e < c; ++e) row[e] = shift ? row[e] * gain[e] + shift[e] : row[e] * gain[e];
  }
}

template <class Arch, class Real>
void project_side(const Problem& p, Side which, const Cells<Real>& cells, Real* rows) {
  const int index = std::to_underlying(which), c = p.channels, H = p.hidden;
  const Projected& side = p.side[index];
  const DType type = p.operand_type;
  Real* const projected = rows + int64_t{kCellsPerTask} * c;
  cpu_gemm({cells.count,
            H,
            c,
            {rows, type, c},
            {p.weights.weight[index], type, c, 0, true},
            {projected, type, H}});

  const auto* bias = static_cast<const Real*>(p.weights.bias[index]);
  cells.for_each([&](int k, int s, int residue) {
    if (residue >= side.padded) return;
    const Real weight = cells.weight[k], *from = projected + int64_t{k} * H;
    static_cast<Real*>(side.counts)[(int64_t{cells.item} * p.depth + s) * side.padded + residue] =
        residue < side.count ? count_term(p.normalise.convention, which, weight) : 0;
    Real* to = static_cast<Real*>(side.values) + side.offset(cells.item, s, residue);
    for (int h = 0; h < H; ++h)
      to[h * side.hidden_stride] = (bias ? from[h] + bias[h] : from[h]) * weight;
  });
}

// For sides that have the same residues.
template <class Arch, class Real>
void project(const Setup& setup, const Problem& p, std::initializer_list<Side> sides) {
  int width = 0;
  for (const Side which : sides) width = larger(width, p.side[std::to_underlying(which)].padded);
  const int64_t tasks = ceil_div(int64_t{p.depth} * width, kCellsPerTask);
  parallel_for(p.items * tasks, setup.plan.device.threads, [&](int64_t task, int thread) {
    const auto item = static_cast<int>(task / tasks);
    const int64_t first = task % tasks * kCellsPerTask,
                  left = int64_t{p.live_part(item).depth} * width - first;
    if (left <= 0) return;
    Cells<Real> cells{item, width, first, static_cast<int>(smaller<int64_t>(kCellsPerTask, left))};
    auto* const rows = static_cast<Real*>(setup.cells[thread]);
    normalise<Arch>(p, p.side[std::to_underlying(*sides.begin())], cells, rows);
    for (const Side which : sides) project_side<Arch>(p, which, cells, rows);
  });
}

template <class Arch, class Real>
void project(const Setup& setup, const Problem& p) {
  if (p.side[0].first == p.side[1].first && p.side[0].count == p.side[1].count)
    return project<Arch, Real>(setup, p, {Side::a, Side::b});
  for (const Side which : {Side::a, Side::b}) project<Arch, Real>(setup, p, {which});
}

}  // namespace scifuse::opm::cpu
