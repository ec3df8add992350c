// States of run-time size, which stay in global memory. A lane that read its own row would touch
// another line than its neighbours at every access. So the warp moves a run of components of all
// its rows together, through a slab of shared memory.
#pragma once

#include "scifuse/smc/cuda/rows.cuh"

namespace scifuse::smc::cuda {

// Read and set as number.h says, by the whole warp. Two states can share a slab, if one is read
// for as long as it is needed before the other's components take its place.
template <class Real, int Lanes>
class StreamedState {
 public:
  using Number = Pack<Real, Lanes>;
  static constexpr int kRun = kSlabRunBytes / sizeof(Real);
  static_assert(Lanes <= kSlabLanes);

  __device__ StreamedState(const Rows<Real>& rows, const Pack<int, Lanes>& row, Real* slabs)
      : rows_(rows), row_(row), slab_(slabs + warp_index() * kSlabLanes * 32 * kPitch) {}

  __device__ Number operator[](unsigned d) const {
    if (d % kRun == 0) {
      move(d, [](Real* near, const Real* far, bool exists) {
        copy_async<sizeof(Real)>(near, far, exists);
      });
    }
    return Number::from([&](int k) { return own(k, d); });
  }

  __device__ void set(unsigned d, const Number& value) const {
    SCIFUSE_UNROLL
    for (int k = 0; k < Lanes; ++k) own(k, d) = value.lane[k];
    if (d % kRun != kRun - 1) return;
    move(d - (kRun - 1), [](const Real* near, Real* far, bool exists) {
      if (exists) *far = *near;
    });
  }

 private:
  // Odd, so that neither a column nor the rows that move together meet in a bank.
  static constexpr int kPitch = kRun + 1;

  __device__ Real& own(int k, unsigned d) const {
    return slab_[(32 * k + lane_index()) * kPitch + d % kRun];
  }

  // Each kRun lanes take their own rows in turn, a component each.
  template <class Copy>
  __device__ void move(int first, Copy copy) const {
    const int column = lane_index() % kRun;
    const bool exists = first + column < rows_.width;
    Real* const near = slab_ + (lane_index() - column) * kPitch + column;
    char* const far = reinterpret_cast<char*>(rows_.at(0, exists ? first + column : 0));
    const auto with_stride = [&](auto bytes) {
      SCIFUSE_UNROLL
      for (int e = 0; e < Lanes * kRun; ++e) {
        const int64_t row = __shfl_sync(kFullWarp, row_.lane[e / kRun], e % kRun, kRun);
        copy(near + (e / kRun * 32 + e % kRun) * kPitch, reinterpret_cast<Real*>(far + row * bytes),
             exists);
      }
    };
    const int64_t bytes = rows_.row_stride * int64_t{sizeof(Real)};
    __syncwarp();
    // An address then takes one instruction, and not six.
    if (bytes == static_cast<int>(bytes)) {
      with_stride(static_cast<int>(uniform(static_cast<uint32_t>(bytes))));
    } else {
      with_stride(bytes);
    }
    await_copies();
    __syncwarp();
  }

  Rows<Real> rows_;
  Pack<int, Lanes> row_;
  Real* slab_;
};

}  // namespace scifuse::smc::cuda
