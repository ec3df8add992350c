// Loops over one cell's or one pair's channels.
#pragma once

#include <xsimd/xsimd.hpp>

#include "opm/element.h"
#include "opm/problem.h"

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

// Loads a cell with mean 0 and variance 1, and returns what it was multiplied by.
template <class Arch, class Real>
Real load_standardised(const Problem& p, const Cell& cell, Real* row) {
  const int c = p.channels;
  load_row(row, p.msa.data, p.msa_type, p.offset_of(p.msa, cell), p.msa.stride[2], c);
  const Real mean = mean_of<Arch>(row, c);
  const Real squares =
      sum_over<Arch>(row, row, c, [&](auto x, auto) { return (x - mean) * (x - mean); });
  const Real scale = 1 / std::sqrt(squares / static_cast<Real>(c) + static_cast<Real>(p.norm_eps));
  for (int k = 0; k < c; ++k) row[k] = (row[k] - mean) * scale;
  return scale;
}

}  // namespace scifuse::opm::cpu
