// States of run-time size stay in global memory, and a block advances a span of them at a time.
// Spans are shorter than tiles, so a few filters still fill the device. The block's dynamic shared
// memory is the span's while it does so.
#pragma once

#include "scifuse/smc/cuda/noise.cuh"

namespace scifuse::smc::cuda {

// The particles [first, first + count) of a filter. The arrays are the whole filter's.
template <class Real>
struct Span {
  Rows<Real> from;
  const int32_t* ancestors;  // or null
  Rows<Real> normals;        // null to draw them
  Real* to;                  // dense
  Stream stream;
  bool predict;
  int capacity;  // SpanShape::rows
  int first, count;

  // Rows past the end repeat the last.
  __device__ int particle(int row) const { return first + smaller(row, count - 1); }
  __device__ int source(int row) const {
    return ancestors ? ancestors[particle(row)] : particle(row);
  }

  static __device__ Real* memory() {
    extern __shared__ __align__(16) unsigned char start[];
    return reinterpret_cast<Real*>(start);
  }
};

// A lane that read its own row would touch another line than its neighbours at every access. So the
// warp moves a run of components of all its rows together, through a slab of shared memory. It is
// read and set as run_of() says, by the whole warp. Two states can share the slab, if each
// component of one has been read before the other's takes its place.
template <class Real>
class StreamedState {
 public:
  using Number = Pack<Real, 1>;
  static constexpr int kRun = SpanShape::kRunBytes / sizeof(Real);

  __device__ StreamedState(const Rows<Real>& rows, int row)
      : rows_(rows), row_(row), slab_(Span<Real>::memory() + warp_index() * 32 * kPitch) {}

  __device__ Number operator[](unsigned d) const {
    if (d % kRun == 0) {
      __syncwarp();
      move(d, [](Real* near, Real* const* far, bool exists) {
        SCIFUSE_UNROLL
        for (int r = 0; r < kBatch; ++r)
          copy_async<sizeof(Real)>(near + r * kPitch, far[r], exists);
      });
      WarpTeam::await();
    }
    return {{own(d)}};
  }

  __device__ void set(unsigned d, const Number& value) const {
    own(d) = value.lane[0];
    if (d % kRun != kRun - 1) return;
    __syncwarp();
    move(d - (kRun - 1), [](const Real* near, Real* const* far, bool exists) {
      const auto values = Pack<Real, kBatch>::from([&](int r) { return near[r * kPitch]; });
      SCIFUSE_UNROLL
      for (int r = 0; r < kBatch; ++r) {
        if (exists) *far[r] = values.lane[r];
      }
    });
    __syncwarp();
  }

 private:
  // Odd, so that neither a column nor the rows that move together meet in a bank.
  static constexpr int kPitch = kRun + 1;
  // Rows whose addresses are found together, or each would wait for the one before.
  static constexpr int kBatch = 8;

  __device__ Real& own(unsigned d) const { return slab_[lane_index() * kPitch + d % kRun]; }

  // Each kRun lanes take their own rows in turn, a component each.
  template <class Copy>
  __device__ void move(int first, Copy copy) const {
    const int column = lane_index() % kRun;
    const bool exists = first + column < rows_.width;
    Real* const near = slab_ + (lane_index() - column) * kPitch + column;
    const int64_t offset = (exists ? first + column : 0) * rows_.stride;
    const auto row = reinterpret_cast<uint64_t>(rows_.at(row_, 0));
    SCIFUSE_UNROLL
    for (int e = 0; e < kRun; e += kBatch) {
      Real* far[kBatch];
      SCIFUSE_UNROLL
      for (int r = 0; r < kBatch; ++r) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr): a shuffle carries only numbers
        far[r] = reinterpret_cast<Real*>(__shfl_sync(kFullWarp, row, e + r, kRun)) + offset;
      }
      copy(near + e * kPitch, far, exists);
    }
  }

  Rows<Real> rows_;
  int row_;
  Real* slab_;
};

// By the whole block. Calls weigh(particle, its log-likelihood) once for each. A model may do all
// this itself, in a method of this name.
template <class M, class Weigh, class Real = typename M::Real>
__device__ void advance_span(const M& model, const Span<Real>& span, Weigh weigh) {
  if constexpr (requires { model.advance_span(span, weigh); }) {
    model.advance_span(span, weigh);
  } else {
    SCIFUSE_NO_UNROLL
    for (int start = 32 * uniform_warp_index(); start < span.count; start += BlockTeam::size()) {
      const int row = start + lane_index(), particle = span.particle(row), D = span.from.width;
      const StreamedState<Real> state(span.from, span.source(row));
      StreamedState<Real> next(Rows<Real>::dense(span.to, D), particle);
      const Noise<Real, 1> noise{span.stream, &span.normals, {{particle}}, particle};
      const auto log_likelihood = smc::advance(model, span.predict, D, state, next, noise);
      if (row < span.count) weigh(particle, log_likelihood.lane[0]);
    }
  }
}

}  // namespace scifuse::smc::cuda
