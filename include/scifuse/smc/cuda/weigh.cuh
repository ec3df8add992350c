// A block predicts and weights one tile. The model runs on particles striped over the threads, so
// memory is read in order; the weights then pass through shared memory, and each thread sums kItems
// consecutive ones.
#pragma once

#include "scifuse/smc/cuda/rows.cuh"

namespace scifuse::smc::cuda {

// A tile's dynamic shared memory: tile_bytes() of it.
template <class Model>
struct TileMemory {
  using Real = typename Model::Real;
  using States = SharedRows<Real, larger(Model::kWidth, 1)>;

  States states;
  Real* prior;
  Real* posterior;
  Real* scratch;

  __device__ explicit TileMemory(void* base) {
    const int capacity = BlockTeam::size() * kItems;
    states.data = static_cast<Real*>(base);
    prior = states.data + capacity * shared_pitch<Real>(Model::kWidth);
    posterior = prior + capacity;
    scratch = posterior + capacity;
  }
};

template <class Real>
struct TileCollectives {
  BlockMax<Real, kTileThreads / 32> posterior_peak, prior_peak;
  BlockScan<double, kTileThreads / 32> posterior_sum, prior_sum;
};

// This thread's particles' cumulative weights, with the sum before them at index 0.
struct Cumulative {
  double at[kItems + 1];

  template <class Real>
  __device__ Cumulative(const TileScale<Real>& scale, const Real* log_weights) {
    const auto mine = reinterpret_cast<const Vector<Real, kItems>*>(log_weights)[threadIdx.x];
    at[0] = 0;
    SCIFUSE_UNROLL
    for (int k = 0; k < kItems; ++k) {
      const double weight = scale.quantise(mine.element[k]);
      at[k + 1] = k == 0 ? weight : at[k] + weight;
    }
  }

  __device__ double own() const { return at[kItems]; }

  __device__ void place(double through) {
    at[0] = through - own();
    SCIFUSE_UNROLL
    for (int k = 1; k <= kItems; ++k) at[k] += at[0];
  }
};

template <class Real>
struct WeighedTile {
  Cumulative cumulative;
  TileSums sums;  // `prior` is valid in warp 0 only
  Real peak;
};

// Starts the tile's loads. They land by the first barrier of weigh_tile().
template <class Model, class Real = typename Model::Real>
__device__ void stage_tile(const StepIo<Real>& io, int64_t item, int tile,
                           const TileMemory<Model>& memory) {
  const int count = io.tile_size(tile), thread = BlockTeam::rank();
  if constexpr (Model::kWidth > 0) memory.states.stage({io.particles, io, item, tile}, count);

  constexpr int kVector = 16 / sizeof(Real);
  const Rows<Real> prior(io.log_weights, io, item, tile);
  if (prior.row_stride == 1 && count % kVector == 0 && is_aligned(prior.data, 16)) {
    SCIFUSE_NO_UNROLL
    for (int k = thread * kVector; k < count; k += BlockTeam::size() * kVector) {
      copy_async<16>(memory.prior + k, prior.data + k);
    }
  } else {
    SCIFUSE_NO_UNROLL
    for (int k = thread; k < count; k += BlockTeam::size()) {
      copy_async<sizeof(Real)>(memory.prior + k, prior.at(k, 0));
    }
  }
  SCIFUSE_NO_UNROLL
  for (int k = count + thread; k < BlockTeam::size() * kItems; k += BlockTeam::size()) {
    memory.prior[k] = memory.posterior[k] = -infinity<Real>();
  }
  if (io.normals.data) {
    const Rows<Real> normals(io.normals, io, item, tile);
    const int step = larger(1, 64 / static_cast<int>(sizeof(Real) * larger(Model::kWidth, 1)));
    SCIFUSE_NO_UNROLL
    for (int k = thread * step; k < count; k += BlockTeam::size() * step) {
      prefetch_to_l2(normals.at(k, 0));
    }
  }
}

// Leaves the predicted states in shared memory or, for a model of run-time size, in `predicted`.
template <class Model, class Real = typename Model::Real>
__device__ WeighedTile<Real> weigh_tile(const StepIo<Real>& io, int64_t item, int tile,
                                        const Model& model, const TileMemory<Model>& memory,
                                        const Rows<Real>& predicted,
                                        TileCollectives<Real>& collectives) {
  constexpr int kLanes = Model::kLanes;
  using Index = Pack<int, kLanes>;
  const int count = io.tile_size(tile), threads = BlockTeam::size();
  const Stream stream = io.stream(item);
  const Rows<Real> normals(io.normals, io, item, tile);
  await_copies();
  __syncthreads();

  Real posterior_peak = -infinity<Real>(), prior_peak = -infinity<Real>();
  SCIFUSE_NO_UNROLL
  for (int first = BlockTeam::rank(); first < count; first += kLanes * threads) {
    // A lane past the tile's end repeats this thread's first particle.
    const Index row = Index::from([&](int k) {
      return first + k * threads < count ? first + k * threads : first;
    });
    const Noise<Real, kLanes> noise{stream, normals, tile * kTile, row};
    Pack<Real, kLanes> log_likelihood;
    if constexpr (Model::kWidth > 0) {
      RegisterState<Pack<Real, kLanes>, Model::kWidth> next;
      log_likelihood =
          advance(model, io.predict, io.state_size, memory.states.load(row), next, noise);
      memory.states.store(row, next);
    } else {
      const MemoryState<Real, kLanes> state({io.particles, io, item, tile}, row);
      MemoryState<Real, kLanes> next(predicted, row);
      log_likelihood = advance(model, io.predict, io.state_size, state, next, noise);
    }
    SCIFUSE_UNROLL
    for (int k = 0; k < kLanes; ++k) {
      const Real prior = memory.prior[row.lane[k]], posterior = prior + log_likelihood.lane[k];
      memory.posterior[row.lane[k]] = posterior;
      posterior_peak = peak_of(posterior_peak, posterior);
      prior_peak = larger(prior_peak, prior);
    }
  }
  collectives.posterior_peak.offer(posterior_peak);
  if (io.log_likelihood) collectives.prior_peak.offer(prior_peak);
  __syncthreads();

  const Real peak = collectives.posterior_peak.result();
  const TileScale<Real> scale(peak);
  WeighedTile<Real> weighed{Cumulative(scale, memory.posterior), {}, peak};
  const double in_warp = collectives.posterior_sum.offer(weighed.cumulative.own());
  if (io.log_likelihood) {
    const TileScale<Real> prior_scale(collectives.prior_peak.result());
    weighed.sums.prior.exponent = prior_scale.exponent;
    collectives.prior_sum.offer(Cumulative(prior_scale, memory.prior).own());
  }
  __syncthreads();

  const Scanned<double> scanned = collectives.posterior_sum.result(in_warp);
  weighed.cumulative.place(scanned.through);
  weighed.sums.posterior = {scale.exponent, scanned.total};
  if (io.log_likelihood && warp_index() == 0) {
    weighed.sums.prior.total = collectives.prior_sum.result(0).total;
  }
  return weighed;
}

}  // namespace scifuse::smc::cuda
