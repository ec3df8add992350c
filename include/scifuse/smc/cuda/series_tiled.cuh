// A range of a series, for any filter. A crew of blocks takes one filter after another through the
// whole range, so a filter that fits the L2 cache stays there. At each step a block takes some
// tiles of slots: it finds their ancestors in the weights published at the step before, gathers and
// predicts them, and publishes their own. The crew then meets, and places the tiles among the
// slots: each block for itself if they are few, and otherwise some blocks for all, at a second
// meeting.
//
// A model of run-time size is advanced in spans (span.cuh), between two more meetings, and its crew
// may have more blocks than there are tiles.
//
// States alternate between the output and the workspace, so as to end in the output. Weights and
// moments alternate between two sets, so that no block overwrites what a slower one is reading.
#pragma once

#include "scifuse/smc/cuda/advance.cuh"
#include "scifuse/smc/cuda/ancestors.cuh"
#include "scifuse/smc/cuda/span.cuh"
#include "scifuse/smc/cuda/summarise.cuh"

namespace scifuse::smc::cuda {

// Blocks that all run at once. Their counter starts at zero, and only rises.
struct Crew {
  unsigned* arrivals;
  int size;
  int rank;
  unsigned expected = 0;

  // meanwhile() runs in every thread as the block waits.
  template <class Meanwhile>
  __device__ void meet(Meanwhile meanwhile) {
    const bool signals = size > 1 && BlockTeam::rank() == 0;
    expected += size;
    __syncthreads();
    if (signals) asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(arrivals) : "memory");
    meanwhile();
    if (signals) {
      unsigned seen;
      for (;;) {
        asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(arrivals) : "memory");
        if (static_cast<int>(seen - expected) >= 0) break;
        __nanosleep(size / 4);  // or a large crew's polling would hold up the arrivals
      }
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(arrivals) : "memory");
    }
    __syncthreads();
  }
  __device__ void meet() {
    meet([] {});
  }
};

template <Model M>
class TiledSeries {
 public:
  using Real = typename M::Real;
  static constexpr int kFewTiles = 32, kTurnsAhead = 16;

  struct Shared {
    TileReduction<Real> reduction;
    TileSlots slots[3][kFewTiles];  // of the weights, and of the two residual sets
    WeightSum totals[2];
    Ledger<Real> ledger;
    WeightSum constant;
    double offset;
    int heaviest;
    int owners[kTurnsAhead];
  };

  __device__ TiledSeries(const SeriesIo<Real>& io, const typename M::Params& params,
                         const Workspace<Real>& work, Shared& shared)
      : io_(io),
        params_(params),
        work_(work),
        shared_(shared),
        block_(params, kTiledSeries, BlockTeam::size()),
        crew_{work.arrivals + blockIdx.y * work.kArrivalPitch, static_cast<int>(gridDim.x),
              static_cast<int>(blockIdx.x)} {}

  __device__ void run(uint32_t item) {
    item_ = item;
    stream_ = uniform_stream<Real>(io_, item);
    --stream_.time;
    if (keeps_ledger()) shared_.ledger.open(io_, item);
    for (int step = -1;; ++step, ++stream_.time) {
      set_ ^= 1;
      if constexpr (!kInShared) {
        if (step >= 0) advance_spans(step);
      }
      for_own_tiles(step, [&](int tile, int turn, int k) {
        if (step < 0) {
          enter_tile();
        } else if constexpr (kInShared) {
          advance_tile(step, resample_ ? look_ahead(step, turn, k) : 0);
        } else {
          return_to_tile(step);
        }
        weigh_tile(step, tile);
      });
      if (!conclude(step) || step + 1 == io_.steps) return;
    }
  }

 private:
  static constexpr bool kInShared = M::kWidth > 0;

  __device__ bool keeps_ledger() const { return crew_.rank == 0 && BlockTeam::rank() == 0; }
  __device__ bool few_tiles() const { return io_.num_tiles <= kFewTiles; }
  __device__ int64_t first_particle() const { return int64_t{item_} * io_.num_particles; }
  __device__ Real* scratch() const {
    return kInShared ? block_.scratch : work_.scratch + blockIdx.y * work_.scratch_pitch;
  }
  __device__ Summary<Real> summary() const {
    return {&shared_.heaviest, block_.moments, io_.state_size, warp_count()};
  }

  __device__ Weights weights(int set) const {
    Weights found = work_.weights(io_, blockIdx.y, set);
    if (few_tiles()) found.slots = shared_.slots[larger(set - 1, 0)];
    return found;
  }
  __device__ Residuals residuals() const { return {weights(2), weights(3)}; }

  __device__ TileMoments* moments(int d) const {
    return work_.moments + ((int64_t{blockIdx.y} * 2 + set_) * io_.state_size + d) * io_.num_tiles;
  }

  __device__ Real* states_after(int step) const {
    return (io_.steps - step) & 1 ? io_.out_particles + first_particle() * io_.state_size
                                  : work_.states_at(blockIdx.y);
  }

  __device__ Rows<Real> own_rows(Real* filter) const {
    return Rows<Real>::dense(filter + int64_t{block_.first} * io_.state_size, io_.state_size);
  }

  // The input is read where it is, unless it is the output and the first step would overwrite it.
  __device__ bool moves_input() const {
    return io_.particles.data == io_.out_particles && (io_.steps & 1) != 0;
  }

  __device__ void enter_tile() {
    own_items(block_.log_weights) = load_log_weights<Real>(io_, item_, block_.first, block_.count);
    __syncwarp();
    if (!moves_input() && io_.steps > 0) return;
    const Rows<Real> from = Rows<Real>::of(io_.particles, io_, item_),
                     to = own_rows(states_after(-1));
    SCIFUSE_NO_UNROLL
    for (int row = BlockTeam::rank(); row < block_.count; row += BlockTeam::size()) {
      SCIFUSE_NO_UNROLL
      for (int d = 0; d < to.width; ++d) *to.at(row, d) = *from.at(block_.first + row, d);
    }
  }

  // Back and forth, so that a large filter starts on the tiles that are still in the cache.
  __device__ int tile_at(int step, int k) const { return step & 1 ? io_.num_tiles - 1 - k : k; }

  template <class Visit>
  __device__ void for_own_tiles(int step, Visit visit) {
    SCIFUSE_NO_UNROLL
    for (int turn = 0, k = crew_.rank; k < io_.num_tiles; ++turn, k += crew_.size) {
      const int tile = tile_at(step, k);
      block_.take_tile(io_, tile);
      visit(tile, turn, k);
    }
  }

  // Returns the tile that owns this turn's first slot. The search is a chain of slow loads, so the
  // warps do it for several turns at once, and what the next needs can then be fetched early.
  __device__ int look_ahead(int step, int turn, int k) const {
    const Weights before = weights(set_ ^ 1);
    const int entry = turn % kTurnsAhead;
    if (entry == 0) {
      SCIFUSE_NO_UNROLL
      for (int e = block_.warp; e < kTurnsAhead && k + e * crew_.size < io_.num_tiles;
           e += warp_count()) {
        const int owner =
            owner_of(before.slots, io_.num_tiles, tile_at(step, k + e * crew_.size) * kTile);
        if (lane_index() == 0) shared_.owners[e] = owner;
      }
      __syncthreads();
    }
    if (block_.warp == 1 && entry + 1 < kTurnsAhead && k + crew_.size < io_.num_tiles) {
      const int next = shared_.owners[entry + 1];
      prefetch_range(before.cumulative + next * kTile, kTile * sizeof(double));
      if (!few_tiles())
        prefetch_to_l1(before.slots + min(next + lane_index() % 8, io_.num_tiles - 1));
    }
    return shared_.owners[entry];
  }

  __device__ void find_ancestors(int owner) const {
    const Window window{block_.marks, block_.first, block_.count, owner};
    pull_ancestors(io_.resampling.scheme, weights(set_ ^ 1), window, [&] {
      const Stream before{stream_.key, stream_.time - 1, stream_.filter};
      draw_ancestors<Real>(io_, item_, before, weights(set_ ^ 1), residuals(), window);
    });
  }

  __device__ void reload_log_weights() const {
    own_items(block_.log_weights) = load_log_weights<Real>(
        io_.out_log_weights + first_particle() + block_.first, 1, block_.count);
  }

  __device__ Rows<Real> states_before(int step) const {
    return step == 0 && !moves_input() ? Rows<Real>::of(io_.particles, io_, item_)
                                       : Rows<Real>::dense(states_after(step - 1), io_.state_size);
  }

  __device__ void advance_tile(int step, int owner) {
    if (resample_) {
      find_ancestors(owner);
    } else {
      reload_log_weights();
      keep_particles(block_.marks, block_.first, block_.count);
    }
    const Rows<Real> from = states_before(step);
    const auto ancestor = [&](int row) { return block_.marks[row]; };
    const auto prior = [&](int row) {
      return resample_ ? io_.equal_log_weight : block_.log_weights[row] - shift_;
    };
    block_.advance(
        M(params_, scratch()), 0, io_.predicts(stream_), stream_, nullptr,
        [&](const auto& row) { return block_.gather(from, row, ancestor); }, block_.states, prior);
    block_.write_states(states_after(step), io_.state_size);
    if (io_.all_particles) write_history(step, ancestor);
  }

  __device__ int32_t* all_ancestors() const {
    return work_.ancestors + int64_t{blockIdx.y} * work_.particle_pitch;
  }

  __device__ void advance_spans(int step) {
    if (resample_) {
      for_own_tiles(step, [&](int, int turn, int k) {
        find_ancestors(look_ahead(step, turn, k));
        write_striped(all_ancestors() + block_.first, block_.count,
                      [&](int row) { return block_.marks[row]; });
        __syncwarp();
        own_items(block_.marks) = {};
        __syncthreads();
      });
      crew_.meet();
    }
    Real* const log_weights = io_.out_log_weights + first_particle();
    SCIFUSE_NO_UNROLL
    for (int first = crew_.rank * work_.span; first < io_.num_particles;
         first += crew_.size * work_.span) {
      const Span<Real> span{states_before(step),
                            resample_ ? all_ancestors() : nullptr,
                            {},
                            states_after(step),
                            stream_,
                            io_.predicts(stream_),
                            work_.span,
                            first,
                            smaller(work_.span, io_.num_particles - first)};
      advance_span(M(params_, scratch()), span, [&](int particle, Real log_likelihood) {
        Real& own = log_weights[particle];
        own = (resample_ ? io_.equal_log_weight : own - shift_) + log_likelihood;
      });
    }
    crew_.meet();
  }

  __device__ void return_to_tile(int step) const {
    reload_log_weights();
    __syncwarp();
    if (!io_.all_particles) return;
    write_history(step, [&](int row) {
      return resample_ ? all_ancestors()[block_.first + row] : block_.first + row;
    });
  }

  template <class Ancestor>
  __device__ void write_history(int step, Ancestor ancestor) const {
    const int64_t at = io_.row(item_, step) * io_.num_particles;
    const int D = io_.state_size;
    if constexpr (kInShared) {
      block_.write_states(io_.all_particles + at * D, D);
    } else {
      copy_rows<0>(own_rows(io_.all_particles + at * D).data,
                   Rows<Real>::dense(states_after(step), D), D, chunk_start(), 0, block_.count,
                   [&](int row) { return block_.particle(row); });
    }
    block_.write_log_weights(io_.all_log_weights + at);
    write_striped(io_.all_ancestors + at + block_.first, block_.count, ancestor);
    __syncwarp();
  }

  __device__ void weigh_tile(int step, int tile) {
    const bool summarise = io_.summarises(step),
               may_stay = io_.least_ess <= io_.num_particles || stream_.time + 1 == 0;
    if (may_stay || step + 1 == io_.steps)
      block_.write_log_weights(io_.out_log_weights + first_particle());
    own_items(block_.marks) = {};
    if (summarise) summary().reset();
    const auto log_weights = own_items(block_.log_weights);
    const Cumulative cumulative =
        weigh(shared_.reduction, log_weights, io_.needs_squares, [&](const TileScale<Real>& scale) {
          if (summarise) summary().nominate(scale, log_weights);
        });
    const Weights own = weights(set_);
    publish(own, tile, cumulative, shared_.reduction.sum());
    if (io_.needs_squares && BlockTeam::rank() == 0)
      own.sums[io_.num_tiles + tile] = shared_.reduction.squares();
    if (!summarise) return;
    const TileScale<Real> scale = shared_.reduction.scale();
    if constexpr (kInShared) {
      summary().template sum<M::kWidth>(scale, block_.log_weights, block_.states);
    } else {
      summary().template sum<0>(scale, block_.log_weights, own_rows(states_after(step)));
    }
    __syncthreads();
    SCIFUSE_NO_UNROLL
    for (int d = BlockTeam::rank(); d < io_.state_size; d += BlockTeam::size())
      moments(d)[tile] = summary().of(d);
  }

  // Returns whether the filter goes on.
  __device__ bool conclude(int step) {
    const bool last = step + 1 == io_.steps;
    const Occasion next{item_, io_.first_step + step + 1, step < 0};
    if (keeps_ledger() && step >= 0) shared_.constant = M(params_, scratch()).constant();
    crew_.meet([&] {
      if (BlockTeam::rank() == (warp_count() > 1 ? 32 : 0))
        shared_.offset = io_.resampling.offset(io_.batch, item_, stream_);
      if constexpr (kInShared) {
        if (!last)
          prepare_all<M, WarpTeam>(params_, io_.batch, next, scratch(),
                                   warp_count() - 1 - block_.warp, warp_count());
      }
    });

    WeightSum* const totals = few_tiles() ? shared_.totals : work_.totals + 2 * blockIdx.y;
    if (few_tiles()) {
      if (block_.warp == 0) place<WarpTeam>(io_, weights(set_), shared_.offset, totals, 0, 1);
      if (block_.warp == (warp_count() > 1 ? 1 : 0))
        sum_squares<WarpTeam>(io_, weights(set_), totals);
    } else {
      place_in_blocks(io_, weights(set_), shared_.offset, totals, crew_.rank, placing_parts(),
                      crew_.rank + 1 == crew_.size);
    }
    if constexpr (!kInShared) {
      if (!last)
        prepare_all<M, BlockTeam>(params_, io_.batch, next, scratch(), crew_.rank, crew_.size);
    }
    share_placing(!kInShared);

    const WeightSum sum = totals[0], squares = io_.needs_squares ? totals[1] : WeightSum{};
    if (keeps_ledger()) record(io_, item_, step, shared_, sum, squares);
    if (!sum.usable()) {
      __syncthreads();
      for (int tile = crew_.rank; tile < io_.num_tiles; tile += crew_.size) {
        io_.template write_failure<BlockTeam>(item_, step, tile * kTile,
                                              tile * kTile + io_.tile_size(tile));
      }
      return false;
    }
    resample_ = io_.resamples(stream_.time + 1, sum, squares);
    shift_ = io_.shift(stream_.time + 1, sum);
    if (io_.summarises(step))
      write_moments(io_, item_, step, sum, weights(set_).sums, moments(0),
                    crew_.size - 1 - crew_.rank, crew_.size);
    if (resample_ && !last && io_.resampling.scheme == Scheme::residual) split();
    return true;
  }

  __device__ void share_placing(bool always_meet) {
    if (few_tiles() && !always_meet) return __syncthreads();
    crew_.meet();
  }

  __device__ int placing_parts() const {
    return min(crew_.size, smc::placing_parts(io_.num_tiles, BlockTeam::size()));
  }

  template <class Team>
  static __device__ void place(const SeriesIo<Real>& io, const Weights& weights, double offset,
                               WeightSum* totals, int part, int parts) {
    const WeightSum sum = weights.place<Team>(io.num_particles, offset, part, parts);
    if (Team::rank() == 0 && part == 0) totals[0] = sum;
  }

  template <class Team>
  static __device__ void sum_squares(const SeriesIo<Real>& io, const Weights& weights,
                                     WeightSum* totals) {
    if (!io.needs_squares) return;
    const WeightSum squares = SumOverTiles<Team>(weights.sums + io.num_tiles, io.num_tiles).sum();
    if (Team::rank() == 0) totals[1] = squares;
  }

  static __device__ __noinline__ void place_in_blocks(const SeriesIo<Real>& io, Weights weights,
                                                      double offset, WeightSum* totals, int part,
                                                      int parts, bool squares) {
    if (part < parts) place<BlockTeam>(io, weights, offset, totals, part, parts);
    if (squares) sum_squares<BlockTeam>(io, weights, totals);
  }

  static __device__ __noinline__ void record(const SeriesIo<Real>& io, uint32_t item, int step,
                                             Shared& shared, WeightSum sum, WeightSum squares) {
    shared.ledger.template record<SoloTeam>(io, item, step, 1, {sum, squares, shared.constant});
  }

  // The components are dealt out to blocks or, if the tiles are few, to warps.
  static __device__ __noinline__ void write_moments(const SeriesIo<Real>& io, uint32_t item,
                                                    int step, WeightSum sum, const WeightSum* sums,
                                                    const TileMoments* moments, int first,
                                                    int blocks) {
    const auto write = [&]<class Team>(int begin, int stride) {
      for (int d = begin; d < io.state_size; d += stride) {
        const Moments merged = merge_moments<Team>(
            sum, sums, io.num_tiles, [&](int tile) { return moments[d * io.num_tiles + tile]; });
        if (Team::rank() == 0) io.write_moments(item, step, d, merged);
      }
    };
    if (io.num_tiles > kFewTiles) return write.template operator()<BlockTeam>(first, blocks);
    write.template operator()<WarpTeam>(first + (warp_count() - 1 - warp_index()) * blocks,
                                        blocks * warp_count());
  }

  static __device__ __noinline__ void place_residuals(Residuals residuals, int num_slots, int part,
                                                      int parts) {
    if (part < parts) residuals.place<BlockTeam>(num_slots, part, parts);
  }

  __device__ void split() {
    SCIFUSE_NO_UNROLL
    for (int tile = crew_.rank; tile < io_.num_tiles; tile += crew_.size)
      split_residuals(weights(set_), residuals(), tile);
    crew_.meet();
    place_residuals(residuals(), io_.num_particles, few_tiles() ? 0 : crew_.rank,
                    few_tiles() ? 1 : placing_parts());
    share_placing(false);
  }

  const SeriesIo<Real>& io_;
  const typename M::Params& params_;
  const Workspace<Real>& work_;
  Shared& shared_;
  Block<M> block_;
  Crew crew_;
  uint32_t item_ = 0;
  Stream stream_{};
  int set_ = 0;
  bool resample_ = false;
  Real shift_ = 0;
};

// The grid is (blocks in a crew, crews).
template <Model M>
__global__ void __launch_bounds__(kTileThreads,
                                  blocks_per_multiprocessor(shape_of<M>(), kTiledSeries, 1))
    series_tiled(const __grid_constant__ SeriesIo<typename M::Real> io,
                 const __grid_constant__ typename M::Params params,
                 const __grid_constant__ Workspace<typename M::Real> work) {
  __shared__ typename TiledSeries<M>::Shared shared;
  shared.reduction.open(warp_count());
  await_previous_kernel();
  TiledSeries<M> series(io, params, work, shared);
  for (int64_t item = blockIdx.y; item < io.filters; item += gridDim.y)
    series.run(static_cast<uint32_t>(item));
}

}  // namespace scifuse::smc::cuda
