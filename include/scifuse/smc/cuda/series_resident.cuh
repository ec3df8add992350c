// A range of a series, for a filter that fits the shared memory of one block or one cluster and
// resamples systematically. A block owns one tile. At each step its workers mark their offspring's
// slots, in whichever block has them; after a barrier they gather from one buffer of states and
// predict into the other. Meanwhile the clerk keeps the ledger and prepares the step after, in the
// second of two scratches.
#pragma once

#include "scifuse/smc/cuda/advance.cuh"
#include "scifuse/smc/cuda/ancestors.cuh"
#include "scifuse/smc/cuda/clerk.cuh"
#include "scifuse/smc/cuda/summarise.cuh"

namespace scifuse::smc::cuda {

// A filter's states, whichever block holds them.
template <class States>
struct ClusterRows {
  States own;
  bool alone;

  template <int Lanes>
  __device__ auto load(const Pack<int, Lanes>& particle) const {
    if (alone) return own.load(particle);
    return own.template load_from<Lanes>([&](int k) {
      const unsigned index = particle.lane[k];
      return Cluster::in_block(own.data + index % kTile * own.kPitch, index / kTile);
    });
  }
};

template <Model M, int Spread>
class ResidentSeries {
 public:
  using Real = typename M::Real;

  struct Shared {
    Desk<Real> desk;
    TileMoments moments[M::kWidth];
    Real shift;
    int heaviest;
    bool resample;
  };

  __device__ ResidentSeries(const SeriesIo<Real>& io, const typename M::Params& params,
                            uint32_t item, Shared& shared)
      : io_(io),
        params_(params),
        item_(item),
        shared_(shared),
        block_(params, kResidentSeries, worker_threads()) {
    block_.take_tile(io, Cluster::rank());
  }

  __device__ void run() {
    shared_.desk.open(io_.num_tiles, block_.warps);
    await_previous_kernel();
    if (!alone()) Cluster::wait();
    if (block_.warp == worker_threads() / 32) {
      serve();
    } else {
      work();
    }
    // Another block may still be reading this one's moments.
    if (alone()) return;
    Cluster::arrive_without_fence();
    Cluster::wait();
  }

 private:
  __device__ bool alone() const { return io_.num_tiles == 1; }
  __device__ Summary<Real> summary() const {
    return {&shared_.heaviest, block_.moments, io_.state_size, block_.warps};
  }
  __device__ Real* scratch(int step) const {
    return block_.scratch + (step & 1) * M::scratch_size(params_);
  }

  __device__ void work() {
    block_.stage(Rows<Real>::of(io_.particles, io_, item_));
    if (block_.owns_chunk())
      own_items(block_.log_weights) = load_log_weights(io_, item_, block_.first, block_.count);
    Stream stream = uniform_stream(io_, item_);
    await_copies();
    for (int step = -1;; ++stream.time) {
      const Cumulative cumulative = weigh(io_.mean && step >= 0);
      const TileSlots slots = shared_.desk.slots[static_cast<unsigned>(block_.first) / kTile];
      if (slots.begin < 0) {
        const int first = block_.first + chunk_start();
        return io_.template write_failure<WarpTeam>(item_, step, first,
                                                    min(first + kChunk, io_.num_particles));
      }
      const bool resample = shared_.resample;
      mark(resample, slots, cumulative);
      if (++step == io_.steps) break;
      advance(step, resample, stream);
    }
    if (block_.owns_chunk()) write_out(io_.out_particles, io_.out_log_weights, item_);
  }

  __device__ Cumulative weigh(bool summarise) const {
    TileReduction<Real>& reduction = shared_.desk.reduction;
    const bool owner = block_.owns_chunk();
    Vector<Real, kItems> log_weights{};
    if (owner) {
      own_items(block_.marks) = {};
      if (summarise) summary().reset();
      reduction.offer_peak(log_weights = own_items(block_.log_weights));
    }
    sync_workers();
    const TileScale<Real> scale = reduction.scale();
    Cumulative cumulative =
        owner ? reduction.offer_sum(scale, log_weights, io_.needs_squares) : Cumulative{};
    if (owner && summarise) summary().nominate(scale, log_weights);
    sync_all();
    if (owner && summarise)
      summary().template sum<smaller(M::kWidth, 4)>(scale, block_.log_weights, block_.states);
    reduction.finish(cumulative);
    sync_all();
    return cumulative;
  }

  __device__ void mark(bool resample, const TileSlots& slots, const Cumulative& cumulative) const {
    const auto mark_with = [&](auto mark_of) {
      if (resample && block_.owns_chunk())
        mark_offspring(mark_of, slots.begin, slots.end, slots, cumulative,
                       block_.first + BlockTeam::rank() * kItems);
    };
    if (alone()) {
      mark_with([&](int slot) -> int& { return block_.marks[slot]; });
      return sync_workers();
    }
    mark_with([&](unsigned slot) -> int& {
      return *Cluster::in_block(block_.marks + slot % kTile, slot / kTile);
    });
    Cluster::arrive();
    Cluster::wait();
  }

  __device__ void advance(int step, bool resample, const Stream& stream) {
    if (block_.owns_chunk() && resample) fill_gaps(block_.marks + chunk_start());
    if (block_.owns_chunk() && !resample) keep_particles(block_.marks, block_.first, block_.count);
    if (Spread > 1) sync_workers();
    const Real shift = shared_.shift;
    const auto ancestor = [&](int row) { return block_.marks[row]; };
    const ClusterRows<typename Block<M>::States> previous{block_.states, alone()};
    block_.states = block_.other_states;
    block_.other_states = previous.own;
    block_.advance(M(params_, scratch(step)), io_.predict || step > 0, stream, nullptr, previous,
                   block_.states, ancestor, [&](int row) {
                     return resample ? io_.equal_log_weight : block_.log_weights[row] - shift;
                   });
    if (Spread > 1) sync_workers();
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

  // Lane l draws for, and keeps the weighing of, every 32nd step, so that the slow parts run side
  // by side.
  __device__ void serve() const {
    Desk<Real>& desk = shared_.desk;
    const bool keeps_ledger = block_.first == 0;
    Ledger<Real> ledger;
    if (keeps_ledger) ledger.open(io_, item_);
    Weighing kept{};
    double offsets = 0;
    for (int step = -1;; ++step) {
      const int turn = (step + 1) & 31, round = turn & 1;
      const bool last = step + 1 == io_.steps;
      if (keeps_ledger && step >= 0) {
        const WeightSum constant = M(params_, scratch(step)).constant();
        if (lane_index() == turn) kept.constant = constant;
      }
      if (!last)
        prepare_all<M, WarpTeam>(params_, io_.batch, {item_, io_.first_step + step + 1, step < 1},
                                 scratch(step + 1));
      if (turn == 0) {
        Stream stream = io_.stream(item_);
        stream.time += step + lane_index();
        offsets = io_.resampling.offset(io_.batch, item_, stream);
      }
      const double offset = from_lane(offsets, turn);

      sync_all();
      WeightSum squares = io_.needs_squares ? desk.reduction.squares() : WeightSum{};
      const WeightSum sum = desk.place(io_, offset, round, squares);
      if (io_.needs_squares) squares = desk.total_of_second(io_, round, squares);
      if (lane_index() == 0) {
        shared_.resample = !last && io_.resamples(step, sum, squares);
        shared_.shift = io_.shift(step, sum);
      }
      sync_all();

      if (sum.usable()) share_moments(step, round, sum, last);
      if (lane_index() == turn) kept = {sum, squares, kept.constant};
      const bool ends = last || !sum.usable();
      if (keeps_ledger && (ends || turn == 31))
        ledger.template record<WarpTeam>(io_, item_, step - turn, turn + 1, kept);
      if (ends) return;
    }
  }

  // In a cluster this is also the clerk's part in the barrier after the marks.
  __device__ void share_moments(int step, int round, const WeightSum& sum, bool last) const {
    const int size = io_.mean && step >= 0 ? io_.state_size : 0, d = lane_index();
    if (alone()) {
      if (d < size) io_.write_moments(item_, step, d, moments_of_only_tile(sum, summary().of(d)));
      return;
    }
    if (d < size) shared_.moments[d] = summary().of(d);
    if (d == 0 && !last) shared_.desk.mailbox.expect(io_.num_tiles);
    __syncwarp();
    Cluster::arrive();
    Cluster::wait();
    // The last blocks take them, since the first keeps the ledger.
    for (int own = io_.num_tiles - 1 - block_.first / kTile; own < size; own += io_.num_tiles) {
      const Moments merged = merge_moments<WarpTeam>(
          sum, shared_.desk.mailbox.sums[round][0], io_.num_tiles,
          [&](int tile) { return *Cluster::in_block(shared_.moments + own, tile); });
      if (d == 0) io_.write_moments(item_, step, own, merged);
    }
  }

  const SeriesIo<Real>& io_;
  const typename M::Params& params_;
  uint32_t item_;
  Shared& shared_;
  Block<M, Spread> block_;
};

template <Model M, int Spread>
__global__ void __launch_bounds__(block_threads(kResidentSeries, Spread),
                                  blocks_per_multiprocessor<M>(kResidentSeries, Spread))
    series_resident(const __grid_constant__ SeriesIo<typename M::Real> io,
                    const __grid_constant__ typename M::Params params, const uint32_t first_item) {
  __shared__ typename ResidentSeries<M, Spread>::Shared shared;
  ResidentSeries<M, Spread>(io, params, first_item + Cluster::index(), shared).run();
}

}  // namespace scifuse::smc::cuda
