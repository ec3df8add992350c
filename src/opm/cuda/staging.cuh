// The two projections' weights, for kernels whose warps read them again for every 16 cells. A
// warp's operand lies in eight lines, which shared memory serves several times faster than L1.
#pragma once

#include "opm/cuda/mma.cuh"
#include "runtime/launch.h"

namespace scifuse::opm {

// Neighbouring rows then fall in different banks.
template <class T>
SCIFUSE_INLINE constexpr int staged_pitch(int columns) {
  return sizeof(T) == 2 ? columns | 32 : columns + 16 / int{sizeof(T)};
}

// Wherever they are.
template <class T>
struct Matrices {
  const T* of_side[2];
  int pitch;

  __device__ Eight<T> load(int side, int row, int column) const {
    return load_vector<T>(side == 0 ? of_side[0] : of_side[1], row * pitch + column);
  }
};

// In shared memory, at offsets that are known to the compiler.
template <class T, int Columns>
struct StagedMatrices {
  int rows;

  __device__ Eight<T> load(int side, int row, int column) const {
    extern __shared__ __align__(16) unsigned char memory[];
    return load_vector<T>(memory, (side * rows + row) * staged_pitch<T>(Columns) + column);
  }
};

template <class T>
class Staging {
 public:
  Staging(const void* const (&matrices)[2], int rows, int columns)
      : given_{{static_cast<const T*>(matrices[0]), static_cast<const T*>(matrices[1])}, columns},
        rows_(rows),
        pitch_(staged_pitch<T>(columns)) {}

  // Larger ones stay where they are.
  SCIFUSE_INLINE int shared_bytes() const {
    const int64_t bytes = int64_t{2} * rows_ * pitch_ * sizeof(T);
    return bytes <= 96 << 10 ? static_cast<int>(bytes) : 0;
  }

  __device__ const Matrices<T>& in_place() const { return given_; }

  // By the whole block, once. meanwhile() runs as they arrive. `Columns`, if not 0, is theirs, and
  // promises that they fit.
  template <int Columns, class Meanwhile>
  __device__ auto stage(Meanwhile meanwhile) const {
    extern __shared__ __align__(16) unsigned char memory[];
    T* const to = reinterpret_cast<T*>(memory);
    const int columns = Columns > 0 ? Columns : given_.pitch,
              size = shared_bytes() > 0 ? rows_ * columns : 0;
    SCIFUSE_NO_UNROLL
    for (int e = static_cast<int>(threadIdx.x) * kVector; e < size;
         e += static_cast<int>(blockDim.x) * kVector) {
      T* const place = to + e + e / columns * (pitch_ - columns);
      copy_async<16>(place, given_.of_side[0] + e);
      copy_async<16>(place + rows_ * pitch_, given_.of_side[1] + e);
    }
    meanwhile();
    await_copies();
    __syncthreads();
    if constexpr (Columns > 0) {
      return StagedMatrices<T, Columns>{rows_};
    } else {
      return size > 0 ? Matrices<T>{{to, to + rows_ * pitch_}, pitch_} : given_;
    }
  }

  // A block for each multiprocessor, with no more warps than have a task.
  cuda::Grid grid(const cuda::Queue& queue, int64_t tasks, int threads) const {
    const int64_t blocks = smaller<int64_t>(tasks, queue.properties.multiprocessors);
    return {blocks,
            static_cast<int>(
                smaller<int64_t>(32 * larger<int64_t>(ceil_div(tasks, blocks), 4), threads)),
            shared_bytes()};
  }

 private:
  static constexpr int kVector = 16 / sizeof(T);
  Matrices<T> given_;
  int rows_, pitch_;
};

// Deals tasks out to the grid's warps.
template <class Visit>
__device__ void for_own_tasks(int64_t tasks, Visit visit) {
  SCIFUSE_NO_UNROLL
  for (int64_t task = uniform_warp_index() * gridDim.x + blockIdx.x; task < tasks;
       task += gridDim.x * warp_count())
    visit(static_cast<unsigned>(task));
}

}  // namespace scifuse::opm
