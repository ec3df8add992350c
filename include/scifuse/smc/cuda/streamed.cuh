// States of run-time size, which stay in global memory. A lane that read its own row would touch
// another line than its neighbours at every access. So the warp moves a run of components of all
// its rows together, through a slab of shared memory.
#pragma once

#include "scifuse/smc/cuda/rows.cuh"

namespace scifuse::smc::cuda {

// A warp's. Columns count on from one slab into the next, and lane l's rows are l, l + 32 and so
// on.
template <class Real>
struct Slabs {
  static constexpr int kRun = kSlabRunBytes / sizeof(Real);
  // Odd, so that neither a column nor the rows that move together meet in a bank.
  static constexpr int kPitch = kRun + 1, kSize = 32 * kSlabLanes * kPitch;

  Real* data;

  __device__ Real& at(int row, unsigned column) const {
    return data[column / kRun * kSize + row * kPitch + column % kRun];
  }

  template <int Lanes>
  __device__ Pack<Real, Lanes> get(int column) const {
    return Pack<Real, Lanes>::from([&](int k) { return at(32 * k + lane_index(), column); });
  }

  template <int Lanes>
  __device__ void set(int column, const Pack<Real, Lanes>& value) const {
    SCIFUSE_UNROLL
    for (int k = 0; k < Lanes; ++k) at(32 * k + lane_index(), column) = value.lane[k];
  }
};

// Read and set as run_of() says, by the whole warp. Two states can share the slabs, if each
// component of one has been read before the other's takes its place.
template <class Real, int Lanes>
class StreamedState {
 public:
  using Number = Pack<Real, Lanes>;
  static constexpr int kRun = Slabs<Real>::kRun;
  static_assert(Lanes <= kSlabLanes);

  __device__ StreamedState(const Rows<Real>& rows, const Pack<int, Lanes>& row, Slabs<Real> slabs)
      : rows_(rows), row_(row), slabs_(slabs) {}

  __device__ Number operator[](unsigned d) const {
    if (d % kRun == 0) {
      __syncwarp();
      fetch(d, 0);
      WarpTeam::await();
    }
    return slabs_.template get<Lanes>(d % kRun);
  }

  __device__ void set(unsigned d, const Number& value) const {
    slabs_.set(d % kRun, value);
    if (d % kRun != kRun - 1) return;
    __syncwarp();
    flush(d - (kRun - 1), 0);
    __syncwarp();
  }

  // For a model that moves the runs itself. A fetch is only started.
  __device__ const Slabs<Real>& slabs() const { return slabs_; }

  __device__ void fetch(int first, int slab) const {
    move(first, slab, [](Real* near, Real* const* far, bool exists) {
      SCIFUSE_UNROLL
      for (int r = 0; r < kBatch; ++r) copy_async<sizeof(Real)>(near + r * kPitch, far[r], exists);
    });
  }

  __device__ void flush(int first, int slab) const {
    move(first, slab, [](const Real* near, Real* const* far, bool exists) {
      const auto values = Pack<Real, kBatch>::from([&](int r) { return near[r * kPitch]; });
      SCIFUSE_UNROLL
      for (int r = 0; r < kBatch; ++r) {
        if (exists) *far[r] = values.lane[r];
      }
    });
  }

 private:
  static constexpr int kPitch = Slabs<Real>::kPitch;
  // Rows whose addresses are found together, or each would wait for the one before.
  static constexpr int kBatch = 8;

  // Each kRun lanes take their own rows in turn, a component each.
  template <class Copy>
  __device__ void move(int first, int slab, Copy copy) const {
    const int column = lane_index() % kRun;
    const bool exists = first + column < rows_.width;
    Real* const near = &slabs_.at(lane_index() - column, slab * kRun) + column;
    const int64_t offset = (exists ? first + column : 0) * rows_.stride;
    SCIFUSE_UNROLL
    for (int e = 0; e < Lanes * kRun; e += kBatch) {
      const auto own = reinterpret_cast<uint64_t>(rows_.at(row_.lane[e / kRun], 0));
      Real* far[kBatch];
      SCIFUSE_UNROLL
      for (int r = 0; r < kBatch; ++r) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr): a shuffle carries only numbers
        far[r] = reinterpret_cast<Real*>(__shfl_sync(kFullWarp, own, e % kRun + r, kRun)) + offset;
      }
      copy(near + (e / kRun * 32 + e % kRun) * kPitch, far, exists);
    }
  }

  Rows<Real> rows_;
  Pack<int, Lanes> row_;
  Slabs<Real> slabs_;
};

}  // namespace scifuse::smc::cuda
