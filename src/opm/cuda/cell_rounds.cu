// The backward pass's CellJob in 16 bits, where a round of a block's cells fits its shared memory.
//
// A warp takes 16 cells, and leaves their standardised channels and their sides' gradients in
// shared memory. After a barrier it sums, over the whole round, 16 rows of the moments by every few
// eights of their columns. The projections' weights are there too.
#include "opm/cuda/cell_places.cuh"
#include "opm/cuda/cells.cuh"
#include "opm/cuda/kernels.h"
#include "opm/cuda/norm_gradient.cuh"
#include "opm/cuda/result.cuh"

namespace scifuse::opm {
namespace {

constexpr int kUnmaskedPitch = CellRounds::kUnmaskedPitch;

// The norm's gain goes into the weights once, but in float16 that product could underflow.
template <class T>
constexpr bool kFoldsGain = std::is_same_v<T, BFloat16>;

// Left to itself, the compiler moves these 16 bytes in pieces.
template <class T>
__device__ Eight<T> load_eight(const T* shared) {
  uint4 words;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(shared_address(shared))
               : "memory");
  return reinterpret_cast<const Eight<T>&>(words);
}

template <class T>
__device__ void store_eight(T* shared, const Eight<T>& value, bool kept = true) {
  store_shared(reinterpret_cast<uint32_t*>(shared),
               kept ? reinterpret_cast<const Packed<T>&>(value) : Packed<T>{});
}

template <class T>
struct Round {
  T* weights;       // [2, c, kHidden]
  T* unmasked;      // [cells, kUnmaskedPitch]
  T* standardised;  // [cells, pitch], with a one after the channels
  int pitch;
};

template <class T, class In, bool Dense>
class WarpCells {
 public:
  __device__ WarpCells(const Problem& p, const CellJob& job, const CellPlaces& places, int first)
      : p_(p),
        job_(job),
        top_(first + 2 * quad_index()),
        cells_(places.cells<decltype(cells_)>(p)),
        sides_(p, job, places) {}

  __device__ void run(const Round<T>& round) {
    // Neighbouring quads then store to different banks.
    const int row = 16 * warp_index() + quad_index() % 2 * 4 + quad_index() / 2;
    // Both reads are long ones, so the first is awaited only after the second.
    sides_.load(0);
    cells_.measure(top_ < job_.count, top_ + 1 < job_.count);
    unmask(round.unmasked + row * kUnmaskedPitch);

    T* const own = round.standardised + row * round.pitch + cells_.own_channel(0);
    NormGradient<T> norm;
    cells_.standardise([&](int first, const Eight<float>(&x)[2]) {
      SCIFUSE_UNROLL
      for (int half = 0; half < 2; ++half)
        store_eight(own + 8 * half * round.pitch + first, round_to<T>(x[half]),
                    cells_.weight[half] != 0);
      if (!job_.msa_gradient) return;
      Eight<float> u[2];
      find_u(round, first, u);
      norm.add(u, x);
    });
    if (!job_.msa_gradient) return;
    norm.conclude(cells_, static_cast<float>(p_.channel_share));
    write_msa_gradient(round, own, norm);
  }

 private:
  __device__ void unmask(T* row) {
    const int h = sides_.own_hidden(0);
    sides_.unmask(cells_.weight, [&](int side, int half, const Eight<T>& own) {
      hidden_[side][half] = Operand<T>(own);
      // The store wants them in other registers than the products, which would move them each time.
      SCIFUSE_UNROLL
      for (uint32_t& word : hidden_[side][half].word)
        word = __shfl_sync(kFullWarp, word, lane_index());
      if (h < p_.padded_hidden)
        store_eight(row + 8 * half * kUnmaskedPitch + side * p_.padded_hidden + h, own);
    });
  }

  // The lane's eight of the 32 channels from `first`.
  __device__ void find_u(const Round<T>& round, int first, Eight<float> (&u)[2]) const {
    float sum[4][4] = {};
    SCIFUSE_UNROLL
    for (int side = 0; side < 2; ++side) {
      const T* const own =
          round.weights + (side * p_.padded_channels + first) * kHidden + sides_.own_hidden(0);
      back_project(sum, hidden_[side], [&](int c) { return load_eight(own + c * kHidden); });
    }
    const auto gain = widen(load_vector<T>(p_.weights.norm_weight, cells_.own_channel(first)));
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      u[half] = row_of<4>(sum, half);
      SCIFUSE_UNROLL
      for (int e = 0; e < 8; ++e) u[half].element[e] *= kFoldsGain<T> ? 1 : gain.element[e];
    }
  }

  __device__ void write_msa_gradient(const Round<T>& round, const T* own,
                                     const NormGradient<T>& norm) const {
    In* const to = static_cast<In*>(job_.msa_gradient) + job_.msa_offset(p_, top_);
    SCIFUSE_NO_UNROLL
    for (int first = 0; first < p_.padded_channels; first += 32) {
      const Eight<float> x[2] = {widen(load_eight(own + first)),
                                 widen(load_eight(own + 8 * round.pitch + first))};
      Eight<float> u[2];
      find_u(round, first, u);
      SCIFUSE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const auto values = round_to<In>(norm(half, u[half], x[half]));
        if (top_ + half >= job_.count) continue;
        if constexpr (Dense) {
          store_vector(to + half * p_.channels, cells_.own_channel(first), values);
        } else {
          store_channels(to + half * p_.channels, p_.channels, cells_.own_channel(first), values);
        }
      }
    }
  }

  const Problem& p_;
  const CellJob& job_;
  int top_;  // the first of the quad's two neighbouring cells
  Cells<T, In, 0, Dense> cells_;
  SideGradients<T> sides_;
  Operand<T> hidden_[2][2];  // side, half
};

// Adds to the block's part, which stays in L2: registers are too few to hold it between rounds.
template <class T>
__device__ void add_moments(const Problem& p, const CellJob& job, const Round<T>& round,
                            bool accumulate) {
  constexpr int kTiles = CellRounds::kChannelsPerWarp / 2 + 1;
  const int first_row = uniform_warp_index() % 4 * 16, first_column = uniform_warp_index() / 4 * 8;
  if (first_row >= 2 * p.padded_hidden) return;
  const int rows = 2 * p.padded_hidden, step = 2 * warp_count();
  float4* const part = reinterpret_cast<float4*>(
      job.rounds.moment_parts + int64_t{blockIdx.x} * rows * round.pitch +
      CellRounds::index(first_row + quad_index(), first_column + 2 * lane_in_quad(), rows));
  const auto exists = [&](int tile) { return first_column + tile * step <= p.padded_channels; };
  // They are added last, since the tensor cores would truncate them.
  float4 before[kTiles] = {};
  SCIFUSE_UNROLL
  for (int tile = 0; tile < kTiles; ++tile) {
    if (accumulate && exists(tile)) before[tile] = __ldcg(part + tile * step * rows / 4);
  }

  float sums[kTiles][4] = {};
  const int lane = lane_index();
  const T* hidden =
      round.unmasked + (lane / 16 * 8 + lane % 8) * kUnmaskedPitch + first_row + (lane & 8);
  const T* channels = round.standardised + lane * round.pitch;
  SCIFUSE_NO_UNROLL
  for (int cells = 16 * warp_count(); cells > 0; cells -= 32) {
    uint32_t low[4], high[4];
    load_transposed(low, hidden);
    load_transposed(high, hidden + 16 * kUnmaskedPitch);
    Operand<T> top, bottom;
    SCIFUSE_UNROLL
    for (int k = 0; k < 4; ++k) {
      top.word[k] = (k < 2 ? low : high)[k % 2 * 2];
      bottom.word[k] = (k < 2 ? low : high)[k % 2 * 2 + 1];
    }
    // Three at a time, whose loads overlap. Those past the last repeat it.
    SCIFUSE_UNROLL
    for (int tile = 0; tile < kTiles; tile += 3) {
      if (!exists(tile)) break;
      Operand<T> columns[3];
      SCIFUSE_UNROLL
      for (int k = 0; k < 3; ++k)
        load_transposed(columns[k].word,
                        channels + smaller(first_column + (tile + k) * step, p.padded_channels));
      SCIFUSE_UNROLL
      for (int k = 0; k < 3; ++k) mma(sums[tile + k], top, bottom, columns[k]);
    }
    hidden += 32 * kUnmaskedPitch;
    channels += 32 * round.pitch;
  }
  SCIFUSE_UNROLL
  for (int tile = 0; tile < kTiles; ++tile) {
    const float* sum = sums[tile];
    const float4 own = before[tile];
    if (exists(tile))
      __stcg(part + tile * step * rows / 4,
             {own.x + sum[0], own.y + sum[1], own.z + sum[2], own.w + sum[3]});
  }
}

template <class T>
__device__ void prepare(const Problem& p, const CellJob& job, const Round<T>& round) {
  const int threads = static_cast<int>(blockDim.x), thread = static_cast<int>(threadIdx.x);
  if (thread < threads / 2) {
    store_eight(round.standardised + thread * round.pitch + p.padded_channels,
                round_to<T>(Eight<float>{{1}}));
  }
  const int size = p.padded_channels * kHidden;
#pragma unroll 2
  for (int e = 8 * thread; e < size && job.msa_gradient; e += 8 * threads) {
    const float gain =
        kFoldsGain<T> ? convert<float>(static_cast<const T*>(p.weights.norm_weight)[e / kHidden])
                      : 1;
    SCIFUSE_UNROLL
    for (int side = 0; side < 2; ++side) {
      Eight<float> row = widen(load_vector<T>(job.transposed[side], e));
      SCIFUSE_UNROLL
      for (float& value : row.element) value *= gain;
      store_eight(round.weights + side * size + e, round_to<T>(row));
    }
  }
}

template <class T, class In, bool Dense>
__global__ void __launch_bounds__(32 * CellRounds::kMostWarps, 1)
    cell_rounds(const __grid_constant__ Problem p, const __grid_constant__ CellJob job) {
  extern __shared__ __align__(16) unsigned char memory[];
  const int cells = 16 * warp_count(), stride = static_cast<int>(gridDim.x) * cells;
  Round<T> round{reinterpret_cast<T*>(memory)};
  round.unmasked = round.weights + 2 * p.padded_channels * kHidden;
  round.standardised = round.unmasked + cells * kUnmaskedPitch;
  round.pitch = job.pitch;

  await_previous_kernel();
  prepare(p, job, round);
  __syncthreads();

  const int first = static_cast<int>(blockIdx.x) * cells;
  SCIFUSE_NO_UNROLL
  for (int top = first; top < job.padded; top += stride) {
    const int own = top + 16 * uniform_warp_index();
    WarpCells<T, In, Dense>(p, job, CellPlaces(p, job, own), own).run(round);
    if (!job.wants_moments) continue;
    __syncthreads();
    add_moments(p, job, round, job.accumulate || top > first);
    __syncthreads();
  }
}

}  // namespace

void launch_cell_rounds(const Queue& queue, const Problem& p, const CellJob& job) {
  with_types(p.operand_type, p.msa_type, [&]<class T, class In>() {
    if constexpr (sizeof(T) == 2) {
      const int c = p.padded_channels;
      const cuda::Grid grid{job.rounds.blocks, 32 * CellRounds::warps(c),
                            CellRounds::shared_bytes(c)};
      // The first two runs are read whatever their number.
      if (p.msa_in_vectors && p.channels == c && c >= 64)
        return cuda::launch<cell_rounds<T, In, true>>(queue, grid, p, job);
      cuda::launch<cell_rounds<T, In, false>>(queue, grid, p, job);
    }
  });
}

}  // namespace scifuse::opm
