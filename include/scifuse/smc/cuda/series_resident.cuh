// A range of a series, for a filter that fits the shared memory of one block or one cluster and
// resamples systematically. A block owns one tile. At each step its workers mark their offspring's
// slots, in whichever block has them; after a barrier they gather from one buffer of states and
// predict into the other. Meanwhile the clerk keeps the ledger and prepares the step after, in the
// second of two scratches. A light, narrow model is never spread: its second half of warps draw the
// noise of the step after, in the second of two buffers. A large batch of wider states has one
// buffer: the ancestors' states replace the old ones by way of registers, and are predicted in
// place.
#pragma once

#include "scifuse/smc/cuda/advance.cuh"
#include "scifuse/smc/cuda/ancestors.cuh"
#include "scifuse/smc/cuda/clerk.cuh"
#include "scifuse/smc/cuda/summarise.cuh"

namespace scifuse::smc::cuda {

template <bool InPlace>
struct MarkOf {
  using Type = int;
};

// Short ones leave room for a third block of the widest states.
template <>
struct MarkOf<true> {
  using Type = unsigned short;
};

template <Model M, int Spread>
class ResidentSeries {
 public:
  using Real = typename M::Real;

  struct Shared {
    Desk<Real> desk;
    TileMoments moments[M::kWidth];
    Signal summed;
    int heaviest;
  };

  __device__ ResidentSeries(const SeriesIo<Real>& io, const typename M::Params& params,
                            uint32_t item, Shared& shared)
      : io_(io),
        params_(params),
        item_(item),
        shared_(shared),
        block_(params, kHolding, threads_before_clerk() / (kAhead ? 2 : 1)) {
    block_.take_tile(io, Cluster::rank());
  }

  __device__ void run() {
    shared_.desk.open(io_.num_tiles, block_.warps, block_.workers);
    if (BlockTeam::rank() == 0) shared_.summed.open(32 * block_.warps);
    __syncthreads();
    await_previous_kernel();
    if (!alone()) Cluster::wait();
    if (32 * block_.warp < block_.workers) {
      work();
    } else if (kAhead && 32 * block_.warp < threads_before_clerk()) {
      draw();
    } else {
      serve();
    }
    // Another block may still be reading this one's moments.
    if (!alone()) stand_by();
  }

 private:
  static constexpr bool kAhead = shape_of<M>().draws_ahead(Spread),
                        kSpreads = Spread > 1 && !kAhead,
                        kInPlace = shape_of<M>().updates_in_place(Spread);
  // Components that move together, which is 64 registers.
  static constexpr int kMoved = 32 / sizeof(Real);
  using Tile = Block<M, kSpreads ? Spread : 1, kAhead>;
  using Mark = typename MarkOf<kInPlace>::Type;
  static constexpr Holding kHolding = kInPlace ? kResidentInPlace : kResidentSeries;
  static_assert(sizeof(Mark) == kHolding.mark_bytes);

  __device__ Mark* marks() const { return reinterpret_cast<Mark*>(block_.marks); }
  __device__ int tile() const { return static_cast<unsigned>(block_.first) / kTile; }
  __device__ bool alone() const { return io_.num_tiles == 1; }
  __device__ Summary<Real> summary() const {
    return {&shared_.heaviest, block_.moments, io_.state_size, block_.warps};
  }

  // Before step `next`, whose time that is.
  __device__ bool resamples(int next, uint32_t time, const Totals& totals) const {
    return __any_sync(kFullWarp,
                      next < io_.steps && io_.resamples(time, totals.sum, totals.second));
  }

  // Whether the cluster has a barrier after the marks that follow `step`.
  __device__ bool meets(int step, bool resample) const {
    return !alone() && (resample || io_.summarises(step));
  }

  // Returns placing() once every block has cleared its marks and read the last step's moments. That
  // barrier is passed while the sums go round the cluster.
  template <class Place>
  __device__ auto once_clear(Place placing) const {
    if (!alone()) Cluster::arrive_from_own_memory();
    const auto found = placing();
    if (!alone()) Cluster::wait();
    return found;
  }

  __device__ void work() {
    block_.stage(Rows<Real>::of(io_.particles, io_, item_));
    if (block_.owns_chunk())
      own_items(block_.log_weights) = load_log_weights(io_, item_, block_.first, block_.count);
    Stream stream = uniform_stream(io_, item_);
    await_copies();
    for (int step = -1;; ++stream.time) {
      const int round = (step + 1) & 1;
      const bool last = step + 1 == io_.steps;
      Cumulative cumulative;
      if (block_.owns_chunk()) {
        cumulative = weigh(round, io_.summarises(step));
      } else {
        shared_.desk.stand_by(round, block_.workers);
      }
      const auto [slots, totals] =
          once_clear([&] { return shared_.desk.placing(io_, round, tile(), io_.needs_squares); });
      if (__any_sync(kFullWarp, slots.begin < 0)) {
        const int first = block_.first + chunk_start();
        return io_.template write_failure<WarpTeam>(
            item_, step, first, block_.owns_chunk() ? min(first + kChunk, io_.num_particles) : 0);
      }
      const bool resample = resamples(step + 1, stream.time, totals);
      mark(step, resample, slots, cumulative);
      if (last) break;
      if (block_.owns_chunk()) inherit(resample, io_.shift(stream.time, totals.sum));
      advance(++step, stream);
    }
    if (block_.owns_chunk()) write_out(io_.out_particles, io_.out_log_weights, item_);
  }

  __device__ Cumulative weigh(int round, bool summarise) const {
    own_items(marks()) = {};
    if (summarise) summary().reset();
    const auto log_weights = own_items(block_.log_weights);
    TileScale<Real> scale(0);
    const Cumulative cumulative = shared_.desk.weigh(
        round, block_.workers, log_weights, io_.needs_squares, [&](const TileScale<Real>& found) {
          scale = found;
          if (summarise) summary().nominate(scale, log_weights);
        });
    if (!summarise) return cumulative;
    summary().template sum<M::kWidth>(scale, block_.log_weights, block_.states);
    shared_.summed.arrive();
    return cumulative;
  }

  __device__ void mark(int step, bool resample, const TileSlots& slots,
                       const Cumulative& cumulative) const {
    const auto mark_with = [&](auto mark_of) {
      if (resample && block_.owns_chunk())
        mark_offspring(mark_of, slots.begin, slots.end, slots, cumulative,
                       block_.first + BlockTeam::rank() * kItems);
    };
    if (alone()) {
      mark_with(marks_from(marks(), 0));
      return sync_workers(block_.workers);
    }
    mark_with([&](int slot, int particle, bool wanted) {
      Mark* const mark = Cluster::in_tiles(marks(), slot);
      if (wanted) *mark = static_cast<Mark>(particle);
    });
    if (!meets(step, resample)) return;
    Cluster::arrive();
    Cluster::wait();
  }

  // Leaves each slot's ancestor among the marks, and its prior among the log-weights.
  __device__ void inherit(bool resample, Real shift) const {
    if (resample) {
      own_items(block_.log_weights) = splat(io_.equal_log_weight);
      fill_gaps(marks() + chunk_start());
      if constexpr (kInPlace) copy_ancestors();
      return;
    }
    lower(own_items(block_.log_weights), shift);
    if (kInPlace && !io_.all_ancestors) return __syncwarp();
    keep_particles(marks(), block_.first, block_.count);
  }

  // Component d of a particle, in whichever block has it.
  static __device__ const Real* in_cluster(const typename Tile::States& states, unsigned particle,
                                           int d) {
    return Cluster::in_block(states.at(particle % kTile, d), particle / kTile);
  }

  __device__ void copy_ancestors() const {
    SCIFUSE_NO_UNROLL
    for (int first = 0; first < M::kWidth; first += kMoved) {
      Vector<Real, kMoved> moved[kItems];
      SCIFUSE_UNROLL
      for (int k = 0; k < kItems; ++k) {
        const int particle = marks()[striped_row(k)];
        moved[k] = load_pieces<kMoved, Real>(
            first, [&](int d) { return in_cluster(block_.states, particle, d); });
      }
      if (alone()) {
        sync_workers(block_.workers);
      } else {
        Cluster::arrive();
        Cluster::wait();
      }
      SCIFUSE_UNROLL
      for (int k = 0; k < kItems; ++k)
        block_.states.set_components(striped_row(k), first, moved[k]);
    }
  }

  __device__ void advance(int step, const Stream& stream) {
    if (kSpreads) sync_workers(block_.workers);
    const auto ancestor = [&](int row) -> int { return marks()[row]; };
    const auto previous = block_.states;
    if (!kInPlace) {
      block_.states = block_.other_states;
      block_.other_states = previous;
    }
    const auto load = [&](const typename Tile::Index& row) {
      if (kInPlace) return previous.load(row);
      const auto particle = row.from([&](int k) { return ancestor(row.lane[k]); });
      if (alone()) return previous.load(particle);
      return load_state<Real, M::kWidth, M::kLanes>(
          [&](int k, int d) { return in_cluster(previous, particle.lane[k], d); });
    };
    block_.advance(M(params_, block_.scratch_for(step)), step & 1, io_.predicts(stream), stream,
                   nullptr, load, block_.states, [&](int row) { return block_.log_weights[row]; });
    if (kSpreads) sync_workers(block_.workers);
    if (!io_.all_particles || !block_.owns_chunk()) return;
    write_out(io_.all_particles, io_.all_log_weights, io_.row(item_, step));
    write_striped(io_.all_ancestors + io_.row(item_, step) * io_.num_particles + block_.first,
                  block_.count, ancestor);
    __syncwarp();
  }

  __device__ void write_out(Real* particles, Real* log_weights, int64_t row) const {
    block_.write_states(particles + row * io_.num_particles * io_.state_size, io_.state_size);
    block_.write_log_weights(log_weights + row * io_.num_particles);
  }

  // A barrier of the cluster, for a warp that has nothing to show at it.
  static __device__ void stand_by() {
    Cluster::arrive_without_fence();
    Cluster::wait();
  }

  __device__ void draw() const {
    Stream stream = uniform_stream(io_, item_);
    for (int step = 0;; ++step, ++stream.time) {
      if (step < io_.steps) block_.draw_ahead(stream, block_.warp - block_.warps, step & 1);
      shared_.desk.await_sums(step & 1);
      const auto [slots, totals] = once_clear(
          [&] { return shared_.desk.placing(io_, step & 1, tile(), io_.needs_squares); });
      if (slots.begin < 0) return;
      if (meets(step - 1, resamples(step, stream.time, totals))) stand_by();
      if (step == io_.steps) return;
    }
  }

  // The second scratch starts as a copy, since what a model prepares once may take long.
  __device__ void prepare(int step) const {
    if (step == 1) {
      __syncwarp();
      SCIFUSE_NO_UNROLL
      for (int k = lane_index(); k < block_.scratch_size; k += 32)
        block_.scratch_for(1)[k] = block_.scratch[k];
      __syncwarp();
    }
    prepare_all<M, WarpTeam>(params_, io_.batch, {item_, io_.first_step + step, step == 0},
                             block_.scratch_for(step));
  }

  // Lane l draws for, and keeps the weighing of, every 32nd step, so that the slow parts run side
  // by side.
  __device__ void serve() const {
    Desk<Real>& desk = shared_.desk;
    const bool keeps_ledger = block_.first == 0;
    Ledger<Real> ledger;
    if (keeps_ledger) ledger.open(io_, item_);
    Weighing kept{};
    double offsets = 0;
    const uint32_t first_time = io_.stream(item_).time;
    for (int step = -1;; ++step) {
      const int turn = (step + 1) & 31, round = turn & 1;
      const bool last = step + 1 == io_.steps;
      if (keeps_ledger && step >= 0) {
        const WeightSum constant = M(params_, block_.scratch_for(step)).constant();
        if (lane_index() == turn) kept.constant = constant;
      }
      if (!last) prepare(step + 1);
      if (turn == 0) {
        Stream stream = io_.stream(item_);
        stream.time += step + lane_index();
        offsets = io_.resampling.offset(io_.batch, item_, stream);
      }
      if (lane_index() == turn) desk.offset[round] = offsets;

      desk.await_sums(round);
      const auto [sum, squares] = once_clear([&] {
        return desk.place(io_, turn,
                          io_.needs_squares ? desk.reduction[round].squares() : WeightSum{},
                          io_.needs_squares);
      });
      if (sum.usable())
        share_moments(step, round, sum, resamples(step + 1, first_time + step + 1, {sum, squares}));
      if (lane_index() == turn) kept = {sum, squares, kept.constant};
      const bool ends = last || !sum.usable();
      if (keeps_ledger && (ends || turn == 31))
        ledger.template record<WarpTeam>(io_, item_, step - turn, turn + 1, kept);
      if (ends) return;
    }
  }

  // In a cluster this is also the clerk's part in the barriers after the marks.
  __device__ void share_moments(int step, int round, const WeightSum& sum, bool resample) const {
    const int size = io_.summarises(step) ? io_.state_size : 0, d = lane_index();
    if (size > 0) shared_.summed.wait((step - io_.first_summary) & 1);
    if (alone()) {
      if (d < size) io_.write_moments(item_, step, d, moments_of_only_tile(sum, summary().of(d)));
      return;
    }
    if (!meets(step, resample)) return;
    if (d < size) shared_.moments[d] = summary().of(d);
    __syncwarp();
    Cluster::arrive();
    Cluster::wait();
    for (int first = 0; kInPlace && resample && first < M::kWidth; first += kMoved) stand_by();
    // The last blocks take them, since the first keeps the ledger.
    for (int own = io_.num_tiles - 1 - tile(); own < size; own += io_.num_tiles) {
      const Moments merged = merge_moments<WarpTeam>(
          sum, shared_.desk.mailbox.sums[round][0], io_.num_tiles,
          [&](int block) { return *Cluster::in_block(shared_.moments + own, block); });
      if (d == 0) io_.write_moments(item_, step, own, merged);
    }
  }

  const SeriesIo<Real>& io_;
  const typename M::Params& params_;
  uint32_t item_;
  Shared& shared_;
  Tile block_;
};

template <Model M, int Spread>
__global__ void __launch_bounds__(block_threads(kResidentSeries, Spread),
                                  resident_blocks(shape_of<M>(), Spread))
    series_resident(const __grid_constant__ SeriesIo<typename M::Real> io,
                    const __grid_constant__ typename M::Params params, const uint32_t first_item) {
  __shared__ typename ResidentSeries<M, Spread>::Shared shared;
  ResidentSeries<M, Spread>(io, params, first_item + Cluster::index(), *uniform_shared(&shared))
      .run();
}

}  // namespace scifuse::smc::cuda
