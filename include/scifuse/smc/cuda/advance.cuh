// Runs the model on a block's particles. Each warp takes its own chunk, striped over its lanes.
#pragma once

#include "scifuse/smc/cuda/rows.cuh"

namespace scifuse::smc::cuda {

// Both halves pass through a reduction, which tells the compiler that the whole warp shares them.
// Philox's twenty round keys then stay out of each thread's own registers.
template <class Real>
__device__ Stream uniform_stream(const Io<Real>& io, uint32_t item) {
  Stream stream = io.stream(item);
  const auto half = [&](int shift) {
    return uint64_t{__reduce_or_sync(kFullWarp, static_cast<uint32_t>(stream.key >> shift))}
           << shift;
  };
  stream.key = half(0) | half(32);
  return stream;
}

template <class Real, int Lanes>
struct Noise {
  const Stream& stream;
  const Rows<Real>* given;  // the caller's normals, or null to draw them
  Pack<int, Lanes> particle;
  int last_particle;

  __device__ void normals(int group, Pack<Real, Lanes> (&z)[4]) const {
    Vector<Real, 4> four[Lanes];
    if (!given || !given->data) {
      SCIFUSE_UNROLL
      for (int k = 0; k < Lanes; ++k)
        draw_normals<Real, uint32_t>(stream, particle.lane[k], group, four[k].element);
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
};

// A block's dynamic shared memory, and the `count` particles from `first` that it holds.
template <class M, int Spread = 1>
struct Block {
  using Real = typename M::Real;
  using States = SharedRows<Real, larger(M::kWidth, 2)>;
  static constexpr bool kInShared = M::kWidth > 0;
  static constexpr int kShare = kChunk / Spread;  // rows that a warp runs the model on

  Real* scratch;
  int* marks;
  Real* log_weights;
  States states;
  States other_states;
  Real* moments;
  int first = 0;
  int count = 0;
  int warps;  // that own a chunk
  int warp = uniform_warp_index();

  __device__ Block(const typename M::Params& params, Holding holding, int workers)
      : warps(workers / (32 * Spread)) {
    extern __shared__ __align__(16) unsigned char start[];
    // Otherwise the compiler derives this address anew, from a special register, at each use.
    auto* const memory = static_cast<unsigned char*>(
        __cvta_shared_to_generic(__reduce_or_sync(kFullWarp, shared_address(start))));
    const SharedLayout<M> at(params, holding, workers / Spread);
    scratch = reinterpret_cast<Real*>(memory);
    marks = reinterpret_cast<int*>(memory + at.marks);
    log_weights = reinterpret_cast<Real*>(memory + at.log_weights);
    states.data = reinterpret_cast<Real*>(memory + at.states);
    other_states.data = reinterpret_cast<Real*>(memory + at.states + at.state_bytes);
    moments = reinterpret_cast<Real*>(memory + at.moments);
  }

  __device__ void take_tile(const Io<Real>& io, int tile) {
    first = tile * kTile;
    count = io.tile_size(tile);
  }

  // The particle that a row holds. Rows past the end repeat the last, and get no weight.
  __device__ int particle(int row) const { return first + smaller(row, count - 1); }

  __device__ bool owns_chunk() const { return Spread == 1 || warp < warps; }

  // Starts to load the warp's share of a filter's states.
  __device__ void stage(const Rows<Real>& filter) const {
    const bool dense = filter.width == M::kWidth && filter.row_stride == M::kWidth &&
                       filter.template in_vectors<States::kVector>();
    if (dense && (warp + 1) * kShare <= count)
      return states.stage_dense(filter.data + int64_t{first} * M::kWidth, warp * kShare, kShare);
    states.stage(filter, warp * kShare, kShare, [&](int row) { return particle(row); });
  }

  // The warp prepares every stride-th part. A barrier must follow.
  __device__ void prepare(const typename M::Params& params, const BatchShape& batch,
                          const Occasion& occasion, int first_part, int stride) const {
    SCIFUSE_NO_UNROLL
    for (int part = first_part; part < M::parts(params, occasion); part += stride) {
      M::template prepare<WarpTeam>(part, params, batch, occasion, scratch);
    }
  }

  // Moves particle source(row) of `from` on to `row` of `to`, and leaves prior(row) plus its
  // log-likelihood in `log_weights`.
  template <class From, class To, class Source, class Prior>
  __device__ void advance(const M& model, bool predict, const Stream& stream,
                          const Rows<Real>* normals, const From& from, const To& to, Source source,
                          Prior prior) const {
    constexpr int kLanes = M::kLanes;
    using Index = Pack<int, kLanes>;
    int start = warp * kShare;
    const int limit = start + kShare, end = smaller(limit, count);
    SCIFUSE_NO_UNROLL
    for (; start < end; start += 32 * kLanes) {
      const Index row = Index::from([&](int k) { return start + 32 * k + lane_index(); });
      // In global memory there is no spare row to write, so those lanes do the last one's work.
      const Index own = Index::from(
          [&](int k) { return kInShared ? row.lane[k] : smaller(row.lane[k], count - 1); });
      const Noise<Real, kLanes> noise{stream, normals,
                                      Index::from([&](int k) { return first + own.lane[k]; }),
                                      first + count - 1};
      const auto state = from.load(Index::from([&](int k) { return source(own.lane[k]); }));
      Pack<Real, kLanes> log_likelihood;
      if constexpr (kInShared) {
        RegisterState<Pack<Real, kLanes>, M::kWidth> next;
        log_likelihood = smc::advance(model, predict, M::kWidth, state, next, noise);
        to.store(row, next);
      } else {
        auto next = to.load(own);
        log_likelihood = smc::advance(model, predict, to.width, state, next, noise);
      }
      SCIFUSE_UNROLL
      for (int k = 0; k < kLanes; ++k) {
        const Real posterior = prior(row.lane[k]) + log_likelihood.lane[k];
        log_weights[row.lane[k]] = row.lane[k] < count ? posterior : -infinity<Real>();
      }
    }
    SCIFUSE_NO_UNROLL
    for (; start < limit; start += 32) log_weights[start + lane_index()] = -infinity<Real>();
    __syncwarp();
  }

  // Copies the states from shared memory to the block's own rows of a filter's dense array.
  __device__ void write_states(Real* filter, int width) const {
    copy_rows<M::kWidth>(filter + int64_t{first} * width, states.data, States::kPitch, width,
                         chunk_start(), 0, count, [](int row) { return row; });
  }

  __device__ void write_log_weights(Real* filter) const {
    write_striped(filter + first, count, [&](int row) { return log_weights[row]; });
  }
};

// The kItems log-weights from `own`, within a tile of `count`.
template <class Real>
__device__ Vector<Real, kItems> load_log_weights(const Real* tile, int64_t stride, int count,
                                                 int own = BlockTeam::rank() * kItems) {
  const Real* from = tile + own * stride;
  if (stride == 1 && own + kItems <= count && is_aligned(from, 16))
    return *reinterpret_cast<const Vector<Real, kItems>*>(from);
  Vector<Real, kItems> items;
  SCIFUSE_UNROLL
  for (int k = 0; k < kItems; ++k, from += stride)
    items.element[k] = own + k < count ? *from : -infinity<Real>();
  return items;
}

template <class Real>
__device__ const Real* given_log_weights(const Io<Real>& io, uint32_t item, int first) {
  if (!io.log_weights.data) return &io.equal_log_weight;
  return io.log_weights.template at<Real>(io.batch, item) + first * io.log_weights.stride[0];
}

template <class Real>
__device__ Vector<Real, kItems> load_log_weights(const Io<Real>& io, uint32_t item, int first,
                                                 int count) {
  return load_log_weights(given_log_weights(io, item, first), io.log_weights.stride[0], count);
}

}  // namespace scifuse::smc::cuda
