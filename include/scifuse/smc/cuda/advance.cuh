// Runs the model on a block's particles. Each warp takes its own chunk, striped over its lanes.
#pragma once

#include "scifuse/smc/cuda/noise.cuh"

namespace scifuse::smc::cuda {

// A prior that takes one branch for all of a thread's particles, in place of a load for each.
template <class Real>
struct EqualOrKept {
  bool is_equal;
  Real equal;
};

// A block's dynamic shared memory, and the `count` particles from `first` that it holds.
// With `Ahead`, advance() takes each particle's first normals from draw_ahead(). A warp that owns
// chunks owns `Chunks` of them.
template <class M, int Spread = 1, bool Ahead = false, int Chunks = 1, int Lanes = M::kLanes>
struct Block {
  using Real = typename M::Real;
  using Index = Pack<int, Lanes>;
  using States = SharedRows<Real, larger(M::kWidth, 1)>;

  static constexpr int kShare = Chunks * kChunk / Spread;  // rows that a warp runs the model on

  Real* scratch;
  int scratch_size;
  int* marks;
  Real* log_weights;
  States states;
  States other_states;
  Vector<Real, 4>* normals;
  Real* moments;
  int first = 0;
  int count = 0;
  int workers;  // threads that run the model
  int warps;    // that own a chunk
  int warp = uniform_warp_index();

  __device__ Block(const typename M::Params& params, Holding holding, int workers)
      : workers(workers), warps(workers / (32 * Spread)) {
    extern __shared__ __align__(16) unsigned char start[];
    unsigned char* const memory = uniform_shared(start);
    const SharedLayout at({shape_of<M>(), M::scratch_size(params)}, holding,
                          Chunks * workers / Spread, Ahead);
    scratch = reinterpret_cast<Real*>(memory);
    scratch_size = static_cast<int>(uniform(M::scratch_size(params)));
    marks = reinterpret_cast<int*>(memory + at.marks);
    log_weights = reinterpret_cast<Real*>(memory + at.log_weights);
    states.data = reinterpret_cast<Real*>(memory + at.states);
    other_states.data = reinterpret_cast<Real*>(memory + at.states + at.state_bytes);
    normals = reinterpret_cast<Vector<Real, 4>*>(memory + at.normals);
    moments = reinterpret_cast<Real*>(memory + at.moments);
  }

  __device__ Real* scratch_for(int round) const { return scratch + (round & 1) * scratch_size; }

  __device__ void take_tile(const Io<Real>& io, int tile) {
    first = tile * kTile;
    count = io.tile_size(tile);
  }

  // The particle that a row holds. Rows past the end repeat the last, and get no weight.
  __device__ int particle(int row) const { return first + smaller(row, count - 1); }

  __device__ bool owns_chunk() const { return Spread == 1 || warp < warps; }

  // A warp draws the first group of normals for one share of the rows.
  __device__ void draw_ahead(const Stream& stream, int share, int round) const {
    const int start = share * kShare;
    constexpr int kAtOnce = 16 / sizeof(Real);
    SCIFUSE_NO_UNROLL
    for (int row = start; row < smaller(start + kShare, count); row += 32 * kAtOnce) {
      SCIFUSE_UNROLL
      for (int k = 0; k < kAtOnce; ++k) {
        const int own = row + 32 * k + lane_index();
        Vector<Real, 4> four;
        draw_normals<Real, uint32_t>(stream, first + own, 0, four.element);
        normals[round * warps * kChunk + own] = four;
      }
    }
  }

  template <class Prior>
  __device__ void add_prior(const Index& row, const Pack<Real, Lanes>& to, Prior prior) const {
    SCIFUSE_UNROLL
    for (int k = 0; k < Lanes; ++k) log_weights[row.lane[k]] = prior(row.lane[k]) + to.lane[k];
  }

  __device__ void add_prior(const Index& row, const Pack<Real, Lanes>& to,
                            EqualOrKept<Real> prior) const {
    if (!prior.is_equal) return add_prior(row, to, [&](int own) { return log_weights[own]; });
    add_prior(row, to, [&](int) { return prior.equal; });
  }

  // Moves the states load(rows) on to those rows of `to`, and leaves prior(row) plus each one's
  // log-likelihood in `log_weights`.
  template <class Load, class To, class Prior>
  __device__ void advance(const M& model, int round, bool predict, const Stream& stream,
                          const Rows<Real>* given, Load load, const To& to, Prior prior) const {
    const int limit = (warp + 1) * kShare, end = smaller(limit, count);
    SCIFUSE_NO_UNROLL
    for (int start = warp * kShare; start < end; start += 32 * Lanes) {
      const Index row = Index::from([&](int k) { return start + 32 * k + lane_index(); });
      const Noise<Real, Lanes, true, Ahead> noise{
          stream, given, Index::from([&](int k) { return first + row.lane[k]; }), first + count - 1,
          normals + round * warps * kChunk + row.lane[0]};
      const auto state = load(row);
      RegisterState<Pack<Real, Lanes>, M::kWidth> next;
      const Pack<Real, Lanes> log_likelihood =
          smc::advance(model, predict, M::kWidth, state, next, noise);
      static_cast<void>(state[0]);  // a model that ignores a lazy state has yet to await it
      to.store(row, next);
      add_prior(row, log_likelihood, prior);
    }
    if (end < limit) {
      SCIFUSE_NO_UNROLL
      for (int row = warp * kShare + lane_index(); row < limit; row += 32) {
        if (row >= count) log_weights[row] = -infinity<Real>();
      }
    }
    __syncwarp();
  }

  // Each lane's row takes particle source(row) of a filter.
  template <class Source>
  __device__ auto gather(const Rows<Real>& filter, const Index& row, Source source) const {
    return load_rows<M::kWidth>(filter, Index::from([&](int k) { return source(row.lane[k]); }));
  }

  // Starts to load the warp's share of a filter's states.
  __device__ void stage(const Rows<Real>& filter) const {
    if (filter.template is_dense<M::kWidth>() && (warp + 1) * kShare <= count)
      return states.stage(filter.data + int64_t{first} * M::kWidth, warp * kShare, kShare);
    SCIFUSE_NO_UNROLL
    for (int start = warp * kShare; start < smaller((warp + 1) * kShare, count);
         start += 32 * Lanes) {
      const auto row = Index::from([&](int k) { return start + 32 * k + lane_index(); });
      states.store(row, gather(filter, row, [&](int own) { return particle(own); }));
    }
  }

  // Copies the states from shared memory to the block's own rows of a filter's dense array.
  __device__ void write_states(Real* filter, int width, int start = chunk_start()) const {
    copy_rows<M::kWidth>(filter + int64_t{first} * width, states, width, start, 0, count,
                         [](int row) { return row; });
  }

  __device__ void write_log_weights(Real* filter, int start = chunk_start()) const {
    write_striped(filter + first, count, [&](int row) { return log_weights[row]; }, start);
  }
};

// The kItems log-weights from `own`, within a tile of `count`.
template <class Real>
__device__ Vector<Real, kItems> load_log_weights(const Real* tile, int64_t stride, int count,
                                                 int own = BlockTeam::rank() * kItems) {
  own = afresh(own);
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
