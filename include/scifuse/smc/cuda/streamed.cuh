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
    move(first, slab, [](Real* near, const Real* far, bool exists) {
      copy_async<sizeof(Real)>(near, far, exists);
    });
  }

  __device__ void flush(int first, int slab) const {
    move(first, slab, [](const Real* near, Real* far, bool exists) {
      if (exists) *far = *near;
    });
  }

 private:
  // Each kRun lanes take their own rows in turn, a component each.
  template <class Copy>
  __device__ void move(int first, int slab, Copy copy) const {
    const int column = lane_index() % kRun;
    const bool exists = first + column < rows_.width;
    Real* const near = &slabs_.at(lane_index() - column, slab * kRun) + column;
    char* const far = reinterpret_cast<char*>(rows_.at(0, exists ? first + column : 0));
    const auto take_turn = [&](int k, int turn, auto bytes) {
      const int64_t row = __shfl_sync(kFullWarp, row_.lane[k], turn, kRun);
      copy(near + (32 * k + turn) * Slabs<Real>::kPitch, reinterpret_cast<Real*>(far + row * bytes),
           exists);
    };
    const int64_t bytes = rows_.row_stride * int64_t{sizeof(Real)};
    SCIFUSE_UNROLL
    for (int k = 0; k < Lanes; ++k) {
      // An address then takes one instruction, and not six.
      if (bytes == static_cast<int>(bytes)) {
        const auto few = static_cast<int>(uniform(static_cast<uint32_t>(bytes)));
        SCIFUSE_UNROLL
        for (int turn = 0; turn < kRun; ++turn) take_turn(k, turn, few);
      } else {
        SCIFUSE_NO_UNROLL
        for (int turn = 0; turn < kRun; ++turn) take_turn(k, turn, bytes);
      }
    }
  }

  Rows<Real> rows_;
  Pack<int, Lanes> row_;
  Slabs<Real> slabs_;
};

}  // namespace scifuse::smc::cuda
