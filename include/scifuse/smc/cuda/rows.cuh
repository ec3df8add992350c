// Moves particles' states, a row each, between global memory, shared memory and registers.
#pragma once

#include "scifuse/smc/cuda/block.cuh"
#include "scifuse/smc/cuda/shape.h"

namespace scifuse::smc::cuda {

// `Bytes` is 4, 8 or 16. The copy is complete after await_copies().
template <int Bytes>
__device__ void copy_async(void* shared, const void* global) {
  const uint32_t address = shared_address(shared);
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(global));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(address), "l"(global),
                 "n"(Bytes));
  }
}

__device__ inline void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A tile's rows of an input.
template <class Real>
struct Rows {
  const Real* data;
  int64_t row_stride;
  int64_t stride;
  int width;

  __device__ Rows(const Strided& array, const StepIo<Real>& io, int64_t item, int tile)
      : data(array.data ? array.at<Real>(io.batch, item) + tile * kTile * array.stride[0] : nullptr),
        row_stride(array.stride[0]),
        stride(array.stride[1]),
        width(io.state_size) {}
  __device__ Rows(const Real* first, int64_t pitch, int size)
      : data(first), row_stride(pitch), stride(1), width(size) {}

  __device__ const Real* at(int row, int d) const { return data + row * row_stride + d * stride; }

  // Whether every row is a whole number of aligned vectors of N.
  template <int N>
  __device__ bool in_vectors() const {
    return stride == 1 && width % N == 0 && row_stride % N == 0 &&
           is_aligned(data, alignof(Vector<Real, N>));
  }
};

// Rows of `Width` in shared memory.
template <class Real, int Width>
struct SharedRows {
  static constexpr int kVector = smaller<int>(Width, 16 / sizeof(Real));
  static constexpr int kPitch = shared_pitch<Real>(Width);
  using Piece = Vector<Real, kVector>;

  Real* data;

  __device__ void stage(const Rows<Real>& source, int count) const {
    const int thread = BlockTeam::rank(), threads = BlockTeam::size();
    if (source.template in_vectors<kVector>()) {
      constexpr int kPieces = Width / kVector;
      const int d = thread % kPieces * kVector, step = threads / kPieces;
      const Real* from = source.at(thread / kPieces, d);
      SCIFUSE_NO_UNROLL
      for (int row = thread / kPieces; row < count; row += step, from += step * source.row_stride) {
        if (d < source.width) {
          copy_async<sizeof(Piece)>(data + row * kPitch + d, from);
        } else {
          *reinterpret_cast<Piece*>(data + row * kPitch + d) = Piece{};
        }
      }
      return;
    }
    const int d = thread % Width;
    SCIFUSE_NO_UNROLL
    for (int row = thread / Width; row < count; row += threads / Width) {
      if (d < source.width) {
        copy_async<sizeof(Real)>(data + row * kPitch + d, source.at(row, d));
      } else {
        data[row * kPitch + d] = 0;
      }
    }
  }

  // To contiguous rows of `width`.
  __device__ void copy_out(Real* to, int count, int width) const {
    const int thread = BlockTeam::rank(), threads = BlockTeam::size();
    const auto copy = [&]<int N>() {
      using Moved = Vector<Real, N>;
      constexpr int kPieces = Width / N;
      const int d = thread % kPieces * N;
      SCIFUSE_NO_UNROLL
      for (int row = thread / kPieces; row < count && d < width; row += threads / kPieces) {
        *reinterpret_cast<Moved*>(to + row * width + d) =
            *reinterpret_cast<const Moved*>(data + row * kPitch + d);
      }
    };
    if (width % kVector == 0) {
      copy.template operator()<kVector>();
    } else {
      copy.template operator()<1>();
    }
  }

  template <int Lanes>
  __device__ auto load(const Pack<int, Lanes>& row) const {
    RegisterState<Pack<Real, Lanes>, Width> state;
    SCIFUSE_UNROLL
    for (int k = 0; k < Lanes; ++k) {
      const auto vector = *reinterpret_cast<const Vector<Real, Width>*>(data + row.lane[k] * kPitch);
      SCIFUSE_UNROLL
      for (int d = 0; d < Width; ++d) state.component[d].lane[k] = vector.element[d];
    }
    return state;
  }

  template <int Lanes>
  __device__ void store(const Pack<int, Lanes>& row,
                        const RegisterState<Pack<Real, Lanes>, Width>& state) const {
    SCIFUSE_UNROLL
    for (int k = 0; k < Lanes; ++k) {
      Vector<Real, Width> vector;
      SCIFUSE_UNROLL
      for (int d = 0; d < Width; ++d) vector.element[d] = state.component[d].lane[k];
      *reinterpret_cast<Vector<Real, Width>*>(data + row.lane[k] * kPitch) = vector;
    }
  }
};

// The state of each lane's particle, left in global memory.
template <class Real, int Lanes>
struct MemoryState {
  using Number = Pack<Real, Lanes>;
  Pack<Real*, Lanes> row;
  int64_t stride;

  __device__ MemoryState(const Rows<Real>& rows, const Pack<int, Lanes>& index)
      : stride(rows.stride) {
    SCIFUSE_UNROLL
    for (int k = 0; k < Lanes; ++k) row.lane[k] = const_cast<Real*>(rows.at(index.lane[k], 0));
  }
  __device__ Number operator[](int d) const {
    return Number::from([&](int k) { return row.lane[k][d * stride]; });
  }
  __device__ void set(int d, const Number& value) const {
    SCIFUSE_UNROLL
    for (int k = 0; k < Lanes; ++k) row.lane[k][d * stride] = value.lane[k];
  }
};

// Standard normals for each lane's particle: the caller's if given, else drawn.
template <class Real, int Lanes>
struct Noise {
  const Stream& stream;
  const Rows<Real>& given;
  int first_particle;
  Pack<int, Lanes> row;

  __device__ void normals(int group, Pack<Real, Lanes> (&z)[4]) const {
    Vector<Real, 4> four[Lanes];
    if (!given.data) {
      SCIFUSE_UNROLL
      for (int k = 0; k < Lanes; ++k) {
        draw_normals<Real, uint32_t>(stream, first_particle + row.lane[k], group, four[k].element);
      }
    } else if (given.template in_vectors<4>()) {
      SCIFUSE_UNROLL
      for (int k = 0; k < Lanes; ++k) {
        const Real* from = given.at(row.lane[k], 4 * group);
        four[k] = *reinterpret_cast<const Vector<Real, 4>*>(from);
      }
    } else {
      SCIFUSE_UNROLL
      for (int e = 0; e < 4 * Lanes; ++e) {
        const int k = e / 4, d = 4 * group + e % 4;
        four[k].element[e % 4] = d < given.width ? *given.at(row.lane[k], d) : 0;
      }
    }
    SCIFUSE_UNROLL
    for (int e = 0; e < 4 * Lanes; ++e) z[e % 4].lane[e / 4] = four[e / 4].element[e % 4];
  }
};

}  // namespace scifuse::smc::cuda
