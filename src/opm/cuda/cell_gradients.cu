// The backward pass's CellJob. A warp takes 16 cells.
#include "opm/cuda/cell_places.cuh"
#include "opm/cuda/cells.cuh"
#include "opm/cuda/kernels.h"
#include "opm/cuda/norm_gradient.cuh"
#include "opm/cuda/result.cuh"

namespace scifuse::opm {
namespace {

template <class T, class In, int Runs, class Matrices>
class CellGradients {
 public:
  using Real = Accumulator<T>;

  __device__ CellGradients(const Problem& p, const CellJob& job, const Matrices& transposed,
                           const CellPlaces& places, int first)
      : p_(p),
        job_(job),
        transposed_(transposed),
        top_(first + 2 * quad_index()),
        cells_(places.cells<Cells<T, In, Runs>>(p)),
        sides_(p, job, places) {}

  __device__ void run() {
    // Both reads are long ones, so the first is awaited only after the second.
    sides_.load(0);
    cells_.measure(top_ < job_.count, top_ + 1 < job_.count);
    unmask(0, first_hidden_);
    SCIFUSE_NO_UNROLL
    for (int hidden = 32; Runs == 0 && hidden < p_.padded_hidden; hidden += 32) {
      Operand<T> stored[2][2];
      sides_.load(hidden);
      unmask(hidden, stored);
    }
    if (job_.wants_moments) {
      const int t = lane_in_quad();
      store_vector(standardised(t / 2), p_.padded_channels + t % 2 * 8,
                   round_to<T>(Eight<Real>{{Real(t % 2 == 0)}}));
    }

    NormGradient<T> norm;
    SCIFUSE_UNROLL
    for (const bool again : {false, true}) {
      cells_.standardise([&](int first, Eight<Real>(&x)[2]) {
        clear_masked(x);
        if (job_.wants_moments && !again) {
          store_vector(standardised(0), cells_.own_channel(first), round_to<T>(x[0]));
          store_vector(standardised(1), cells_.own_channel(first), round_to<T>(x[1]));
        }
        if (!job_.msa_gradient) return;
        Eight<Real> u[2];
        find_u(first, u);
        if (!again) return norm.add(u, x);
        SCIFUSE_UNROLL
        for (int half = 0; half < 2; ++half)
          write_msa_gradient(first, half, norm(half, u[half], x[half]));
      });
      if (again || !job_.msa_gradient) return;
      norm.conclude(cells_, static_cast<Real>(p_.channel_share));
    }
  }

 private:
  __device__ T* standardised(int half) const {
    return static_cast<T*>(job_.standardised) + int64_t{top_ + half} * job_.pitch;
  }
  __device__ T* unmasked(int side, int half) const {
    return static_cast<T*>(job_.unmasked) + (int64_t{top_ + half} * 2 + side) * p_.padded_hidden;
  }

  __device__ void unmask(int hidden, Operand<T> (&operands)[2][2]) const {
    const int h = sides_.own_hidden(hidden);
    sides_.unmask(cells_.weight, [&](int side, int half, const Eight<T>& own) {
      if (h < p_.padded_hidden && (job_.wants_moments || hidden > 0))
        store_vector(unmasked(side, half), h, own);
      operands[side][half] = Operand<T>(own);
    });
  }

  __device__ void clear_masked(Eight<Real> (&x)[2]) const {
    SCIFUSE_UNROLL
    for (int e = 0; e < 16; ++e) {
      if (cells_.weight[e / 8] == 0) x[e / 8].element[e % 8] = 0;
    }
  }

  // The lane's eight of the 32 channels of u from `first`. Those past the last are zero.
  __device__ void find_u(int first, Eight<Real> (&u)[2]) const {
    const auto gain = widen(load_vector<T>(p_.weights.norm_weight, cells_.own_channel(first)));
    Real sum[4][4] = {};
    const auto add = [&](int side, int h, const Operand<T>(&hidden)[2]) {
      back_project(sum, hidden, [&](int c) { return transposed_.load(side, first + c, h); });
    };
    SCIFUSE_UNROLL
    for (int side = 0; side < 2; ++side) add(side, sides_.own_hidden(0), first_hidden_[side]);
    // The lane stored the rest itself.
    SCIFUSE_NO_UNROLL
    for (int k = 2; Runs == 0 && k / 2 * 32 < p_.padded_hidden; ++k) {
      const int side = k % 2, h = sides_.own_hidden(k / 2 * 32);
      const auto stored = [&](int half) {
        return Operand<T>(h < p_.padded_hidden ? load_vector<T>(unmasked(side, half), h)
                                               : round_to<T>(Eight<Real>{}));
      };
      add(side, h, {stored(0), stored(1)});
    }
    SCIFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      u[half] = row_of<4>(sum, half);
      SCIFUSE_UNROLL
      for (int e = 0; e < 8; ++e) u[half].element[e] *= gain.element[e];
    }
  }

  __device__ void write_msa_gradient(int first, int half, const Eight<Real>& values) const {
    if (top_ + half >= job_.count) return;
    store_channels(static_cast<In*>(job_.msa_gradient) + job_.msa_offset(p_, top_ + half),
                   Runs > 0 ? 32 * Runs : p_.channels, cells_.own_channel(first),
                   round_to<In>(values));
  }

  const Problem& p_;
  const CellJob& job_;
  const Matrices& transposed_;
  int top_;  // the first of the quad's two neighbouring cells
  Cells<T, In, Runs> cells_;
  SideGradients<T> sides_;
  Operand<T> first_hidden_[2][2];  // side, half
};

template <class T, class In, int Runs>
__global__ void __launch_bounds__(kCellThreads<T, In, Runs>, 1)
    cell_gradients(const __grid_constant__ Problem p, const __grid_constant__ CellJob job,
                   const Staging<T> staging) {
  await_previous_kernel();
  const auto transposed = staging.template stage<(Runs > 0 ? kHidden : 0)>([] {});
  for_own_tasks(job.padded / 16, [&](unsigned group) {
    const auto first = static_cast<int>(16 * group);
    const CellPlaces places(p, job, first);
    CellGradients<T, In, Runs, decltype(transposed)>(p, job, transposed, places, first).run();
  });
}

}  // namespace

void launch_cell_gradients(const Queue& queue, const Problem& p, const CellJob& job) {
  with_cell_form<2>(p, [&]<class T, class In, int Usual>() {
    constexpr int kRuns = sizeof(T) == 2 ? 0 : Usual;  // in 16 bits, those take rounds
    const Staging<T> staging(job.transposed, job.msa_gradient ? p.padded_channels : 0,
                             round_up(p.padded_hidden, 32));
    cuda::launch<cell_gradients<T, In, kRuns>>(
        queue, staging.grid(queue, job.padded / 16, kCellThreads<T, In, kRuns>), p, job, staging);
  });
}

}  // namespace scifuse::opm
