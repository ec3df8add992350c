// Moves particles' states, a row each, between global memory, shared memory and registers. A warp
// moves its own chunk of a block's rows, so only the warp need synchronise.
#pragma once

#include "scifuse/smc/cuda/shape.h"
#include "scifuse/smc/cuda/teams.cuh"

namespace scifuse::smc::cuda {

__device__ inline int chunk_start() { return warp_index() * kChunk; }
__device__ inline int striped_row(int k, int start = chunk_start()) {
  return start + 32 * k + lane_index();
}

// A thread's kItems consecutive entries.
template <class T>
__device__ Vector<T, kItems>& own_items(T* array) {
  return reinterpret_cast<Vector<T, kItems>*>(array)[threadIdx.x];
}

template <int N = kItems, class T>
__device__ Vector<T, N> splat(T value) {
  Vector<T, N> all;
  SCIFUSE_UNROLL
  for (T& each : all.element) each = value;
  return all;
}

// Rows in global memory.
template <class Real>
struct Rows {
  Real* data;
  int64_t row_stride;
  int64_t stride;
  int width;

  static __device__ Rows from(int64_t offset, const Strided& array, const Io<Real>& io) {
    return {static_cast<Real*>(const_cast<void*>(array.data)) + offset, array.stride[0],
            array.stride[1], io.state_size};
  }
  static __device__ Rows of(const Strided& array, const Io<Real>& io, uint32_t item) {
    return from(array.offset(io.batch, item), array, io);
  }
  static __device__ Rows dense(Real* data, int width) { return {data, width, 1, width}; }

  __device__ Real* at(uint32_t row, uint32_t d) const {
    return data + row * row_stride + d * stride;
  }

  // Whether every row is a whole number of aligned vectors of N.
  template <int N>
  __device__ bool in_vectors() const {
    const auto bits =
        static_cast<uint32_t>(reinterpret_cast<uint64_t>(data) / sizeof(Real) | row_stride | width);
    return stride == 1 && bits % N == 0;
  }

  template <int Width>
  __device__ bool is_dense() const {
    return width == Width && row_stride == Width &&
           in_vectors<smaller<int>(Width, 16 / sizeof(Real))>();
  }

  // Components past the last repeat it.
  template <int N>
  __device__ Vector<Real, N> components(int row, int first) const {
    Vector<Real, N> x;
    SCIFUSE_UNROLL
    for (int k = 0; k < N; ++k) x.element[k] = *at(row, smaller(first + k, width - 1));
    return x;
  }
};

// The N components from `first` of a row, given where each of its 16-byte pieces is.
template <int N, class Real, class PieceAt>
__device__ Vector<Real, N> load_pieces(int first, PieceAt piece_at) {
  constexpr int kVector = smaller<int>(N, 16 / sizeof(Real));
  Vector<Real, N> all;
  SCIFUSE_UNROLL
  for (int d = 0; d < N; d += kVector) {
    const auto piece = *reinterpret_cast<const Vector<Real, kVector>*>(piece_at(first + d));
    SCIFUSE_UNROLL
    for (int e = 0; e < kVector; ++e) all.element[d + e] = piece.element[e];
  }
  return all;
}

// at(k, d) points to component d of lane k's row.
template <class Real, int Width, int Lanes, class At>
__device__ auto load_state(At at) {
  RegisterState<Pack<Real, Lanes>, Width> state;
  SCIFUSE_UNROLL
  for (int k = 0; k < Lanes; ++k) {
    const auto row = load_pieces<Width, Real>(0, [&](int d) { return at(k, d); });
    SCIFUSE_UNROLL
    for (int d = 0; d < Width; ++d) state.component[d].lane[k] = row.element[d];
  }
  return state;
}

// Rows in shared memory, padded with zeros to `Width`. The order of a row's 16-byte pieces depends
// on its number, so that the same piece of eight neighbours lies in different banks.
template <class Real, int Width>
struct SharedRows {
  static constexpr int kVector = smaller<int>(Width, 16 / sizeof(Real));
  static constexpr unsigned kPieces = Width / kVector;

  Real* data;

  __device__ Real* at(int row, int d) const {
    return data + row * Width + (d ^ static_cast<int>(row / (8 / kPieces) % kPieces * kVector));
  }

  // A warp starts to fill `count` rows from `first`, from dense and aligned ones.
  __device__ void stage(const Real* from, int first, int count) const {
    constexpr unsigned kStep = 32 / kPieces;
    const unsigned d = lane_index() % kPieces * kVector, row = first + lane_index() / kPieces;
    SCIFUSE_UNROLL
    for (unsigned k = 0; k < count; k += kStep)
      copy_async<kVector * sizeof(Real)>(at(row + k % 8, d) + k / 8 * 8 * Width,
                                         from + row * Width + d + k * Width);
  }

  template <int N>
  __device__ Vector<Real, N> components(int row, int first) const {
    return load_pieces<N, Real>(first, [&](int d) { return at(row, d); });
  }

  template <int N>
  __device__ void set_components(int row, int first, const Vector<Real, N>& values) const {
    SCIFUSE_UNROLL
    for (int d = 0; d < N; d += kVector) {
      Vector<Real, kVector> piece;
      SCIFUSE_UNROLL
      for (int e = 0; e < kVector; ++e) piece.element[e] = values.element[d + e];
      store_shared(at(row, first + d), piece);
    }
  }

  template <int Lanes>
  __device__ auto load(const Pack<int, Lanes>& row) const {
    return load_state<Real, Width, Lanes>([&](int k, int d) { return at(row.lane[k], d); });
  }

  template <int Lanes>
  __device__ void store(const Pack<int, Lanes>& row,
                        const RegisterState<Pack<Real, Lanes>, Width>& state) const {
    SCIFUSE_UNROLL
    for (int k = 0; k < Lanes; ++k) {
      Vector<Real, Width> vector;
      SCIFUSE_UNROLL
      for (int d = 0; d < Width; ++d) vector.element[d] = state.component[d].lane[k];
      set_components(row.lane[k], 0, vector);
    }
  }
};

// A state that is loaded only when the model first reads it, so that it takes no registers, and may
// still be on its way, while the noise is drawn.
template <class Load>
struct LazyState {
  using State = decltype((*static_cast<Load*>(nullptr))());
  using Number = typename State::Number;

  __device__ explicit LazyState(Load load) : load_(load) {}

  __device__ const Number& operator[](int d) const {
    if (!loaded_) state_ = load_();
    loaded_ = true;
    return state_[d];
  }

 private:
  Load load_;
  mutable State state_;
  mutable bool loaded_ = false;
};

// Each lane's row of `from`, in registers and padded with zeros to `Width`.
template <int Width, class Real, int Lanes>
__device__ auto load_rows(const Rows<Real>& from, const Pack<int, Lanes>& row) {
  if (from.template is_dense<Width>()) {
    return load_state<Real, Width, Lanes>(
        [&](int k, int d) { return from.data + int64_t{row.lane[k]} * Width + d; });
  }
  RegisterState<Pack<Real, Lanes>, Width> state;
  SCIFUSE_UNROLL
  for (int k = 0; k < Lanes; ++k) {
    const Real* next = from.at(row.lane[k], 0);
    SCIFUSE_UNROLL
    for (int d = 0; d < Width; ++d, next += from.stride)
      state.component[d].lane[k] = d < from.width ? *next : 0;
  }
  return state;
}

// A warp writes those of the dense rows [chunk, chunk + kChunk) of `to` that lie in [begin, end),
// each from row source(row) of `from`, which must exist for all of them. `Width` is the row size to
// specialise for.
template <int Width, class Real, class From, class Source>
__device__ void copy_rows(Real* to, const From& from, int width, int chunk, int begin, int end,
                          Source source) {
  const auto copy = [&]<unsigned Pieces, unsigned N>() {
    using Piece = Vector<Real, N>;
    const unsigned pieces = Pieces > 0 ? Pieces : width / N;
    // Exact for the 2^16 pieces of a chunk of rows of at most 256.
    const unsigned reciprocal = (1 << 24) / pieces + 1;
    Piece* const target = reinterpret_cast<Piece*>(to) + chunk * pieces;
    const unsigned skipped = larger(begin - chunk, 0) * pieces,
                   count = larger(end - larger(begin, chunk), 0) * pieces;
    constexpr int kAtOnce = 4;
    const auto move = [&](unsigned first) {
      Piece moved[kAtOnce];
      SCIFUSE_UNROLL
      for (int k = 0; k < kAtOnce; ++k) {
        const unsigned e = first + 32 * k, row = Pieces > 0 ? e / pieces : e * reciprocal >> 24;
        moved[k] =
            *reinterpret_cast<const Piece*>(from.at(source(chunk + row), (e - row * pieces) * N));
      }
      SCIFUSE_UNROLL
      for (int k = 0; k < kAtOnce; ++k) {
        if (first + 32 * k - skipped < count) (target + first)[32 * k] = moved[k];
      }
    };
    SCIFUSE_NO_UNROLL
    for (unsigned first = 0; first < kChunk * pieces; first += 32 * kAtOnce)
      move(first + lane_index());
  };
  constexpr int kVector = 16 / sizeof(Real), kPiece = smaller(Width, kVector);
  if constexpr (Width > 0) {
    if (width == Width) return copy.template operator()<Width / kPiece, kPiece>();
  }
  if constexpr (Width == 0 || Width > kVector) {
    if (width % kVector == 0) return copy.template operator()<0, kVector>();
  }
  copy.template operator()<0, 1>();
}

// Writes value(row) for the chunk's rows below `count`.
template <class T, class Value>
__device__ void write_striped(T* to, int count, Value value, int start = chunk_start()) {
  const int first = striped_row(0, start);
  SCIFUSE_UNROLL
  for (int k = 0; k < kChunk; k += 32) {
    if (k < count - first) (to + first)[k] = value(first + k);
  }
}

}  // namespace scifuse::smc::cuda
