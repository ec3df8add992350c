// A thread's normals, drawn or given.
#pragma once

#include "scifuse/smc/cuda/rows.cuh"

namespace scifuse::smc::cuda {

// Philox's twenty round keys then stay out of each thread's own registers.
__device__ inline Stream uniform(Stream stream) {
  const auto half = [&](int shift) {
    return uint64_t{uniform(static_cast<uint32_t>(stream.key >> shift))} << shift;
  };
  return {half(0) | half(32), uniform(stream.time), uniform(stream.filter)};
}

template <class Real>
__device__ Stream uniform_stream(const Io<Real>& io, uint32_t item) {
  return uniform(io.stream(item));
}

// With `Striped`, the lanes' particles lie 32 apart, from a multiple of 32 Lanes plus the thread's
// lane.
template <class Real, int Lanes, bool Striped = false, bool Ahead = false>
struct Noise {
  const Stream& stream;
  const Rows<Real>* given;  // the caller's normals, or null to draw them
  Pack<int, Lanes> particle;
  int last_particle;
  const Vector<Real, 4>* ahead = nullptr;  // the first group, of lanes that lie 32 rows apart

  __device__ void normals(int group, Pack<Real, Lanes> (&z)[4]) const {
    Vector<Real, 4> four[Lanes];
    if (!given || !given->data) {
      SCIFUSE_UNROLL
      for (int k = 0; k < Lanes; ++k) {
        if (Ahead && group == 0) {
          four[k] = ahead[32 * k];
        } else {
          draw_normals<Real, uint32_t>(stream, particle.lane[k], group, four[k].element);
        }
      }
    } else if (given->template in_vectors<4>()) {
      SCIFUSE_UNROLL
      for (int k = 0; k < Lanes; ++k) {
        four[k] = *reinterpret_cast<const Vector<Real, 4>*>(
            given->at(smaller(particle.lane[k], last_particle), 0) + 4 * group);
      }
    } else {
      SCIFUSE_UNROLL
      for (int k = 0; k < Lanes; ++k)
        four[k] =
            given->template components<4>(smaller(particle.lane[k], last_particle), 4 * group);
    }
    SCIFUSE_UNROLL
    for (int e = 0; e < 4 * Lanes; ++e) z[e % 4].lane[e / 4] = four[e / 4].element[e % 4];
  }

  // The rest is for a model that draws freely.
  template <int N>
  __device__ void normals(int group, Pack<Real, Lanes> (&z)[N]) const {
    using Share = Sharing<N>;
    constexpr int kTogether = Striped ? smaller(Lanes, Share::kParticles) : 1;
    SCIFUSE_UNROLL
    for (int k = 0; k < Lanes; k += kTogether) {
      const int own = particle.lane[k], leader = Share::leader(own),
                first = Share::first_element(own);
      Vector<Real, kTogether * N> part;
      if (Ahead && group == 0) {
        part = *reinterpret_cast<const decltype(part)*>(ahead[32 * k - (own - leader)].element +
                                                        first);
      } else {
        draw_normals<Real, uint32_t>(stream, leader, group, first, part.element);
      }
      SCIFUSE_UNROLL
      for (int e = 0; e < kTogether * N; ++e) z[e % N].lane[k + e / N] = part.element[e];
    }
  }

  __device__ const Stream& own_stream() const { return stream; }
  __device__ uint32_t particle_of(int k) const { return particle.lane[k]; }
};

}  // namespace scifuse::smc::cuda
