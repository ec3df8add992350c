// Filters so small that several share a warp, which is then a whole block. Its threads are laid out
// as (lanes of a filter, filters). A thread owns kItems consecutive particles for every purpose,
// and keeps its k-th in row 32 k + lane of shared memory. All the filters stay in step: one that
// has failed, or lies past the batch's end, goes on computing and writes nothing.
#pragma once

#include "scifuse/smc/cuda/advance.cuh"
#include "scifuse/smc/cuda/ancestors.cuh"

namespace scifuse::smc::cuda {

// One filter's lanes, where filters may take different branches.
struct PackedTeam {
  static __device__ int rank() { return static_cast<int>(threadIdx.x); }
  static __device__ int size() { return static_cast<int>(blockDim.x); }
  static __device__ int first_lane() { return static_cast<int>(threadIdx.y * blockDim.x); }
  static __device__ unsigned mask() { return ((1U << size()) - 1) << first_lane(); }
  static __device__ void sync() { __syncwarp(mask()); }
  static __device__ bool any(bool vote) {
    sync();
    return __any_sync(mask(), vote);
  }

  template <class T>
  static __device__ void fetch(T* to, const T* from) {
    WarpTeam::fetch(to, from);
  }
  static __device__ void await() {
    await_copies();
    sync();
  }
  static __device__ void prefetch(const void* global) { prefetch_to_l2(global); }
};

// Every call is by the whole warp.
template <Model M>
class PackedFilter {
 public:
  using Real = typename M::Real;

  struct Weighed {
    TileScale<Real> scale;
    Cumulative cumulative;
    WeightSum sum, squares;
  };

  const uint32_t item;
  const bool exists;

  __device__ PackedFilter(const Io<Real>& io, const typename M::Params& params, uint32_t first_item,
                          uint32_t filters, int state_sets)
      : item(first_item + min(blockIdx.x * blockDim.y + threadIdx.y, filters - 1)),
        exists(blockIdx.x * blockDim.y + threadIdx.y < filters),
        io_(io),
        params_(params) {
    extern __shared__ __align__(16) unsigned char start[];
    marks_ = reinterpret_cast<int*>(start);
    log_weights_ = reinterpret_cast<Real*>(marks_ + kChunk);
    states_.data = log_weights_ + kChunk;
    other_states_.data = states_.data + (state_sets - 1) * kChunk * M::kWidth;
    scratch_ =
        states_.data + state_sets * kChunk * M::kWidth + threadIdx.y * M::scratch_size(params);
  }

  __device__ M model() const { return M(params_, scratch_); }
  __device__ bool leads() const { return exists && Team::rank() == 0; }

  __device__ void load() const {
    const auto from = Rows<Real>::of(io_.particles, io_, item);
    using Index = Pack<int, M::kLanes>;
    SCIFUSE_NO_UNROLL
    for (int first = 0; first < kItems; first += M::kLanes) {
      states_.store(Index::from([&](int k) { return row(first + k); }),
                    load_rows<M::kWidth>(from, Index::from([&](int k) {
                                           return min(particle(first + k), io_.num_particles - 1);
                                         })));
    }
    const auto given = load_log_weights(given_log_weights(io_, item, 0), io_.log_weights.stride[0],
                                        io_.num_particles, particle(0));
    SCIFUSE_UNROLL
    for (int k = 0; k < kItems; ++k) log_weights_[row(k)] = given.element[k];
    keep_particles();
  }

  __device__ void prepare(int64_t step, bool fresh) const {
    __syncwarp();
    prepare_all<M, Team>(params_, io_.batch, {item, step, fresh}, scratch_);
    __syncwarp();
  }

  // Each particle follows its ancestor, whose log-weight is prior(its own old one).
  template <class Prior>
  __device__ void advance(bool predict, const Stream& stream, const Rows<Real>* normals,
                          Prior prior) {
    using Index = Pack<int, M::kLanes>;
    const M prepared = model();
    const States previous = states_;
    states_ = other_states_;
    other_states_ = previous;
    SCIFUSE_NO_UNROLL
    for (int first = 0; first < kItems; first += M::kLanes) {
      const Index own = Index::from([&](int k) { return row(first + k); });
      const Noise<Real, M::kLanes> noise{stream, normals,
                                         Index::from([&](int k) { return particle(first + k); }),
                                         io_.num_particles - 1};
      RegisterState<Pack<Real, M::kLanes>, M::kWidth> next;
      const auto state =
          previous.load(Index::from([&](int k) { return row_of(marks_[own.lane[k]]); }));
      const auto log_likelihood = smc::advance(prepared, predict, M::kWidth, state, next, noise);
      states_.store(own, next);
      SCIFUSE_UNROLL
      for (int k = 0; k < M::kLanes; ++k) {
        Real& log_weight = log_weights_[own.lane[k]];
        log_weight =
            is_real(first + k) ? prior(log_weight) + log_likelihood.lane[k] : -infinity<Real>();
      }
    }
    __syncwarp();
  }

  __device__ Weighed weigh(bool squares) const {
    Vector<Real, kItems> log_weights;
    SCIFUSE_UNROLL
    for (int k = 0; k < kItems; ++k) log_weights.element[k] = log_weights_[row(k)];
    const TileScale<Real> scale(reduce_lanes(peak_of(log_weights), Team::size(),
                                             [](Real a, Real b) { return fmax(a, b); }));
    Real all_squares;
    Cumulative cumulative = accumulate(scale, log_weights, squares, all_squares, Team::size());
    const double own = cumulative.own_total(),
                 through = scan(own, 0.0, [](double a, double b) { return a + b; });
    cumulative.start_from(through - own);
    const double total = __shfl_sync(kFullWarp, through, Team::size() - 1, Team::size());
    return {
        scale, cumulative, {scale.exponent, total}, sum_of_squares(scale.exponent, all_squares)};
  }

  // Sets each slot's ancestor: itself, unless `resample`.
  __device__ void choose_ancestors(bool resample, const Weighed& weighed, double offset) const {
    SCIFUSE_UNROLL
    for (int k = 0; k < kItems; ++k) marks_[row(k)] = resample ? 0 : particle(k);
    __syncwarp();
    if (resample) {
      const TileSlots slots = Positions(weighed.sum, io_.num_particles, offset).of_only_tile();
      mark_offspring(
          [&](int slot, int particle, bool wanted) {
            if (wanted) marks_[row_of(slot)] = particle;
          },
          0, slots.end, slots, weighed.cumulative, particle(0));
    }
    __syncwarp();
    int latest[kItems];
    SCIFUSE_UNROLL
    for (int k = 0; k < kItems; ++k) latest[k] = max(marks_[row(k)], k > 0 ? latest[k - 1] : 0);
    const int through = scan(latest[kItems - 1], 0, [](int a, int b) { return max(a, b); });
    const int before = __shfl_up_sync(kFullWarp, through, 1, Team::size());
    SCIFUSE_UNROLL
    for (int k = 0; k < kItems; ++k) marks_[row(k)] = max(latest[k], Team::rank() > 0 ? before : 0);
  }

  // Calls write(d, moments) in every lane. They are summed about the heaviest particle.
  template <class Write>
  __device__ void summarise(const Weighed& weighed, Write write) const {
    Real weight[kItems];
    int heaviest = kChunk;
    SCIFUSE_UNROLL
    for (int k = kItems - 1; k >= 0; --k) {
      weight[k] = weighed.scale.weight(log_weights_[row(k)]);
      if (log_weights_[row(k)] == weighed.scale.peak) heaviest = particle(k);
    }
    heaviest =
        reduce_lanes(heaviest, Team::size(), [](int a, int b) { return min(a, b); }) % kChunk;
    SCIFUSE_NO_UNROLL
    for (int d = 0; d < io_.state_size; ++d) {
      const Real centre = *states_.at(row_of(heaviest), d);
      Real first = 0, second = 0;
      SCIFUSE_UNROLL
      for (int k = 0; k < kItems; ++k) {
        const Real gap = weight[k] > 0 ? *states_.at(row(k), d) - centre : 0;
        first += weight[k] * gap;
        second = Math<Real>::mul_add(weight[k] * gap, gap, second);
      }
      write(d, moments_of_only_tile(weighed.sum, {centre, add_up(first), add_up(second)}));
    }
  }

  // Not a collective. Writes filter `index` of arrays that may be null, with each slot's own state
  // and weight or, if `resampled`, its ancestor's state and an equal weight.
  __device__ void write(Real* particles, Real* log_weights, int32_t* ancestors, int64_t index,
                        bool resampled) const {
    const int D = io_.state_size;
    const int64_t first = index * io_.num_particles + particle(0);
    SCIFUSE_NO_UNROLL
    for (int k = 0; k < kItems && is_real(k); ++k) {
      const int from = resampled ? row_of(marks_[row(k)]) : row(k);
      if (D == M::kWidth) {
        reinterpret_cast<Vector<Real, M::kWidth>*>(particles)[first + k] =
            states_.template components<M::kWidth>(from, 0);
      } else {
        SCIFUSE_NO_UNROLL
        for (int d = 0; d < D; ++d) particles[(first + k) * D + d] = *states_.at(from, d);
      }
      log_weights[first + k] = resampled ? io_.equal_log_weight : log_weights_[row(k)];
      if (ancestors) ancestors[first + k] = marks_[row(k)];
    }
  }

 private:
  using Team = PackedTeam;
  using States = SharedRows<Real, M::kWidth>;

  static __device__ int particle(int k) { return Team::rank() * kItems + k; }
  static __device__ int row(int k) { return 32 * k + Team::first_lane() + Team::rank(); }
  static __device__ int row_of(unsigned index) {
    return static_cast<int>(index % kItems * 32 + index / kItems) + Team::first_lane();
  }
  __device__ bool is_real(int k) const { return particle(k) < io_.num_particles; }

  __device__ void keep_particles() const {
    SCIFUSE_UNROLL
    for (int k = 0; k < kItems; ++k) marks_[row(k)] = particle(k);
  }

  static __device__ Real add_up(Real x) { return warp_sum(x, Team::size()); }

  template <class T, class Combine>
  static __device__ T scan(T x, T neutral, Combine combine) {
    SCIFUSE_NO_UNROLL
    for (int step = 1; step < Team::size(); step *= 2) {
      const T before = __shfl_up_sync(kFullWarp, x, step);
      x = combine(x, Team::rank() >= step ? before : neutral);
    }
    return x;
  }

  const Io<Real>& io_;
  const typename M::Params& params_;
  int* marks_;
  Real* log_weights_;
  States states_, other_states_;
  Real* scratch_;
};

template <Model M>
__global__ void __launch_bounds__(32, kPackedBlocks)
    step_packed(const __grid_constant__ StepIo<typename M::Real> io,
                const __grid_constant__ typename M::Params params) {
  using Real = typename M::Real;
  PackedFilter<M> filter(io, params, io.first_item, io.launch_filters, 1);
  await_previous_kernel();
  filter.load();
  filter.prepare(0, true);
  const WeightSum prior = io.log_likelihood ? filter.weigh(false).sum : WeightSum{};
  const Stream stream = io.stream(filter.item);
  const auto normals = Rows<Real>::of(io.normals, io, filter.item);
  filter.advance(io.predicts(stream), stream, &normals, [](Real given) { return given; });
  bool failed = false;
  if (io.resample) {
    const auto weighed = filter.weigh(false);
    failed = !weighed.sum.usable();
    filter.choose_ancestors(!failed, weighed, io.resampling.offset(io.batch, filter.item, stream));
    if (io.log_likelihood && filter.leads())
      io.log_likelihood[filter.item] = log_ratio(weighed.sum, prior, filter.model().constant());
  }
  if (!filter.exists) return;
  if (failed) return io.template write_failure<PackedTeam>(filter.item, 0, io.num_particles);
  filter.write(io.out_particles, io.out_log_weights, io.ancestors, filter.item, io.resample);
}

template <Model M>
__global__ void __launch_bounds__(32, kPackedBlocks)
    series_packed(const __grid_constant__ SeriesIo<typename M::Real> io,
                  const __grid_constant__ typename M::Params params, const uint32_t first_item,
                  const uint32_t filters) {
  using Real = typename M::Real;
  PackedFilter<M> filter(io, params, first_item, filters, 2);
  const uint32_t item = filter.item;
  await_previous_kernel();
  filter.load();
  Ledger<Real> ledger;
  ledger.open(io, item);
  Stream stream = io.stream(item);
  --stream.time;
  bool alive = filter.exists;
  __syncwarp();
  for (int step = -1;;) {
    const auto weighed = filter.weigh(io.needs_squares);
    if (alive && filter.leads()) {
      ledger.template record<SoloTeam>(
          io, item, step, 1,
          {weighed.sum, weighed.squares, step < 0 ? WeightSum{} : filter.model().constant()});
    }
    if (alive && !weighed.sum.usable())
      io.template write_failure<PackedTeam>(item, step, 0, io.num_particles);
    alive = alive && weighed.sum.usable();
    __syncwarp();
    if (io.summarises(step)) {
      filter.summarise(weighed, [&](int d, const Moments& moments) {
        if (alive && filter.leads()) io.write_moments(item, step, d, moments);
      });
    }
    if (step + 1 == io.steps) break;

    const bool resample = alive && io.resamples(stream.time + 1, weighed.sum, weighed.squares);
    const Real shift = io.shift(stream.time + 1, weighed.sum);
    filter.choose_ancestors(resample, weighed, io.resampling.offset(io.batch, item, stream));
    ++step;
    ++stream.time;
    filter.prepare(io.first_step + step, step == 0);
    filter.advance(io.predicts(stream), stream, nullptr,
                   [&](Real old) { return resample ? io.equal_log_weight : old - shift; });
    if (alive && io.all_particles)
      filter.write(io.all_particles, io.all_log_weights, io.all_ancestors, io.row(item, step),
                   false);
    __syncwarp();
  }
  if (alive) filter.write(io.out_particles, io.out_log_weights, nullptr, item, false);
}

}  // namespace scifuse::smc::cuda
