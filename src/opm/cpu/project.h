// The CPU's first pass: layer norm, one side's projection, the mask and the count terms.
#pragma once

#include <algorithm>
#include <xsimd/xsimd.hpp>

#include "opm/element.h"
#include "opm/gemm.h"
#include "opm/layout.h"

namespace scifuse::opm::cpu {

template <class Real>
SCIFUSE_INLINE void load_row(Real* to, const void* data, DType type, int64_t first, int64_t stride,
                             int count) {
  with_floating(type, [&]<class From>() __attribute__((always_inline)) {
    const From* from = static_cast<const From*>(data) + first;
    if (stride == 1) {
      for (int k = 0; k < count; ++k) to[k] = convert<Real>(from[k]);
    } else {
      for (int k = 0; k < count; ++k) to[k] = convert<Real>(from[k * stride]);
    }
  });
}

// The sum of term(x) over a row. `term` takes a batch or a scalar.
template <class Arch, class Real, class Term>
SCIFUSE_INLINE Real sum_over(const Real* row, int count, Term term) {
  using V = xsimd::batch<Real, Arch>;
  V partial(0);
  int k = 0;
  for (; k + int{V::size} <= count; k += V::size) partial += term(V::load_unaligned(row + k));
  Real sum = xsimd::reduce_add(partial);
  for (; k < count; ++k) sum += term(row[k]);
  return sum;
}

template <class Arch, class Real>
void normalise_row(const Problem& p, Real* row) {
  const int c = p.channels;
  const Real mean = sum_over<Arch>(row, c, [](auto x) { return x; }) / static_cast<Real>(c);
  const Real squares = sum_over<Arch>(row, c, [&](auto x) { return (x - mean) * (x - mean); });
  const Real scale = 1 / std::sqrt(squares / static_cast<Real>(c) + static_cast<Real>(p.norm_eps));
  const auto* weight = static_cast<const Real*>(p.weights.norm_weight);
  for (int k = 0; k < c; ++k) row[k] = (row[k] - mean) * scale * weight[k];
  if (const auto* bias = static_cast<const Real*>(p.weights.norm_bias)) {
    for (int k = 0; k < c; ++k) row[k] += bias[k];
  }
}

// Up to kCellsPerTask cells of one item, counted from `first_cell` over [s, padded residue].
template <class Arch, class Real>
void project_cells(const Call& call, const Problem& p, Side which, int item, int64_t first_cell,
                   Real* scratch) {
  const int index = static_cast<int>(which), c = p.channels, H = p.hidden;
  const Projected& side = p.side[index];
  const int64_t cells = int64_t{p.depth} * side.padded;
  const auto count = static_cast<int>(smaller<int64_t>(kCellsPerTask, cells - first_cell));
  const int64_t msa = p.msa.offset(p.batch, p.first_item + item);
  const int64_t mask = p.mask.offset(p.batch, p.first_item + item);
  Real* terms = static_cast<Real*>(side.counts) + item * cells + first_cell;

  Real weight[kCellsPerTask];
  int64_t place[kCellsPerTask];
  for (int k = 0; k < count; ++k) {
    const auto s = static_cast<int>((first_cell + k) / side.padded);
    const auto residue = static_cast<int>((first_cell + k) % side.padded);
    const int64_t n = side.first + residue;
    const int64_t at = mask + s * p.mask.stride[0] + n * p.mask.stride[1];
    const bool real = residue < side.count;
    weight[k] = !real ? 0 : p.mask.data ? load_element<Real>(p.mask.data, p.mask_type, at) : 1;
    terms[k] = real ? count_term(p.normalise.convention, which, weight[k]) : 0;
    place[k] = side.offset(item, s, residue);
    Real* row = scratch + int64_t{k} * c;
    if (weight[k] == 0) {  // a masked cell may hold anything
      std::fill_n(row, c, Real(0));
      continue;
    }
    load_row(row, p.msa.data, p.msa_type, msa + s * p.msa.stride[0] + n * p.msa.stride[1],
             p.msa.stride[2], c);
    normalise_row<Arch>(p, row);
  }

  Real* projected = scratch + int64_t{kCellsPerTask} * c;
  const DType type = call.types.operand;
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

}  // namespace scifuse::opm::cpu
