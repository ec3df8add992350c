// The built-in model at run-time size, on a GPU. A block holds a span's states (span.cuh) twice in
// shared memory, before and after, each padded with zeros to a multiple of 16 components. Products
// are on the tensor cores: a warp takes a few rows and 32 columns of the result at a time, and
// reads its part of the matrix straight from the cache.
#pragma once

#include "runtime/tensor_cores.cuh"
#include "scifuse/smc/cuda/span.cuh"
#include "scifuse/smc/linear_gaussian.h"

namespace scifuse::smc::cuda {

template <class Real>
class WideLinearGaussian : public LinearGaussian<Real, 0> {
 public:
  using Base = LinearGaussian<Real, 0>;
  using Base::Base;

  template <class Weigh>
  __device__ void advance_span(const Span<Real>& span, Weigh weigh) const {
    const int pitch = SpanShape::row_bytes(at_.state_size, sizeof(Real)) / int{sizeof(Real)};
    const Buffer before{span.memory(), pitch, span.capacity},
        after{span.memory() + span.capacity * pitch, pitch, span.capacity};
    if (span.ancestors) {
      for (int row = BlockTeam::rank(); row < span.capacity; row += BlockTeam::size())
        sources(span, after)[row] = span.source(row);
      __syncthreads();
    }
    if (span.predict) {
      predict(span, before, after);
    } else {
      fetch(span, after);
      await_copies();
    }
    __syncthreads();
    flush(span, after);
    measure(span, after, before.data, weigh);
  }

 private:
  using Base::at_;
  using Base::scratch_;
  using Layout = LinearGaussianLayout<0>;
  using Four = Vector<Real, 4>;
  using Eight = Vector<Real, 8>;
  static constexpr int kVector = 16 / sizeof(Real), kColumns = 32;
  // Of 16 rows, in a warp's product. More share each part of the matrix, but need registers.
  static constexpr int kHeights = 8 / sizeof(Real);
  static_assert(Layout::kPanel == 8);

  struct Buffer {
    Real* data;
    int pitch;
    int rows;  // a power of two

    template <int N>
    __device__ Vector<Real, N>& at(int row, int column) const {
      return *reinterpret_cast<Vector<Real, N>*>(data + row * pitch + column);
    }
  };

  template <int N>
  __device__ Vector<Real, N> known(int offset) const {
    return *reinterpret_cast<const Vector<Real, N>*>(scratch_ + offset);
  }

  // Calls visit.template operator()<N>(row, column) for each piece of N, in the order of memory.
  template <class Visit>
  static __device__ void for_each_piece(int rows, int width, bool in_vectors, Visit visit) {
    const auto walk = [&]<unsigned N>() {
      // Exact, as there are at most 2^16 pieces.
      const unsigned pieces = width / N, reciprocal = (1 << 24) / pieces + 1;
#pragma unroll 4
      for (unsigned e = BlockTeam::rank(); e < rows * pieces; e += BlockTeam::size()) {
        const unsigned row = e * reciprocal >> 24;
        visit.template operator()<N>(row, (e - row * pieces) * N);
      }
    };
    if (in_vectors) return walk.template operator()<kVector>();
    walk.template operator()<1>();
  }

  // Calls visit(row, column) for each group of four components.
  template <class Visit>
  __device__ void for_each_group(const Buffer& buffer, Visit visit) const {
    const int shift = __ffs(buffer.rows) - 1;
#pragma unroll 2
    for (int e = BlockTeam::rank(); e < buffer.rows * at_.pitch() / 4; e += BlockTeam::size())
      visit(e & (buffer.rows - 1), 4 * (e >> shift));
  }

  static __device__ int* sources(const Span<Real>& span, const Buffer& either) {
    return reinterpret_cast<int*>(span.memory() + 2 * either.rows * either.pitch);
  }

  // It is only started.
  __device__ void fetch(const Span<Real>& span, const Buffer& to) const {
    const Rows<Real> from = span.from;
    const int D = at_.state_size;
    const auto copy = [&](auto source) {
      for_each_piece(to.rows, D, from.template in_vectors<kVector>(),
                     [&]<int N>(int row, int column) {
                       copy_async<N * sizeof(Real)>(&to.template at<N>(row, column),
                                                    from.at(source(row), column));
                     });
    };
    if (span.ancestors) {
      copy([rows = sources(span, to)](int row) { return rows[row]; });
    } else {
      copy([&](int row) { return span.particle(row); });
    }
    for (int row = BlockTeam::rank(); row < to.rows; row += BlockTeam::size()) {
      SCIFUSE_NO_UNROLL
      for (int d = D; d < at_.pitch();) {
        if (d % 4 == 0) {
          to.template at<4>(row, d) = {};
          d += 4;
        } else {
          to.template at<1>(row, d++) = {};
        }
      }
    }
  }

  __device__ void flush(const Span<Real>& span, const Buffer& from) const {
    const int D = at_.state_size;
    Real* const to = span.to + int64_t{span.first} * D;
    for_each_piece(span.count, D, D % kVector == 0, [&]<int N>(int row, int column) {
      *reinterpret_cast<Vector<Real, N>*>(to + row * D + column) = from.template at<N>(row, column);
    });
  }

  __device__ Four normals(const Span<Real>& span, int row, int column) const {
    Four z{};
    if (column >= at_.state_size) return z;
    if (span.normals.data) return span.normals.template components<4>(span.particle(row), column);
    draw_normals<Real, uint32_t>(span.stream, span.first + row, column / 4, z.element);
    return z;
  }

  __device__ void predict(const Span<Real>& span, const Buffer& before, const Buffer& after) const {
    const bool correlated = scratch_[Layout::kProcessCorrelated] != 0;
    if (!correlated) fetch(span, before);
    for_each_group(after, [&](int row, int column) {
      const Four deviation = known<4>(at_.deviation + column);
      Four sum = known<4>(at_.drift + column);
      const Four z = normals(span, row, column);
      if (correlated) {
        before.template at<4>(row, column) = z;
      } else {
        SCIFUSE_UNROLL
        for (int e = 0; e < 4; ++e)
          sum.element[e] = Math<Real>::mul_add(deviation.element[e], z.element[e], sum.element[e]);
      }
      after.template at<4>(row, column) = sum;
    });
    // First by Q's factor, if the noise is correlated, and then by A.
    SCIFUSE_NO_UNROLL
    for (bool by_A = !correlated;; by_A = true) {
      await_copies();
      __syncthreads();
      if (by_A && scratch_[Layout::kCoupled] == 0) return add_diagonal(before, after);
      const Real* const matrix = scratch_ + (by_A ? at_.A : at_.Q);
      multiply<4>(
          before, at_.pitch(), at_.pitch(), [&](int column) { return matrix + column; },
          [&](int row, int column, const Eight& product) {
            if (column >= at_.pitch()) return;
            Eight sum = after.template at<8>(row, column);
            SCIFUSE_UNROLL
            for (int e = 0; e < 8; ++e) sum.element[e] += product.element[e];
            after.template at<8>(row, column) = sum;
          });
      if (by_A) return;
      __syncthreads();
      fetch(span, before);
    }
  }

  __device__ void add_diagonal(const Buffer& before, const Buffer& after) const {
    for_each_group(after, [&](int row, int column) {
      const Four x = before.template at<4>(row, column);
      Four sum = after.template at<4>(row, column);
      SCIFUSE_UNROLL
      for (int e = 0; e < 4; ++e) {
        const Real factor = scratch_[at_.A + (column + e) * (at_.pitch() + 1)];
        sum.element[e] = Math<Real>::mul_add(factor, x.element[e], sum.element[e]);
      }
      after.template at<4>(row, column) = sum;
    });
  }

  // `parts` has room for each row's sum of squares over each kColumns observed components.
  template <class Weigh>
  __device__ void measure(const Span<Real>& span, const Buffer& states, Real* parts,
                          Weigh weigh) const {
    if (at_.observation_size <= kColumns / 2) {
      sum_squares<2>(states, parts);
    } else {
      sum_squares<4>(states, parts);
    }
    __syncthreads();
    SCIFUSE_NO_UNROLL
    for (int row = BlockTeam::rank(); row < span.count; row += BlockTeam::size()) {
      Real squares = scratch_[Layout::kProcessFailure];
      SCIFUSE_NO_UNROLL
      for (int o = 0; o < at_.observation_size; o += kColumns)
        squares += parts[o / kColumns * states.rows + row];
      weigh(span.first + row, squares * Real(-0.5));
    }
    __syncthreads();
  }

  template <int Tiles>
  __device__ void sum_squares(const Buffer& states, Real* parts) const {
    const int observed = at_.padded_observation;
    multiply<Tiles>(
        states, observed, Layout::kPanel, [&](int o) { return scratch_ + at_.C(o, 0); },
        [&](int row, int o, const Vector<Real, 2 * Tiles>& product) {
          Real squares = 0;
          if (o < observed) {
            const auto intercept = known<2 * Tiles>(at_.intercept(o)),
                       precision = known<2 * Tiles>(at_.precision(o));
            SCIFUSE_UNROLL
            for (int e = 0; e < 2 * Tiles; ++e) {
              const Real scaled =
                  (intercept.element[e] + product.element[e]) * precision.element[e];
              squares = Math<Real>::mul_add(scaled, scaled, squares);
            }
          }
          squares = warp_sum(squares, 4);
          if (lane_in_quad() == 0) parts[o / kColumns * states.rows + row] = squares;
        });
  }

  // A warp takes 8 Tiles of the matrix's `columns` at a time. It has a row for each padded
  // component, `pitch` apart, and runs of Tiles from column_at(c). Whole warps call take(row, c, 2
  // Tiles columns of the product), where c may be past the end.
  template <int Tiles, class ColumnAt, class Take>
  __device__ void multiply(const Buffer& states, int columns, int pitch, ColumnAt column_at,
                           Take take) const {
    using Run = Vector<Real, Tiles>;
    using Factor = Operand<Real, kVector>;
    const int g = quad_index(), t = lane_in_quad(), down = states.rows / (16 * kHeights);
    SCIFUSE_NO_UNROLL
    for (int task = uniform_warp_index(); task < down * ceil_div(columns, 8 * Tiles);
         task += warp_count()) {
      const int top = task % down * 16 * kHeights + g, left = task / down * 8 * Tiles;
      // The lane brings a column to each product, and so receives neighbours.
      const Real* matrix =
          column_at(left + Tiles * g < columns ? left + Tiles * g : 0) + kVector * t * pitch;
      Run next[kVector];
      const auto load = [&] {
        SCIFUSE_UNROLL
        for (int e = 0; e < kVector; ++e)
          next[e] = *reinterpret_cast<const Run*>(matrix + e * pitch);
        matrix += 4 * kVector * pitch;
      };
      load();
      Real sums[kHeights][Tiles][4] = {};
      SCIFUSE_NO_UNROLL
      for (int first = 0; first < at_.state_size; first += 4 * kVector) {
        Factor factors[Tiles];
        SCIFUSE_UNROLL
        for (int n = 0; n < Tiles; ++n) {
          Vector<Real, kVector> column;
          SCIFUSE_UNROLL
          for (int e = 0; e < kVector; ++e) column.element[e] = next[e].element[n];
          factors[n] = Factor(column);
        }
        if (first + 4 * kVector < at_.state_size) load();
        SCIFUSE_UNROLL
        for (int m = 0; m < kHeights; ++m) {
          const Factor upper(states.template at<kVector>(top + 16 * m, first + kVector * t)),
              lower(states.template at<kVector>(top + 16 * m + 8, first + kVector * t));
          SCIFUSE_UNROLL
          for (int n = 0; n < Tiles; ++n) mma(sums[m][n], upper, lower, factors[n]);
        }
      }
      SCIFUSE_UNROLL
      for (int r = 0; r < 2 * kHeights; ++r) {
        Vector<Real, 2 * Tiles> product;
        SCIFUSE_UNROLL
        for (int e = 0; e < 2 * Tiles; ++e)
          product.element[e] = sums[r / 2][e % Tiles][r % 2 * 2 + e / Tiles];
        take(top + 8 * r, left + 2 * Tiles * t, product);
      }
    }
  }
};

}  // namespace scifuse::smc::cuda
