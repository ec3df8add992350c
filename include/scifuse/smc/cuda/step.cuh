// One step. A block owns one tile, whose states stay in its shared memory from the load to the
// store, and writes its own particles' offspring wherever they fall. A filter of one block or one
// cluster takes a single pass. A larger one is predicted twice, first for its sums and then for its
// offspring, which moves fewer bytes than storing the prediction would. There a heavy tile would
// leave one block with all the work, so a tile's own block stops at the end of the span after the
// one it starts in, and each span's helper covers what reaches it from further back.
//
// A block takes one tile after another. Its clerk stays a tile ahead: it finds the next, and
// prepares what has changed in the second of two scratches.
#pragma once

#include "scifuse/smc/cuda/advance.cuh"
#include "scifuse/smc/cuda/ancestors.cuh"
#include "scifuse/smc/cuda/clerk.cuh"

namespace scifuse::smc::cuda {

template <Model M, int Spread>
class Step {
 public:
  using Real = typename M::Real;

  struct Task {
    int64_t particles, normals;  // the filter's offsets
    const Real* log_weights;     // the tile's
    int64_t first_slot;
    int tile;  // negative if there is no more to do
    int span;  // a helper's
    uint32_t place;
    uint32_t stream;
  };

  struct Shared {
    Desk<Real> desk;
    TileReduction<Real> prior[2];
    Task tasks[4];  // the workers may be finishing one as the clerk posts the next but one
    int turns[kMostSpread * kTileWarps];  // each worker's; spilled instead, it would miss L1
  };

  __device__ Step(const StepIo<Real>& io, const typename M::Params& params,
                  const Workspace<Real>& work, StepPass pass, Shared& shared)
      : io_(io),
        params_(params),
        work_(work),
        pass_(pass),
        shared_(shared),
        block_(params, kInThrees ? kStepOfOneTile : kStep, threads_before_clerk()) {}

  __device__ void run() {
    const int workers = block_.workers / 32;
    const bool clerk = block_.warp == workers;
    shared_.desk.open(in_cluster() ? io_.num_tiles : 1, block_.warps, block_.workers);
    for (auto& each : shared_.prior) each.open(block_.warps);
    const Task first = find_task();
    if (!take(first)) return;
    if (clerk) post(0, first);

    if (io_.key_array || io_.streams.rows) await_inputs();
    stream_ = uniform_stream(io_, item(first));
    if constexpr (kAhead) {
      if (!clerk && !io_.normals.data) block_.draw_ahead(stream_, block_.warp, 0);
    }
    // A block's tasks share a row of the table of streams, which adds this to each one's own.
    stream_.filter = uniform(stream_.filter - first.stream);
    await_inputs();
    if (clerk) {
      prefetch(first);
    } else {
      load(first);
    }
    // The clerk takes the first part alone, and the last workers take the rest.
    prepare_all<M, WarpTeam>(params_, io_.batch, {item(first), 0, true}, block_.scratch,
                             workers - block_.warp, clerk ? 1 << 20 : workers);
    __syncthreads();
    if (in_cluster()) Cluster::wait();
    if (clerk) return serve();
    for (int turn = 0;;) {
      volatile int& parked = shared_.turns[block_.warp];
      if (kRepeats && lane_index() == 0) parked = turn;
      work(turn);
      if (!kRepeats) return;
      turn = static_cast<int>(uniform(lane_index() == 0 ? parked + 1 : 0));
      if (!take(task(turn))) return;
      sync_workers(block_.workers);
      load(task(turn));
    }
  }

 private:
  static constexpr bool kAhead = shape_of<M>().draws_ahead(Spread),
                        kInThrees = shape_of<M>().steps_in_threes(Spread);
  static constexpr bool kRepeats = !kAhead && !kInThrees;
  // Wide states come straight from global memory, since warps would queue to stage so many bytes.
  static constexpr bool kStages = shape_of<M>().narrow();
  // Smaller states arrive in time for their use; fetching them earlier only crowds the L2 cache.
  static constexpr bool kPrefetches = shape_of<M>().bytes() > 64;
  // In threes there are registers for the built-in model to share its matrices between two lanes.
  static constexpr int kLanes = kInThrees && !DrawsFreely<M> ? 2 : M::kLanes;
  // Tiles of slots that are resampled at a time, so that an average tile needs one round.
  static constexpr int kWindow = 2;
  using Mark = unsigned short;
  static_assert(kWindow * sizeof(Mark) <= sizeof(Real));

  __device__ bool in_cluster() const { return pass_ == StepPass::whole && io_.num_tiles > 1; }
  __device__ bool weighs_prior() const {
    return io_.log_likelihood && pass_ != StepPass::offspring;
  }
  __device__ Task& task(int turn) const { return shared_.tasks[turn & 3]; }
  __device__ uint32_t item(const Task& task) const { return io_.first_item + task.place; }
  __device__ Weights weights(const Task& task) const { return work_.weights(io_, task.place); }
  __device__ Real* scratch(int turn) const { return block_.scratch_for(turn); }

  // The second pass starts only once the first has ended, so it can predict while the kernel
  // between them is still placing the tiles.
  __device__ void await_inputs() const {
    if (pass_ != StepPass::offspring) await_previous_kernel();
  }

  __device__ bool take(const Task& task) {
    const auto tile = static_cast<int>(uniform(task.tile));
    block_.take_tile(io_, tile);
    return tile >= 0;
  }

  __device__ void load(const Task& own) const {
    if constexpr (kStages) block_.stage(Rows<Real>::from(own.particles, io_.particles, io_));
    fetch_prior(own.log_weights);
  }

  __device__ void work(int turn) const {
    const Task& own = task(turn);
    const int round = turn & 1;
    const bool owner = block_.owns_chunk();
    predict(turn);
    if (Spread > 1) sync_workers(block_.workers);

    Cumulative cumulative;
    if (owner) {
      cumulative = weigh(turn);
    } else {
      shared_.desk.stand_by(round, block_.workers);
    }
    if (pass_ == StepPass::weighted || pass_ == StepPass::sums) return;
    const TileSlots slots = pass_ == StepPass::whole
                                ? shared_.desk.placing(io_, round, own.tile, false).slots
                                : shared_.desk.slots[round];
    if (static_cast<int>(uniform(slots.begin)) < 0) return write_failure(own);
    const int span = own.span;
    const int begin = span > 0 ? span * kSpan : slots.begin;
    write_offspring(
        own, slots, static_cast<int>(uniform(begin)),
        static_cast<int>(uniform(min(slots.end, (begin & -kSpan) + (span > 0 ? 1 : 2) * kSpan))),
        cumulative);
  }

  // They take the place of the log-weights, once those are in registers.
  __device__ Mark* marks() const { return reinterpret_cast<Mark*>(block_.log_weights); }

  // Starts to load the warp's share of the given log-weights.
  __device__ void fetch_prior(const Real* given) const {
    constexpr int kVector = 16 / sizeof(Real), kShare = decltype(block_)::kShare;
    const int64_t stride = io_.log_weights.stride[0];
    const int first = block_.warp * kShare, end = min(first + kShare, block_.count);
    if (kShare >= 32 * kVector && stride == 1 && end == first + kShare && is_aligned(given, 16)) {
      const int own = first + lane_index() * kVector;
      SCIFUSE_UNROLL
      for (int k = 0; k < kShare; k += 32 * kVector)
        copy_async<16>(block_.log_weights + own + k, given + own + k);
      return;
    }
    SCIFUSE_NO_UNROLL
    for (int row = first + lane_index(); row < end; row += 32)
      copy_async<sizeof(Real)>(block_.log_weights + row, given + row * stride);
  }

  __device__ void predict(int turn) const {
    const Task& own = task(turn);
    const Stream stream{stream_.key, stream_.time, stream_.filter + own.stream};
    const auto normals = Rows<Real>::from(own.normals, io_.normals, io_);
    const auto prior = [&](int row) {
      if constexpr (!kStages) WarpTeam::await();  // staged states have been awaited with them
      return block_.log_weights[row];
    };
    const M model(params_, scratch(turn));
    const auto from = Rows<Real>::from(own.particles, io_.particles, io_);
    const auto load = [&](const auto& row) {
      if constexpr (kStages) {
        return LazyState([this, row] {
          WarpTeam::await();
          return block_.states.load(row);
        });
      } else {
        return block_.gather(from, row, [&](int local) { return block_.particle(local); });
      }
    };
    const auto advance = [&](const Rows<Real>* given) __attribute__((always_inline)) {
      block_.advance(model, 0, io_.predicts(stream), stream, given, load, block_.states, prior);
    };
    // Twice, so that neither loop branches on where its noise comes from.
    if (!DrawsFreely<M> && io_.normals.data) return advance(&normals);
    advance(nullptr);
  }

  __device__ Cumulative weigh(int turn) const {
    const int round = turn & 1, D = io_.state_size;
    if (pass_ == StepPass::weighted) {
      const int64_t first = task(turn).first_slot;
      block_.write_states(io_.out_particles + first * D, D);
      block_.write_log_weights(io_.out_log_weights + first);
      shared_.desk.stand_by(round, block_.workers);
      return {};
    }
    TileReduction<Real>& before = shared_.prior[round];
    const auto log_weights = own_items(block_.log_weights);
    // Read twice, from the cache, since it would not fit the registers in between.
    const auto prior = [&] {
      return load_log_weights(task(turn).log_weights, io_.log_weights.stride[0], block_.count);
    };
    if (weighs_prior()) before.offer_peak(prior());
    return shared_.desk.weigh(round, block_.workers, log_weights, false,
                              [&](const TileScale<Real>&) {
                                clear_marks();
                                if (weighs_prior())
                                  before.offer_sum(before.scale(), prior(), false);
                              });
  }

  __device__ void clear_marks() const {
    SCIFUSE_UNROLL
    for (int k = 0; k < kWindow; ++k) own_items(marks() + k * block_.warps * kChunk) = {};
  }

  __device__ void write_failure(const Task& own) const {
    const int first = block_.first + chunk_start();
    if (block_.owns_chunk())
      io_.template write_failure<WarpTeam>(item(own), first,
                                           min(first + kChunk, io_.num_particles));
  }

  __device__ void write_offspring(const Task& own, const TileSlots& slots, int begin, int end,
                                  const Cumulative& cumulative) const {
    const int round = block_.workers * kItems, window = kWindow * block_.warps * kChunk,
              D = io_.state_size;
    for (int base = begin & -kChunk;;) {
      const int low = max(begin, base), high = min(end, base + window);
      Mark* const marks = this->marks();
      if (block_.owns_chunk())
        mark_offspring(marks_from(marks, base), low, high, slots, cumulative,
                       BlockTeam::rank() * kItems);
      sync_workers(block_.workers);
      const int64_t first = own.first_slot + base;
      SCIFUSE_NO_UNROLL
      for (int chunk = block_.warp * kChunk; chunk < high - base; chunk += round) {
        fill_gaps(marks + chunk);
        copy_rows<M::kWidth>(io_.out_particles + first * D, block_.states, D, chunk, low - base,
                             high - base, [&](int row) { return marks[row]; });
        if (!io_.ancestors) continue;
        SCIFUSE_NO_UNROLL
        for (int row = max(chunk, low - base) + lane_index();
             row < min(chunk + kChunk, high - base); row += 32) {
          io_.ancestors[first + row] = block_.first + marks[row];
        }
      }
      base += window;
      if (base >= end) return;
      sync_workers(block_.workers);
      if (block_.owns_chunk()) clear_marks();
      sync_workers(block_.workers);
    }
  }

  // Returns false for a helper that has nothing to do.
  __device__ bool find_tile(unsigned index, Task& found) const {
    found.span = 0;
    if (pass_ == StepPass::whole) {
      // Given normals have just been written, so the last of them are still in the cache.
      found.place = io_.normals.data ? io_.launch_filters - 1 - index : index;
      found.tile = Cluster::rank();
      return true;
    }
    const unsigned tiles = io_.launch_filters * io_.num_tiles;
    if (index < tiles) {
      // Backwards the second time, to start on the tiles that are still in the cache.
      Digits digits{pass_ == StepPass::offspring ? tiles - 1 - index : index};
      found.tile = digits.take(io_.num_tiles);
      found.place = digits.rest;
      return true;
    }
    Digits digits{index - tiles};
    found.span = digits.take(helpers_for(io_.num_particles)) + 2;
    found.place = digits.rest;
    await_previous_kernel();
    const TileSlots* slots = weights(found).slots;
    if (slots[0].begin < 0) return false;
    found.tile = owner_of(slots, io_.num_tiles, found.span * kSpan);
    return slots[found.tile].begin / kSpan + 2 <= found.span;
  }

  __device__ Task find_task() {
    Task found;
    bool exists = false;
    SCIFUSE_NO_UNROLL
    for (; !exists && next_ < io_.launch_tasks; next_ += Cluster::count())
      exists = find_tile(next_, found);
    if (exists) {
      const uint32_t own = item(found);
      found.particles = io_.particles.offset(io_.batch, own);
      found.normals = io_.normals.data ? io_.normals.offset(io_.batch, own) : 0;
      found.log_weights = given_log_weights(io_, own, found.tile * kTile);
      found.first_slot = int64_t{own} * io_.num_particles;
      found.stream = io_.stream_of(own);
    } else {
      found.tile = -1;
    }
    return found;
  }

  __device__ void post(int turn, const Task& found) const {
    if (lane_index() == 0) task(turn) = found;
    __syncwarp();
  }

  __device__ void prefetch(const Task& own) const {
    const int D = io_.state_size, count = io_.tile_size(own.tile);
    if constexpr (!kPrefetches) return;
    const auto rows = [&](int64_t filter, const Strided& array) {
      if (!array.data || array.stride[0] != D || (D > 1 && array.stride[1] != 1)) return;
      prefetch_range(Rows<Real>::from(filter, array, io_).at(own.tile * kTile, 0),
                     count * D * sizeof(Real));
    };
    rows(own.particles, io_.particles);
    rows(own.normals, io_.normals);
  }

  __device__ void serve() {
    Desk<Real>& desk = shared_.desk;
    for (int turn = 0;; ++turn) {
      const Task& own = task(turn);
      const int round = turn & 1;
      post(turn + 1, find_task());
      const bool more = task(turn + 1).tile >= 0;
      if (more) look_ahead(turn + 1);
      const bool concludes = weighs_prior() && own.tile == 0;
      const WeightSum constant = concludes ? M(params_, scratch(turn)).constant() : WeightSum{};
      if (pass_ == StepPass::whole) {
        const double offset = io_.resampling.offset(
            io_.batch, item(own), {stream_.key, stream_.time, stream_.filter + own.stream});
        if (lane_index() == 0) desk.offset[round] = offset;
      } else if (pass_ == StepPass::offspring) {
        await_previous_kernel();
        if (lane_index() == 0) desk.slots[round] = weights(own).slots[own.tile];
      }

      desk.await_sums(round);
      // Any earlier, and it would be pushed out of the cache again.
      if (more) prefetch(task(turn + 1));
      const WeightSum prior = weighs_prior() ? shared_.prior[round].sum() : WeightSum{};
      if (pass_ == StepPass::sums && lane_index() == 0) {
        weights(own).sums[own.tile] = desk.reduction[round].sum();
        weights(own).sums[io_.num_tiles + own.tile] = prior;
        if (concludes) work_.totals[2 * own.place] = constant;
      } else if (pass_ == StepPass::whole) {
        const Totals totals = desk.place(io_, turn, prior, concludes);
        if (totals.sum.usable()) write_equal_weights(own);
        if (concludes) {
          const double log_likelihood = log_ratio(totals.sum, totals.second, constant);
          if (lane_index() == 0) io_.log_likelihood[item(own)] = log_likelihood;
        }
      } else if (pass_ == StepPass::offspring && own.span == 0 && desk.slots[round].begin >= 0) {
        write_equal_weights(own);
      }
      __syncwarp();
      if (!more) return;
    }
  }

  __device__ void write_equal_weights(const Task& own) const {
    constexpr int kVector = 16 / sizeof(Real);
    Real* const to = io_.out_log_weights + own.first_slot + own.tile * kTile;
    const int count = io_.tile_size(own.tile);
    if (count == kTile && is_aligned(to, 16)) {
      SCIFUSE_UNROLL
      for (int k = 0; k < kTile / kVector; k += 32)
        reinterpret_cast<Vector<Real, kVector>*>(to)[k + lane_index()] =
            splat<kVector>(io_.equal_log_weight);
      return;
    }
    SCIFUSE_NO_UNROLL
    for (int k = lane_index(); k < count; k += 32) to[k] = io_.equal_log_weight;
  }

  __device__ void look_ahead(int turn) const {
    const Task& next = task(turn);
    if (turn > 1 && next.place == task(turn - 2).place) return;
    prepare_all<M, WarpTeam>(params_, io_.batch, {item(next), 0, turn == 1 || !io_.shares_model},
                             scratch(turn));
    __syncwarp();
  }

  const StepIo<Real>& io_;
  const typename M::Params& params_;
  const Workspace<Real>& work_;
  StepPass pass_;
  Shared& shared_;
  Block<M, Spread, kAhead, 1, kLanes> block_;
  Stream stream_;
  unsigned next_ = Cluster::index();  // the clerk's place in the list of tasks
};

template <Model M, int Spread>
__global__ void __launch_bounds__(block_threads(kStep, Spread),
                                  blocks_per_multiprocessor(shape_of<M>(), kStep, Spread))
    step(const __grid_constant__ StepIo<typename M::Real> io,
         const __grid_constant__ typename M::Params params,
         const __grid_constant__ Workspace<typename M::Real> work, const StepPass pass) {
  __shared__ typename Step<M, Spread>::Shared shared;
  static_assert(sizeof shared <= kStepStaticBytes);
  Step<M, Spread>(io, params, work, pass, *uniform_shared(&shared)).run();
}

}  // namespace scifuse::smc::cuda
