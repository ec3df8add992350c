// A range of a series, for batches large enough that only the number of instructions counts. One
// block holds a whole filter, in one buffer of states, and each warp owns two chunks. Other blocks
// hide its barriers, so no warp is set aside: they take turns to be the clerk (clerk.cuh), and
// every so many steps each prepares the model for one of the next.
//
// A step's barriers come after the tiles' peaks, their sums, their places, the marks, and the reads
// of the ancestors' states, which wait in registers to replace the old ones. With a short model
// they stay there until the next peaks' barrier, and so need none of their own.
#pragma once

#include "scifuse/smc/cuda/advance.cuh"
#include "scifuse/smc/cuda/ancestors.cuh"
#include "scifuse/smc/cuda/summarise.cuh"

namespace scifuse::smc::cuda {

template <Model M>
class CompactSeries {
 public:
  using Real = typename M::Real;
  static constexpr int kChunks = CompactShape::kChunks,
                       kMostTiles = CompactShape::most_particles(shape_of<M>()) / kTile;

  // The ledger and the offsets go 32 steps at a time, so that their slow parts run side by side.
  struct Shared {
    TileReduction<Real> reduction[kMostTiles];
    WeightSum sums[3][kMostTiles];  // of the weights, of their squares, and the placer's copy
    TileSlots slots[kMostTiles];
    Weighing weighings[32];
    double offsets[32];
    Ledger<Real> ledger;
    Stream stream;
    Real shift;
    int resample;
    int heaviest[kMostTiles];
  };

  __device__ CompactSeries(const SeriesIo<Real>& io, const typename M::Params& params,
                           uint32_t item, Shared& shared)
      : io_(io),
        params_(params),
        item_(item),
        shared_(shared),
        block_(params, CompactShape::holding(warp_count()), BlockTeam::size()) {
    block_.count = io.num_particles;
  }

  __device__ void run() {
    open();
    // `clerk` is also the warp that prepared the step.
    for (int step = -1, clerk = block_.warps - 1;;) {
      const bool last = step + 1 == io_.steps, summarise = io_.summarises(step);
      Weighed weighed[kChunks];
      weigh(step, clerk, summarise, weighed);
      const TileSlots slots = shared_.slots[tile()];
      const bool failed = __any_sync(kFullWarp, slots.begin < 0),
                 resample = __any_sync(kFullWarp, shared_.resample);
      if (resample) mark(slots, weighed);
      if (block_.warp == clerk && (last || failed || (step & 31) == 30)) record(step);
      if (failed) {
        const int end = min(first_row(kChunks), io_.num_particles);
        return io_.template write_failure<WarpTeam>(item_, step, first_row(0), end);
      }
      if (summarise) sum_moments();
      const bool merges = summarise && block_.warp == clerk;
      if (++clerk == block_.warps) {
        clerk = 0;
        prepare(step + 1 + block_.warp, step < 0);
      }
      __syncthreads();
      if (merges) write_moments(step);
      if (last) break;

      advance(++step, clerk, resample);
    }
    const int64_t first = int64_t{item_} * io_.num_particles;
    SCIFUSE_NO_UNROLL
    for (int c = 0; c < kChunks; ++c) {
      block_.write_states(io_.out_particles + first * io_.state_size, io_.state_size, first_row(c));
      block_.write_log_weights(io_.out_log_weights + first, first_row(c));
    }
  }

 private:
  static constexpr int kOwn = kChunks * kItems;  // particles of each thread
  static constexpr bool kStaysInRegisters = sizeof(Real) == 4 && Short<M>;
  using Tiles = Block<M, 1, false, kChunks, kStaysInRegisters ? kOwn : M::kLanes>;
  using Index = Pack<int, kOwn>;
  using States = RegisterState<Pack<Real, kOwn>, M::kWidth>;
  using Mark = unsigned short;
  // Where it fits, a mark is its state's offset in bytes, which saves computing the address.
  static constexpr int kMarkUnit = shape_of<M>().bytes() == 4 ? 4 : 1;

  // Takes what the model would store.
  struct Held {
    States& states;
    __device__ void store(const Index&, const States& next) const { states = next; }
  };

  // Half the registers of the running sums that they give.
  struct Weighed {
    Vector<Real, kItems> weights;
    double before;  // within the chunk
  };

  __device__ int tile() const {
    return static_cast<unsigned>(block_.warp) / (kTileWarps / kChunks);
  }
  __device__ int in_tile(int c) const { return block_.warp * kChunks % unsigned{kTileWarps} + c; }
  __device__ int first_row(int c) const { return (block_.warp * kChunks + c) * kChunk; }
  __device__ int chunks_of(int tile) const { return block_.warps * kChunks - tile * kTileWarps; }
  __device__ Real* scratch(int warp) const { return block_.scratch + warp * block_.scratch_size; }

  template <class T>
  __device__ Vector<T, kItems>& items(T* array, int c) const {
    return reinterpret_cast<Vector<T, kItems>*>(array + first_row(c))[lane_index()];
  }

  __device__ Summary<Real> summary(int tile) const {
    Summary<Real> own{shared_.heaviest + tile, block_.moments, io_.state_size, chunks_of(tile)};
    own.parts += tile * kTileWarps * 3 * own.pitch();
    return own;
  }

  __device__ void open() {
    if (in_tile(0) == 0) shared_.reduction[tile()].open(chunks_of(tile()), lane_index());
    await_previous_kernel();
    if (BlockTeam::rank() == 0) {
      shared_.ledger.open(io_, item_);
      shared_.stream = io_.stream(item_);
    }
    block_.stage(Rows<Real>::of(io_.particles, io_, item_));
    SCIFUSE_NO_UNROLL
    for (int c = 0; c < kChunks; ++c) {
      items(block_.log_weights, c) =
          load_log_weights(given_log_weights(io_, item_, 0), io_.log_weights.stride[0],
                           block_.count, first_row(c) + lane_index() * kItems);
    }
    await_copies();
    offer_peaks();
  }

  __device__ void prepare(int step, bool fresh) const {
    if (step >= io_.steps) return;
    prepare_all<M, WarpTeam>(params_, io_.batch, {item_, io_.first_step + step, fresh},
                             scratch(block_.warp));
  }

  // A warp's, in any order, and so with no conflict between banks.
  __device__ void clear_marks() const {
    auto* const own = reinterpret_cast<Vector<Mark, 8>*>(marks() + first_row(0)) + lane_index();
    SCIFUSE_UNROLL
    for (int c = 0; c < kChunks; ++c) own[32 * c] = {};
  }

  __device__ Mark* marks() const { return reinterpret_cast<Mark*>(block_.marks); }

  // Also clears the marks.
  __device__ void offer_peaks() {
    static_assert(kChunks == 2);
    SCIFUSE_UNROLL
    for (int c = 0; c < kChunks; ++c) log_weights_[c] = items(block_.log_weights, c);
    const Real peak = warp_max(fmax(peak_of(log_weights_[0]), peak_of(log_weights_[1])));
    if (lane_index() < kChunks)
      shared_.reduction[tile()].peak.element[in_tile(lane_index())] = peak;
    clear_marks();
    if (io_.mean) summary(tile()).reset(in_tile(0));
    __syncthreads();
  }

  // Also places the tiles.
  __device__ void weigh(int step, int clerk, bool summarise, Weighed (&weighed)[kChunks]) const {
    TileReduction<Real>& reduction = shared_.reduction[tile()];
    const TileScale<Real> scale = reduction.scale();
    SCIFUSE_UNROLL
    for (int c = 0; c < kChunks; ++c) {
      const auto& log_weights = log_weights_[c];
      if (summarise) summary(tile()).nominate(scale, log_weights, in_tile(c));
      weighed[c] = {weights_of(scale, log_weights),
                    reduction.offer_sum(scale, log_weights, io_.needs_squares, in_tile(c)).before};
    }
    __syncthreads();
    // Every other warp waits for these two, so they work side by side.
    if (block_.warp == (clerk > 0 ? clerk : block_.warps) - 1) place(step);
    if (block_.warp == clerk) conclude(step, clerk);
    __syncthreads();
  }

  __device__ void sum_moments() const {
    const TileScale<Real> scale = shared_.reduction[tile()].scale();
    const typename Tiles::States states{block_.states.data + tile() * kTile * M::kWidth};
    SCIFUSE_NO_UNROLL
    for (int c = 0; c < kChunks; ++c) {
      summary(tile()).template sum<M::kWidth>(scale, block_.log_weights + tile() * kTile, states,
                                              in_tile(c));
    }
  }

  // Read at each use, or its round keys would take registers from the rest of the step.
  __device__ Stream stream_at(int step) const {
    Stream stream = shared_.stream;
    stream.time += step;
    return stream;
  }

  __device__ void place(int step) const {
    const int turn = (step + 1) & 31, own = lane_index();
    if (turn == 0)
      shared_.offsets[own] = io_.resampling.offset(io_.batch, item_, stream_at(step + own));
    if (own < io_.num_tiles) shared_.sums[2][own] = shared_.reduction[own].sum();
    __syncwarp();
    const Weights weights{nullptr, shared_.sums[2], shared_.slots, io_.num_particles};
    weights.place<WarpTeam>(io_.num_particles, shared_.offsets[turn]);
  }

  __device__ void conclude(int step, int clerk) const {
    const int turn = (step + 1) & 31, own = lane_index();
    if (own < io_.num_tiles) {
      shared_.sums[0][own] = shared_.reduction[own].sum();
      if (io_.needs_squares) shared_.sums[1][own] = shared_.reduction[own].squares();
    }
    __syncwarp();
    Weighing found{};
    found.sum = SumOverTiles<WarpTeam>(shared_.sums[0], io_.num_tiles).sum();
    if (io_.needs_squares)
      found.squares = SumOverTiles<WarpTeam>(shared_.sums[1], io_.num_tiles).sum();
    if (step >= 0) found.constant = M(params_, scratch(clerk)).constant();
    if (own > 0) return;
    shared_.weighings[turn] = found;
    const uint32_t next = stream_at(step + 1).time;
    shared_.shift = io_.shift(next, found.sum);
    shared_.resample =
        step + 1 < io_.steps && found.sum.usable() && io_.resamples(next, found.sum, found.squares);
  }

  __device__ void write_moments(int step) const {
    SCIFUSE_NO_UNROLL
    for (int d = 0; d < io_.state_size; ++d) {
      const Moments merged =
          merge_moments<WarpTeam>(shared_.weighings[(step + 1) & 31].sum, shared_.sums[0],
                                  io_.num_tiles, [&](int tile) { return summary(tile).of(d); });
      if (lane_index() == 0) io_.write_moments(item_, step, d, merged);
    }
  }

  __device__ void record(int step) const {
    const int turn = (step + 1) & 31;
    Ledger<Real> ledger = shared_.ledger;
    ledger.template record<WarpTeam>(io_, item_, step - turn, turn + 1,
                                     shared_.weighings[min(lane_index(), turn)]);
    __syncwarp();
    if (lane_index() == 0) shared_.ledger = ledger;
  }

  __device__ void mark(const TileSlots& slots, const Weighed (&weighed)[kChunks]) const {
    SCIFUSE_UNROLL
    for (int c = 0; c < kChunks; ++c) {
      const Cumulative cumulative = shared_.reduction[tile()].within_tile(
          {running_sum(afresh(weighed[c].weights)), weighed[c].before}, in_tile(c));
      mark_offspring<kChunks * kChunk>(marks_from<kMarkUnit>(marks(), 0), slots.begin, slots.end,
                                       slots, cumulative,
                                       (warp_index() + c) * kChunk + BlockTeam::rank() * kItems);
    }
  }

  __device__ Index own_rows() const {
    return Index::from([&](int k) { return striped_row(k, first_row(0)); });
  }

  // Returns the states of the slots' ancestors.
  __device__ States inherit() const {
    fill_gaps_of_two(marks() + first_row(0));
    const auto marked = Index::from([&](int k) { return marks()[own_rows().lane[k]]; });
    if constexpr (kMarkUnit == 1) {
      return block_.states.load(marked);
    } else {
      // Unless the offset is opaque, the base is added by an instruction of its own.
      const auto* const bytes = reinterpret_cast<const char*>(block_.states.data);
      return {Pack<Real, kOwn>::from(
          [&](int k) { return *reinterpret_cast<const Real*>(bytes + afresh(marked.lane[k])); })};
    }
  }

  __device__ void lower_weights() const {
    SCIFUSE_UNROLL
    for (int c = 0; c < kChunks; ++c) lower(items(block_.log_weights, c), shared_.shift);
    __syncwarp();
  }

  __device__ void advance(int step, int clerk, bool resample) {
    const auto run_model = [&](auto load, const auto& to) {
      const Stream stream = uniform(stream_at(step));
      block_.advance(M(params_, scratch(clerk)), 0, io_.predicts(stream), stream, nullptr, load, to,
                     EqualOrKept<Real>{resample, io_.equal_log_weight});
      offer_peaks();
    };
    if (!resample) lower_weights();
    if constexpr (kStaysInRegisters) {
      States states = resample ? inherit() : block_.states.load(own_rows());
      run_model([&](const Index&) { return states; }, Held{states});
      block_.states.store(own_rows(), states);
    } else {
      if (resample) {
        const States states = inherit();
        __syncthreads();
        block_.states.store(own_rows(), states);
      }
      run_model([&](const auto& row) { return block_.states.load(row); }, block_.states);
    }
  }

  const SeriesIo<Real>& io_;
  const typename M::Params& params_;
  uint32_t item_;
  Shared& shared_;
  Tiles block_;
  Vector<Real, kItems> log_weights_[kChunks];  // the thread's own, from the peaks to the sums
};

template <Model M>
__global__ void __maxnreg__(CompactShape::registers(shape_of<M>()))
    series_compact(const __grid_constant__ SeriesIo<typename M::Real> io,
                   const __grid_constant__ typename M::Params params, const uint32_t first_item) {
  __shared__ typename CompactSeries<M>::Shared shared;
  CompactSeries<M>(io, params, first_item + blockIdx.x, *uniform_shared(&shared)).run();
}

}  // namespace scifuse::smc::cuda
