// One step. A block owns one tile, whose states stay in its shared memory from the load to the
// store, and writes its own particles' offspring wherever they fall. A filter of one block or one
// cluster takes a single pass. A larger one is predicted twice, first for its sums and then for its
// offspring, which moves fewer bytes than storing the prediction would. There a heavy tile would
// leave one block with all the work, so a tile's own block stops at the end of the span after the
// one it starts in, and each span's helper covers what reaches it from further back.
//
// Outside a cluster, a block takes one tile after another, and prepares only what has changed.
#pragma once

#include "scifuse/smc/cuda/advance.cuh"
#include "scifuse/smc/cuda/ancestors.cuh"
#include "scifuse/smc/cuda/clerk.cuh"

namespace scifuse::smc::cuda {

template <Model M, int Spread>
class Step {
 public:
  using Real = typename M::Real;

  __device__ Step(const StepIo<Real>& io, const typename M::Params& params,
                  const Workspace<Real>& work, StepPass pass, Desk<Real>& desk,
                  TileReduction<Real>& prior)
      : io_(io),
        params_(params),
        work_(work),
        pass_(pass),
        desk_(desk),
        prior_(prior),
        block_(params, kStep, worker_threads()) {}

  __device__ void run() {
    desk_.open(pass_ == StepPass::whole ? io_.num_tiles : 1, block_.warps);
    prior_.open(block_.warps);
    SCIFUSE_NO_UNROLL
    for (unsigned task = Cluster::index();; sync_all()) {
      if (find_tile(task)) {
        run_tile(place_ != prepared_);
        prepared_ = place_;
      }
      task += gridDim.x;
      if (task >= io_.launch_tasks || (pass_ == StepPass::whole && io_.num_tiles > 1)) return;
    }
  }

 private:
  static constexpr bool kInShared = Block<M>::kInShared;

  __device__ void run_tile(bool prepares) {
    block_.take_tile(io_, tile_);
    const int workers = worker_threads() / 32;
    const bool clerk = block_.warp == workers;
    if (clerk) {
      await_previous_kernel();
      prefetch_normals();
    } else {
      load();
    }
    // The clerk, which has nothing else to load, takes the first part alone. The last workers take
    // the rest.
    if constexpr (kInShared) {
      if (prepares)
        block_.prepare(params_, io_.batch, {item(), 0, prepared_ == kNone || !io_.shares_model},
                       workers - block_.warp, clerk ? 1 << 20 : workers);
    }
    await_copies();
    if (!clerk && weighs_prior()) sum_prior();
    __syncthreads();
    if (pass_ == StepPass::whole && io_.num_tiles > 1) Cluster::wait();
    if (clerk) return serve();
    predict();
    if (pass_ != StepPass::weighted) weigh_and_resample();
  }

  __device__ bool weighs_prior() const {
    return io_.log_likelihood && pass_ != StepPass::offspring;
  }
  __device__ uint32_t item() const { return io_.first_item + place_; }
  __device__ int64_t first_slot() const { return int64_t{item()} * io_.num_particles; }
  __device__ Weights weights() const { return work_.weights(io_, place_); }
  __device__ M model() const {
    return M(params_, kInShared ? block_.scratch : work_.scratch + place_ * work_.scratch_pitch);
  }

  // Returns false in a helper that has nothing to do.
  __device__ bool find_tile(unsigned task) {
    span_ = 0;
    if (pass_ == StepPass::whole) {
      // Given normals have just been written, so the last of them are still in the cache.
      place_ = io_.normals.data ? io_.launch_filters - 1 - task : task;
      tile_ = Cluster::rank();
      return true;
    }
    // Backwards the second time, so helpers come first, and then the tiles that are still in the
    // cache.
    const bool again = pass_ == StepPass::offspring;
    const unsigned blocks = io_.num_tiles + (again ? helpers_for(io_.num_particles) : 0);
    const unsigned index = again ? io_.launch_tasks - 1 - task : task;
    place_ = index / blocks;
    tile_ = static_cast<int>(index - place_ * blocks);
    if (tile_ < io_.num_tiles) return true;
    span_ = tile_ - io_.num_tiles + 2;
    await_previous_kernel();
    const TileSlots* slots = weights().slots;
    if (slots[0].begin < 0) return false;
    tile_ = owner_of(slots, io_.num_tiles, span_ * kSpan);
    return slots[tile_].begin / kSpan + 2 <= span_;
  }

  __device__ void clear_marks() const {
    SCIFUSE_UNROLL
    for (int k = 0; k < kStep.marks; ++k) own_items(block_.marks + k * block_.warps * kChunk) = {};
  }

  __device__ void load() const {
    const auto particles = Rows<Real>::of(io_.particles, io_, item());
    const Real* log_weights = given_log_weights(io_, item(), block_.first);
    if (block_.owns_chunk()) clear_marks();
    await_previous_kernel();
    if constexpr (kInShared) block_.stage(particles);
    if (!block_.owns_chunk()) return;
    const int64_t stride = io_.log_weights.stride[0];
    if (!io_.log_weights.data || stride != 1 || block_.count < chunk_start() + kChunk ||
        !is_aligned(log_weights, 16)) {
      own_items(block_.log_weights) = load_log_weights(log_weights, stride, block_.count);
      return;
    }
    constexpr int kVector = 16 / sizeof(Real);
    const int own = chunk_start() + lane_index() * kVector;
    SCIFUSE_UNROLL
    for (int k = 0; k < kChunk; k += 32 * kVector)
      copy_async<16>(block_.log_weights + own + k, log_weights + own + k);
  }

  // While the clerk is still preparing the model.
  __device__ void sum_prior() const {
    Vector<Real, kItems> log_weights{};
    __syncwarp();
    if (block_.owns_chunk()) prior_.offer_peak(log_weights = own_items(block_.log_weights));
    sync_workers();
    if (block_.owns_chunk()) prior_.offer_total(prior_.scale(), log_weights);
  }

  __device__ void predict() const {
    const Stream stream = uniform_stream(io_, item());
    const auto normals = Rows<Real>::of(io_.normals, io_, item());
    const auto prior = [&](int row) { return block_.log_weights[row]; };
    const int D = io_.state_size;
    const bool weighted = pass_ == StepPass::weighted;
    if constexpr (kInShared) {
      block_.advance(
          model(), io_.predict, stream, &normals, block_.states, block_.states,
          [](int row) { return row; }, prior);

    } else {
      Real* const to = weighted ? io_.out_particles + first_slot() * D : work_.states_at(place_);
      block_.advance(
          model(), io_.predict, stream, &normals, Rows<Real>::of(io_.particles, io_, item()),
          Rows<Real>::dense(to + int64_t{block_.first} * D, D),
          [&](int row) { return block_.particle(row); }, prior);
    }
    if (Spread > 1) sync_workers();
    if (!weighted || !block_.owns_chunk()) return;
    if constexpr (kInShared) block_.write_states(io_.out_particles + first_slot() * D, D);
    block_.write_log_weights(io_.out_log_weights + first_slot());
  }

  __device__ void weigh_and_resample() const {
    TileReduction<Real>& reduction = desk_.reduction;
    const bool owner = block_.owns_chunk();
    Vector<Real, kItems> log_weights{};
    if (owner) reduction.offer_peak(log_weights = own_items(block_.log_weights));
    sync_workers();
    Cumulative cumulative =
        owner ? reduction.offer_sum(reduction.scale(), log_weights, false) : Cumulative{};
    sync_all();
    if (owner) reduction.finish(cumulative);
    if constexpr (!kInShared) {
      cumulative.store(weights().cumulative + block_.first);
    } else if (pass_ != StepPass::sums) {
      sync_all();
      const TileSlots slots = desk_.slots[pass_ == StepPass::whole ? tile_ : 0];
      if (slots.begin < 0) return write_failure();
      if (span_ == 0 && owner)
        write_striped(io_.out_log_weights + first_slot() + block_.first, block_.count,
                      [&](int) { return io_.equal_log_weight; });
      const int begin = span_ > 0 ? span_ * kSpan : slots.begin;
      write_offspring(slots, begin, min(slots.end, (begin & -kSpan) + (span_ > 0 ? 1 : 2) * kSpan),
                      cumulative);
    }
  }

  __device__ void write_failure() const {
    const int first = block_.first + chunk_start();
    io_.template write_failure<WarpTeam>(item(), first, min(first + kChunk, io_.num_particles));
  }

  __device__ void write_offspring(const TileSlots& slots, int begin, int end,
                                  const Cumulative& cumulative) const {
    const int round = worker_threads() * kItems, window = kStep.marks * block_.warps * kChunk,
              D = io_.state_size;
    for (int base = begin & -kChunk;;) {
      const int low = max(begin, base), high = min(end, base + window);
      int* const marks = block_.marks;
      if (block_.owns_chunk())
        mark_offspring([&](int slot) -> int& { return marks[slot - base]; }, low, high, slots,
                       cumulative, BlockTeam::rank() * kItems);
      sync_workers();
      const int64_t first = first_slot() + base;
      SCIFUSE_NO_UNROLL
      for (int chunk = block_.warp * kChunk; chunk < high - base; chunk += round) {
        fill_gaps(marks + chunk);
        copy_rows<M::kWidth>(io_.out_particles + first * D, block_.states.data,
                             block_.states.kPitch, D, chunk, low - base, high - base,
                             [&](int row) { return marks[row]; });
        if (!io_.ancestors) continue;
        SCIFUSE_NO_UNROLL
        for (int row = max(chunk, low - base) + lane_index();
             row < min(chunk + kChunk, high - base); row += 32) {
          io_.ancestors[first + row] = block_.first + marks[row];
        }
      }
      base += window;
      if (base >= end) return;
      sync_workers();
      if (block_.owns_chunk()) clear_marks();
      sync_workers();
    }
  }

  __device__ void serve() const {
    if (pass_ == StepPass::weighted) return;
    if (pass_ == StepPass::offspring) {
      if (lane_index() == 0) desk_.slots[0] = weights().slots[tile_];
      sync_all();
      return sync_all();
    }
    const WeightSum constant = io_.log_likelihood ? model().constant() : WeightSum{};
    const WeightSum prior = io_.log_likelihood ? prior_.sum() : WeightSum{};
    if (pass_ == StepPass::sums) {
      sync_all();
      if (lane_index() > 0) return;
      weights().sums[tile_] = desk_.reduction.sum();
      weights().sums[io_.num_tiles + tile_] = prior;
      if (tile_ == 0) work_.totals[2 * place_] = constant;
    } else if constexpr (kInShared) {
      const double offset = io_.resampling.offset(io_.batch, item(), io_.stream(item()));
      sync_all();
      const WeightSum sum = desk_.place(io_, offset, 0, prior);
      sync_all();
      if (!io_.log_likelihood || tile_ > 0) return;
      const double log_likelihood = log_ratio(sum, desk_.total_of_second(io_, 0, prior), constant);
      if (lane_index() == 0) io_.log_likelihood[item()] = log_likelihood;
    }
  }

  __device__ void prefetch_normals() const {
    const Strided& normals = io_.normals;
    const int D = io_.state_size;
    if (!normals.data || normals.stride[0] != D || (D > 1 && normals.stride[1] != 1)) return;
    prefetch_range(normals.at<Real>(io_.batch, item()) + int64_t{block_.first} * D,
                   block_.count * D * sizeof(Real));
  }

  const StepIo<Real>& io_;
  const typename M::Params& params_;
  const Workspace<Real>& work_;
  StepPass pass_;
  Desk<Real>& desk_;
  TileReduction<Real>& prior_;
  Block<M, Spread> block_;
  static constexpr uint32_t kNone = ~0U;
  uint32_t prepared_ = kNone;  // the place whose model the scratch holds
  uint32_t place_ = 0;
  int tile_ = 0;
  int span_ = 0;  // a helper's
};

// A model of run-time size has too much scratch for shared memory: a block prepares each filter's
// in the workspace beforehand.
template <Model M>
__global__ void step_prepare(const __grid_constant__ StepIo<typename M::Real> io,
                             const __grid_constant__ typename M::Params params,
                             const Workspace<typename M::Real> work) {
  await_previous_kernel();
  prepare_all<M, BlockTeam>(params, io.batch, {io.first_item + blockIdx.x, 0, true},
                            work.scratch + blockIdx.x * work.scratch_pitch);
}

template <Model M, int Spread>
__global__ void __launch_bounds__(block_threads(kStep, Spread),
                                  blocks_per_multiprocessor<M>(kStep, Spread))
    step(const __grid_constant__ StepIo<typename M::Real> io,
         const __grid_constant__ typename M::Params params,
         const __grid_constant__ Workspace<typename M::Real> work, const StepPass pass) {
  __shared__ Desk<typename M::Real> desk;
  __shared__ TileReduction<typename M::Real> prior;
  Step<M, Spread>(io, params, work, pass, desk, prior).run();
}

}  // namespace scifuse::smc::cuda
