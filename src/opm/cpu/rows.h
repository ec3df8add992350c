// Loops over one cell's or one pair's channels.
#pragma once

#include <algorithm>
#include <span>
#include <xsimd/xsimd.hpp>

#include "opm/element.h"
#include "opm/setup.h"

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

// Stores value(k) for each k.
template <class Value>
SCIFUSE_INLINE void store_row(void* data, DType type, int64_t first, int count, Value value) {
  with_floating(type, [&]<class To>() __attribute__((always_inline)) {
    To* to = static_cast<To*>(data) + first;
    for (int k = 0; k < count; ++k) to[k] = convert<To>(value(k));
  });
}

// The sum of term(x, y) over two rows. `term` takes batches or scalars.
template <class Arch, class Real, class Term>
SCIFUSE_INLINE Real sum_over(const Real* x, const Real* y, int count, Term term) {
  using V = xsimd::batch<Real, Arch>;
  V partial(0);
  int k = 0;
  for (; k + int{V::size} <= count; k += V::size)
    partial += term(V::load_unaligned(x + k), V::load_unaligned(y + k));
  Real sum = xsimd::reduce_add(partial);
  for (; k < count; ++k) sum += term(x[k], y[k]);
  return sum;
}

template <class Arch, class Real>
SCIFUSE_INLINE Real mean_of(const Real* row, int count) {
  return sum_over<Arch>(row, row, count, [](auto x, auto) { return x; }) / static_cast<Real>(count);
}

template <class Real>
SCIFUSE_INLINE Real mask_of(const Problem& p, const Cell& cell) {
  return p.mask.data ? load_element<Real>(p.mask.data, p.mask_type, p.offset_of(p.mask, cell)) : 1;
}

// A masked cell may hold anything, and loads as zeros.
template <class Real>
SCIFUSE_INLINE void load_cell(const Problem& p, const Cell& cell, Real weight, Real* row) {
  if (weight == 0) return std::fill(row, row + p.channels, Real(0));
  load_row(row, p.msa.data, p.msa_type, p.offset_of(p.msa, cell), p.msa.stride[2], p.channels);
}

// Gives up to kCellsPerTask rows mean 0 and variance 1, and leaves what each was multiplied by: 0
// if it has no weight. Each stage is a loop of its own, since a row's would be one long chain.
template <class Arch, class Real>
void standardise(const Problem& p, Real* rows, int64_t pitch, int count, const Real* weight,
                 Real* scale) {
  const int c = p.channels;
  Real means[kCellsPerTask];
  for (int k = 0; k < count; ++k) means[k] = mean_of<Arch>(rows + k * pitch, c);
  for (int k = 0; k < count; ++k) {
    const Real *row = rows + k * pitch, mean = means[k];
    scale[k] = sum_over<Arch>(row, row, c, [&](auto x, auto) { return (x - mean) * (x - mean); });
  }
  const auto eps = static_cast<Real>(p.norm_eps);
  for (int k = 0; k < count; ++k) scale[k] = 1 / std::sqrt(scale[k] / static_cast<Real>(c) + eps);
  for (int k = 0; k < count; ++k) {
    const Real mean = means[k], factor = scale[k] = weight[k] == 0 ? 0 : scale[k];
    for (Real& x : std::span(rows + k * pitch, c)) x = (x - mean) * factor;
  }
}

}  // namespace scifuse::opm::cpu
