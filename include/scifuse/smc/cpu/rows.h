// A tile's states as rows in memory, and as the numbers that a model works on.
#pragma once

#include <algorithm>
#include <cstring>

#include "scifuse/smc/cpu/lanes.h"
#include "scifuse/smc/limits.h"

namespace scifuse::smc::cpu {

template <int Width, class Real>
SCIFUSE_INLINE void copy_row(Real* to, const Real* from) {
  if constexpr (Width * sizeof(Real) == 16) {
    // GCC's memcpy would move it as two integers.
    using Row [[gnu::vector_size(16), gnu::aligned(sizeof(Real))]] = Real;
    *reinterpret_cast<Row*>(to) = *reinterpret_cast<const Row*>(from);
  } else {
    std::memcpy(to, from, Width * sizeof(Real));
  }
}

// Row k is row index[k] of the array or, with no index, row k.
template <class Real>
struct Rows {
  const Real* data;
  int64_t row_stride;
  int64_t stride;
  int width;
  const int32_t* index = nullptr;

  SCIFUSE_INLINE const Real* operator[](int k) const {
    return data + (index ? index[k] : k) * row_stride;
  }

  // Copies `count` rows from `first` to dense ones of `size`, padded with zeros. `Width` is the
  // size to specialise for.
  template <int Width>
  SCIFUSE_INLINE void copy(int first, int count, Real* to, int64_t size) const {
    const Rows rows = *this;  // which the stores cannot then alias
    if (stride == 1 && width == Width && size == Width && row_stride == Width && index) {
      const int32_t* const sources = index + first;
#pragma GCC unroll 8
      for (int64_t k = 0; k < count; ++k)
        copy_row<Width>(to + k * Width, rows.data + int64_t{sources[k]} * Width);
      return;
    }
    int k = 0;
    if (stride == 1 && width >= size && (Width == 0 || width == Width)) {
      // A padded row spills into the next, which is written after it, so only the last is cut.
      const int64_t whole = Width > 0 ? Width : size;
      for (; k < count - 1; ++k) std::memcpy(to + k * size, rows[first + k], whole * sizeof(Real));
    }
    if (width < size) std::fill_n(to, count * size, Real(0));
    for (int64_t d = 0; d < smaller<int64_t>(width, size); ++d) {
      for (int r = k; r < count; ++r) to[r * size + d] = rows[first + r][d * rows.stride];
    }
  }
};

// Particles that are made ready together: enough that a row's store has retired before it is
// loaded, and few enough to stay in L1.
inline constexpr int kRun = 128;

// Hands out a tile's rows as SIMD batches, in order. Rows that are not dense pass through a buffer.
template <class V, int Width, int Batches>
class BatchReader {
 public:
  using Real = typename V::value_type;
  static constexpr int kCapacity = Width > 0 ? Width : kMaxComponents;
  using State = RegisterState<Abreast<V, Batches>, kCapacity>;

  SCIFUSE_INLINE BatchReader(const Rows<Real>& rows, int count)
      : rows_(rows),
        count_(count),
        in_place_(!rows.index && rows.stride == 1 && rows.width == Width && rows.row_stride == Width
                      ? count & -kRun
                      : 0) {}

  SCIFUSE_INLINE void begin_run(int first) {
    if constexpr (Width > 0) {
      if (first >= in_place_) refill(first);
      run_ = first < in_place_ ? rows_.data + first * Width : buffer_;
    }
  }

  // Lanes past the end are zero.
  SCIFUSE_INLINE void read(int k, State& state) const {
    if constexpr (Width > 0) {
      const Real* rows = run_ + k % unsigned{kRun} * Width;
      SCIFUSE_UNROLL
      for (int n = 0; n < Batches; ++n) {
        V own[Width];
        load_rows(rows + n * V::size * Width, own);
        SCIFUSE_UNROLL
        for (int d = 0; d < Width; ++d) batch_of(state.component[d], n) = own[d];
      }
    } else {
      Real column[V::size] = {};
      const int lanes = smaller(int{V::size}, count_ - k);
      for (int d = 0; d < round_up(rows_.width, 4); ++d) {
        for (int r = 0; r < lanes; ++r)
          column[r] = d < rows_.width ? rows_[k + r][d * rows_.stride] : 0;
        state.component[d] = V::load_unaligned(column);
      }
    }
  }

 private:
  SCIFUSE_COLD void refill(int k) {
    const int count = smaller(kRun, count_ - k);
    rows_.template copy<Width>(k, count, buffer_, Width);
    if (rows_.index && k + kRun < count_) {
      // Ancestors mostly rise, so the next ones lie here.
      prefetch(rows_[k + kRun], kRun * Width * sizeof(Real));
    }
    std::fill(buffer_ + count * Width, buffer_ + round_up(count, Batches * int{V::size}) * Width,
              Real(0));
  }

  Rows<Real> rows_;
  int count_;
  int in_place_;
  const Real* run_ = nullptr;
  alignas(64) Real buffer_[larger(Width, 1) * kRun];
};

// Writes a row for every lane of batch `n`.
template <int Width, class Real, class Number, int Capacity>
SCIFUSE_INLINE void store_state(Real* rows, int size, RegisterState<Number, Capacity>& state,
                                int n) {
  using V = typename Unpacked<Number>::V;
  if constexpr (Width > 0) {
    V own[Width];
    SCIFUSE_UNROLL
    for (int d = 0; d < Width; ++d) own[d] = batch_of(state.component[d], n);
    store_rows(rows, own);
  } else {
    Real column[V::size];
    for (int d = 0; d < size; ++d) {
      state.component[d].store_unaligned(column);
      for (int k = 0; k < int{V::size}; ++k) rows[k * size + d] = column[k];
    }
  }
}

}  // namespace scifuse::smc::cpu
