// Reads a custom model's arrays at indices that are numbers, one for each lane.
#pragma once

#include "scifuse/smc/custom_params.h"
#include "scifuse/smc/elementary.h"

namespace scifuse::smc::fn {

// One filter's part of an array.
struct Table {
  const ModelArray& array;
  int64_t offset;

  template <class T>
  SCIFUSE_INLINE int64_t place(T i, T j) const {
    return offset + static_cast<int>(i) * array.strided.stride[0] +
           static_cast<int>(j) * array.strided.stride[1];
  }

  template <class T>
  SCIFUSE_INLINE T read(int64_t at) const {
    const void* data = array.strided.data;
    return array.single ? static_cast<T>(static_cast<const float*>(data)[at])
                        : static_cast<T>(static_cast<const double*>(data)[at]);
  }
};

SCIFUSE_INLINE double scalar(const Table& table) {
  return table.array.strided.data ? table.read<double>(table.offset) : table.array.number;
}

#ifndef __CUDACC__
// Lane by lane, which is as fast as the processors' own gathers, and takes 64-bit offsets.
template <class T, class Arch, class V = xsimd::batch<T, Arch>>
SCIFUSE_INLINE V gather(const Table& table, const xsimd::batch<T, Arch>& i, const V& j) {
  T rows[V::size], columns[V::size];
  i.store_unaligned(rows);
  j.store_unaligned(columns);
  const auto from =
      [&]<class Stored, std::size_t... K>(const Stored* data, std::index_sequence<K...>)
          __attribute__((always_inline)) {
            return V(static_cast<T>(data[table.place(rows[K], columns[K])])...);
          };
  constexpr std::make_index_sequence<V::size> kLanes;
  const void* data = table.array.strided.data;
  return table.array.single ? from(static_cast<const float*>(data), kLanes)
                            : from(static_cast<const double*>(data), kLanes);
}
#endif

// The cell that holds (i, j), or `outside` if none does. NaN if either index is.
template <class V>
SCIFUSE_SHARED V entry(const Table& table, const V& i, const V& j, const V& outside) {
  using Real = typename Math<V>::Real;
  const auto within = [&](const V& index, int axis) {
    return index >= V(0) && index < V(static_cast<Real>(table.array.size[axis]));
  };
  const Mask<V> inside = within(i, 0) && within(j, 1);
  V found = where(i == i && j == j, outside, nan<V>());  // NOLINT(misc-redundant-expression)
  if constexpr (kIsScalar<V>) {
    if (inside) found = table.read<V>(table.place(i, j));
  } else if (any_of(inside)) {
    found = where(inside, gather(table, where(inside, i, V(0)), where(inside, j, V(0))), found);
  }
  return found;
}

// Whether any entry of a row is not NaN.
SCIFUSE_INLINE bool is_observed(const Table& table, double row) {
  if (row >= table.array.size[0]) return false;
  SCIFUSE_NO_UNROLL
  for (int k = 0; k < table.array.size[1]; ++k) {
    if (!is_nan(table.read<double>(table.place<double>(row, k)))) return true;
  }
  return false;
}

}  // namespace scifuse::smc::fn
