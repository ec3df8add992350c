// The backward pass's SingleRowJob. At S = 1 reading the result's gradient is all that takes time,
// so this does it once, where a library would scale it and then read it twice.
//
// A warp owns 64 channels of one residue j, and walks down the residues i, 16 at a time, through
// its own ring in shared memory. It holds that part of F, and the sums of dF and of the bias's
// gradient. Its terms of da go to one of two buffers, which the block adds up after a barrier.
#include "opm/cuda/kernels.h"
#include "opm/cuda/result.cuh"

namespace scifuse::opm {
namespace {

constexpr int kRows = 16, kStages = 6;

template <class T>
struct WarpShared {
  Eight<T> stage[kStages][kRows][8];
  Vector<float, 4> terms[2][kHidden * kRows / 4];

  // Both a product's operand and its transpose are then read without bank conflicts.
  __device__ Eight<T>& at(int slot, int line, int unit) {
    return stage[slot][line][unit ^ (line % 2 * 4 + line / 2 % 4)];
  }
};

// A lane has residues 4 t to 4 t + 3 of each 16, which the products want in these lines.
__device__ constexpr int row_of_line(int line) {
  return line % 8 / 2 * 4 + line / 8 * 2 + line % 2;
}

template <class T>
class SingleRow {
 public:
  __device__ SingleRow(const Problem& p, const SingleRowJob& job, WarpShared<T>* shared)
      : p_(p), job_(job), a_(p.side[0]), shared_(shared), own_(shared[uniform_warp_index()]) {
    Digits unit{blockIdx.x % job.blocks * warp_count() + uniform_warp_index()};
    first_channel_ = unit.take(ceil_div(p.padded_pair_channels, 64)) * 64;
    j_ = static_cast<int>(unit.rest);
    const int column = smaller(j_, p.side[1].count - 1);
    gradient_ = static_cast<const T*>(job.scale.gradient.data) +
                p.offset_of(job.scale.gradient, {item_, 0, column});
    const int64_t cell = int64_t{item_} * p.side[1].padded + smaller(j_, p.side[1].padded - 1);
    folded_ = static_cast<T*>(job.folded) + cell * p.padded_pair_channels + first_channel_;
    folded_pitch_ = int64_t{p.items} * p.side[1].padded * p.padded_pair_channels;
    cell_ = cell;
    const int c = first_channel_ + 8 * (lane_index() % 8);
    reads_ = j_ < p.side[1].count && c < p.pair_channels;
    requested_ = gradient_ + (reads_ ? c : 0) + row_of_line(lane_index() / 8) * row_stride();
  }

  __device__ void run() {
    SCIFUSE_NO_UNROLL
    for (int slot = 0; slot + 1 < kStages; ++slot) request(slot, slot * kRows);
    Operand<T> folded[4][2];  // eight hidden channels, 32 channels
    SCIFUSE_UNROLL
    for (int k = 0; k < 8; ++k) {
      const int c = k % 2 * 32 + 8 * lane_in_quad();
      const bool read = job_.a_parts && first_channel_ + c < p_.padded_pair_channels;
      folded[k / 2][k % 2] =
          Operand<T>(read ? load_vector<T>(folded_, (k / 2 * 8 + quad_index()) * folded_pitch_ + c)
                          : round_to<T>(Eight<float>{}));
    }
    const float column_term = convert<float>(static_cast<const T*>(p_.side[1].counts)[cell_]);
    float sums[4][5][4] = {};  // 16 channels; eight hidden channels, or the bias
    const int own_rows = j_ < p_.side[1].count ? a_.count - 4 * lane_in_quad() : 0;
    Rows next = load_rows(0);
    SCIFUSE_NO_UNROLL
    for (int first = 0, slot = 0, free = kStages - 1; first < a_.padded; first += kRows) {
      const Rows rows = next;
      next = load_rows(first + kRows);
      await_commits<kStages - 2>();
      __syncwarp();
      request(free, first + (kStages - 1) * kRows);
      Vector<float, 4> scale, bias;
      SCIFUSE_UNROLL
      for (int e = 0; e < 4; ++e) {
        // Padding needs some finite scale.
        const bool exists = e < own_rows - first;
        const auto factors =
            gradient_factors<T>(p_, exists ? four(rows.terms).element[e] * column_term : 1);
        scale.element[e] = factors.scale;
        bias.element[e] = factors.bias;
      }
      add_to_folded(slot, rows, scale, bias, sums);
      if (job_.a_parts) add_to_a(slot, first, folded, scale);
      free = slot;
      slot = slot + 1 == kStages ? 0 : slot + 1;
    }
    if (j_ < p_.side[1].padded) write(sums);
  }

 private:
  // The lane's four residues of a: for every eighth hidden channel from g, and their count terms.
  struct Rows {
    uint2 values[4], terms;
  };

  static __device__ Vector<float, 4> four(const uint2& words) {
    return widen(reinterpret_cast<const Vector<T, 4>&>(words));
  }

  __device__ int64_t row_stride() const { return job_.scale.gradient.stride[0]; }

  // Past the end the gradient is zero, so any residues will do.
  __device__ Rows load_rows(int first) const {
    const unsigned i = smaller(first + 4 * lane_in_quad(), a_.padded - 4);
    const T* const values = static_cast<const T*>(a_.values) + item_ * a_.item_stride;
    const T* const terms = static_cast<const T*>(a_.counts) + int64_t{item_} * a_.padded;
    Rows rows;
    SCIFUSE_UNROLL
    for (unsigned k = 0; k < 4; ++k)
      rows.values[k] =
          *reinterpret_cast<const uint2*>(values + ((quad_index() + 8 * k) * a_.padded + i));
    rows.terms = *reinterpret_cast<const uint2*>(terms + i);
    return rows;
  }

  // For each 16 residues in turn.
  __device__ void request(int slot, int first) {
    const int unit = lane_index() % 8;
    if (job_.scale.in_vectors && first + kRows <= a_.count) {
      SCIFUSE_UNROLL
      for (int k = 0; k < kRows; k += 4) {
        copy_async<16>(&own_.at(slot, k + lane_index() / 8, unit),
                       requested_ + row_of_line(k) * row_stride(), reads_);
      }
      requested_ += kRows * row_stride();
    } else if (first < a_.padded) {
      const int c = first_channel_ + 8 * unit;
      const int64_t stride = job_.scale.gradient.stride[2];
      SCIFUSE_NO_UNROLL
      for (int line = lane_index() / 8; line < kRows; line += 4) {
        const int i = first + row_of_line(line);
        reinterpret_cast<Packed<T>&>(own_.at(slot, line, unit)) =
            gather_channels(gradient_ + i * row_stride() + c * stride, stride,
                            reads_ && i < a_.count ? p_.pair_channels - c : 0);
      }
    }
    commit_copies();
  }

  __device__ void add_to_folded(int slot, const Rows& rows, const Vector<float, 4>& scale,
                                const Vector<float, 4>& bias, float (&sums)[4][5][4]) {
    uint32_t right[5][2];
    SCIFUSE_UNROLL
    for (int k = 0; k < 5; ++k) {
      Vector<float, 4> x = k < 4 ? four(rows.values[k % 4]) : bias;
      SCIFUSE_UNROLL
      for (int e = 0; e < 4; ++e) x.element[e] *= k < 4 ? scale.element[e] : 1;
      right[k][0] = round_pair<T>(x.element[0], x.element[1]);
      right[k][1] = round_pair<T>(x.element[2], x.element[3]);
    }
    const int lane = lane_index();
    SCIFUSE_UNROLL
    for (int m = 0; m < 4; ++m) {
      uint32_t left[4];
      load_transposed(left, &own_.at(slot, lane / 16 * 8 + lane % 8, 2 * m + lane / 8 % 2));
      SCIFUSE_UNROLL
      for (int k = 0; k < 5; ++k)
        mma_16<T>(sums[m][k], left[0], left[1], left[2], left[3], right[k][0], right[k][1]);
    }
  }

  __device__ void add_to_a(int slot, int first, const Operand<T> (&folded)[4][2],
                           const Vector<float, 4>& scale) {
    float sums[2][2][4] = {};  // 16 hidden channels, eight lines
    SCIFUSE_UNROLL
    for (int k = 0; k < 4; ++k) {
      const int lines = k / 2, run = k % 2;
      const Operand<T> gradient(own_.at(slot, 8 * lines + quad_index(), 4 * run + lane_in_quad()));
      SCIFUSE_UNROLL
      for (int m = 0; m < 2; ++m)
        mma(sums[m][lines], folded[2 * m][run], folded[2 * m + 1][run], gradient);
    }
    const int buffer = first / kRows % 2;
    SCIFUSE_UNROLL
    for (int k = 0; k < 4; ++k) {
      Vector<float, 4> terms = row_of<2>(sums[k / 2], k % 2);
      SCIFUSE_UNROLL
      for (int e = 0; e < 4; ++e) terms.element[e] *= scale.element[e];
      own_.terms[buffer][32 * k + lane_index()] = terms;
    }
    __syncthreads();
    const int h = static_cast<int>(threadIdx.x / 4), i = first + 4 * lane_in_quad();
    if (h >= kHidden || i >= a_.padded) return;
    Vector<float, 4> total{};
#pragma unroll 4
    for (int warp = 0; warp < warp_count(); ++warp) {
      const Vector<float, 4> terms = shared_[warp].terms[buffer][threadIdx.x];
      SCIFUSE_UNROLL
      for (int e = 0; e < 4; ++e) total.element[e] += terms.element[e];
    }
    store_vector(job_.a_parts + part_, h * a_.padded + i, total);
  }

  __device__ void write(const float (&sums)[4][5][4]) {
    const int g = quad_index(), t = lane_in_quad(), c_z = p_.padded_pair_channels;
    // dF is turned through the ring, a line for each hidden channel.
    await_copies();
    __syncwarp();
    SCIFUSE_UNROLL
    for (int k = 0; k < 64; ++k) {
      const int m = k / 16, n = k / 4 % 4, e = k % 4;
      own_.at(n / 2, n % 2 * 8 + 2 * t + e % 2, 2 * m + e / 2).element[g] =
          convert<T>(sums[m][n][e]);
    }
    __syncwarp();
    const int unit = lane_index() % 8;
    SCIFUSE_NO_UNROLL
    for (int h = lane_index() / 8; h < kHidden && first_channel_ + 8 * unit < c_z; h += 4)
      store_vector(folded_, h * folded_pitch_ + 8 * unit, own_.at(h / kRows, h % kRows, unit));
    if (!job_.scale.bias_parts || t > 0) return;
    float* const bias =
        static_cast<float*>(job_.scale.bias_parts) + cell_ * c_z + first_channel_ + g;
    SCIFUSE_UNROLL
    for (int k = 0; k < 8; ++k) {
      if (first_channel_ + 8 * k < c_z)
        bias[8 * k] = sums[k / 2][4][k % 2 * 2] + (job_.scale.accumulate ? bias[8 * k] : 0);
    }
  }

  const Problem& p_;
  const SingleRowJob& job_;
  const Projected& a_;
  WarpShared<T>* shared_;
  WarpShared<T>& own_;
  const int item_ = static_cast<int>(blockIdx.x / job_.blocks);
  const int64_t part_ =
      (int64_t{blockIdx.x % job_.blocks} * p_.items + item_) * kHidden * a_.padded;
  int j_, first_channel_;
  bool reads_;  // whether the lane's channels exist
  int64_t cell_, folded_pitch_;
  const T *gradient_, *requested_;
  T* folded_;
};

template <class T>
__global__ void __launch_bounds__(32 * SingleRowJob::kMostWarps, 1)
    single_row(const __grid_constant__ Problem p, const __grid_constant__ SingleRowJob job) {
  extern __shared__ __align__(16) unsigned char memory[];
  SingleRow<T> warp(p, job, reinterpret_cast<WarpShared<T>*>(memory));
  await_previous_kernel();
  warp.run();
}

}  // namespace

void launch_single_row(const Queue& queue, const Problem& p, const SingleRowJob& job) {
  static_assert(sizeof(WarpShared<Float16>) == SingleRowJob::kWarpBytes);
  const cuda::Grid grid{int64_t{p.items} * job.blocks, 32 * job.warps,
                        job.warps * SingleRowJob::kWarpBytes};
  if (p.operand_type == DType::float16)
    return cuda::launch<single_row<Float16>>(queue, grid, p, job);
  cuda::launch<single_row<BFloat16>>(queue, grid, p, job);
}

}  // namespace scifuse::opm
