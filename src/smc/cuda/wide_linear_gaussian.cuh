// The built-in model at run-time size, on a GPU. A warp multiplies its 64 states together on the
// tensor cores, for two runs of the result's components at a time. Two slabs (streamed.cuh) take
// turns to bring the states' runs, and the third the matrix's. The first two then hold the result,
// of which each lane finishes its own particles' rows.
#pragma once

#include "runtime/tensor_cores.cuh"
#include "scifuse/smc/cuda/streamed.cuh"
#include "scifuse/smc/linear_gaussian.h"

namespace scifuse::smc::cuda {

template <class Real>
class WarpProduct {
 public:
  using State = StreamedState<Real, kSlabLanes>;
  static constexpr int kRun = State::kRun, kColumns = 2 * kRun;

  // Of a matrix's columns, the first `count` exist.
  __device__ WarpProduct(const Slabs<Real>& slabs, int count) : slabs_(slabs), count_(count) {}

  // fill(first, slab) starts to bring a run of the `depth` components. The matrix's rows lie
  // `pitch` apart and are padded to whole runs; column_at(c) is the start of a pair of its columns.
  template <class Fill, class ColumnAt>
  __device__ void add(int depth, Fill fill, ColumnAt column_at, int pitch) {
    SCIFUSE_NO_UNROLL
    for (int first = 0, slab = 0; first < depth + kRun; first += kRun, slab ^= 1) {
      __syncwarp();
      if (first < depth) {
        fill(first, slab);
        SCIFUSE_UNROLL
        for (int e = 0; e < kHalves * kOwn; ++e) {
          const int column = e / kOwn * 16 + 2 * quad_index(),
                    row = first + kOwn * lane_in_quad() + e % kOwn;
          copy_async<sizeof(Pair)>(&pair(slab, e),
                                   column_at(column < count_ ? column : 0) + row * pitch,
                                   column < count_);
        }
      }
      commit_copies();
      await_commits<1>();
      __syncwarp();
      if (first > 0) multiply(slab ^ 1);
    }
  }

  __device__ void leave_in_slabs() const {
    __syncwarp();
    SCIFUSE_UNROLL
    for (int e = 0; e < 4 * 2 * kHalves * 4; ++e) {
      const int m = e / (8 * kHalves), n = e / 4 % (2 * kHalves);
      slabs_.at(row(2 * m + e % 4 / 2), n / 2 * 16 + 4 * lane_in_quad() + e % 2 * 2 + n % 2) =
          sums_[m][n][e % 4];
    }
    __syncwarp();
  }

 private:
  // Each 16 columns are two products, of the even ones and of the odd.
  using Pair = Vector<Real, 2>;
  static constexpr int kHalves = kColumns / 16, kOwn = kRun / 4;
  using Factor = Operand<Real, kOwn>;

  // The lane's row in each eight of the products, chosen so that none meet in a bank.
  static __device__ int row(int eight) {
    return eight / 4 * 32 + eight % 4 * 4 + quad_index() / 4 * 16 + quad_index() % 4;
  }

  __device__ Pair& pair(int slab, int e) const {
    return reinterpret_cast<Pair*>(
        &slabs_.at(0, kColumns))[(slab * kHalves * kOwn + e) * 32 + lane_index()];
  }

  template <class Element>
  static __device__ Factor factor(Element element) {
    Vector<Real, kOwn> own;
    SCIFUSE_UNROLL
    for (int e = 0; e < kOwn; ++e) own.element[e] = element(e);
    return Factor(own);
  }

  __device__ void multiply(int slab) {
    const auto states = [&](int eight) {
      const Real* own = &slabs_.at(row(eight), slab * kRun) + kOwn * lane_in_quad();
      return factor([&](int e) { return own[e]; });
    };
    SCIFUSE_UNROLL
    for (int n = 0; n < 2 * kHalves; n += 2) {
      if (n > 0 && 8 * n >= count_) break;
      const auto columns = [&](int parity) {
        return factor([&](int e) { return pair(slab, n / 2 * kOwn + e).element[parity]; });
      };
      const Factor even = columns(0), odd = columns(1);
      SCIFUSE_UNROLL
      for (int m = 0; m < 4; ++m) {
        const Factor top = states(2 * m), bottom = states(2 * m + 1);
        mma(sums_[m][n], top, bottom, even);
        mma(sums_[m][n + 1], top, bottom, odd);
      }
    }
  }

  Slabs<Real> slabs_;
  int count_;
  Real sums_[4][2 * kHalves][4] = {};
};

template <class Real>
class WideLinearGaussian : public LinearGaussian<Real, 0> {
 public:
  using Base = LinearGaussian<Real, 0>;
  using Base::Base;
  using Product = WarpProduct<Real>;
  using State = typename Product::State;
  using Number = typename State::Number;

  template <class Noise>
  __device__ Number advance(bool predict, const State& x, const State& next,
                            const Noise& noise) const {
    const bool correlated = scratch_[Layout::kProcessCorrelated] != 0,
               dense = predict && (correlated || scratch_[Layout::kCoupled] != 0);
    SCIFUSE_NO_UNROLL
    for (int first = 0; first < at_.state_size; first += kColumns) {
      const auto for_runs = [&](auto visit) {
        __syncwarp();
        SCIFUSE_NO_UNROLL
        for (int slab = 0; slab < 2 && first + slab * kRun < at_.state_size; ++slab)
          visit(first + slab * kRun, slab);
      };
      if (dense) {
        multiply(first, x, noise, correlated);
      } else {
        for_runs([&](int run, int slab) { x.fetch(run, slab); });
        WarpTeam::await();
      }
      if (predict) finish(first, x.slabs(), noise, dense, correlated);
      for_runs([&](int run, int slab) { next.flush(run, slab); });
    }
    return log_likelihood(next);
  }

 private:
  using Base::at_;
  using Base::scratch_;
  using Layout = LinearGaussianLayout<0>;
  using M = Math<Number>;
  static constexpr int kRun = Product::kRun, kColumns = Product::kColumns;

  // By A and, if it is correlated, the noise by Q's factor.
  template <class Noise>
  __device__ void multiply(int first, const State& x, const Noise& noise, bool correlated) const {
    const auto draw = [&](int run, int slab) {
      SCIFUSE_NO_UNROLL
      for (int c = 0; c < kRun; c += 4) {
        Number z[4] = {};
        if (run + c < at_.state_size) noise.normals((run + c) >> 2, z);
        SCIFUSE_UNROLL
        for (int e = 0; e < 4; ++e) x.slabs().set(slab * kRun + c + e, z[e]);
      }
    };
    Product product(x.slabs(), at_.pitch() - first);
    const auto columns = [&](int matrix) {
      return [=, this](int c) { return scratch_ + matrix + first + c; };
    };
    if (correlated) product.add(at_.state_size, draw, columns(at_.Q), at_.pitch());
    product.add(
        at_.state_size, [&](int run, int slab) { x.fetch(run, slab); }, columns(at_.A),
        at_.pitch());
    product.leave_in_slabs();
  }

  // Adds the drift, and whichever of A and Q was not multiplied by, as it is diagonal.
  template <class Noise>
  __device__ void finish(int first, const Slabs<Real>& slabs, const Noise& noise, bool dense,
                         bool correlated) const {
    SCIFUSE_NO_UNROLL
    for (int group = first; group < smaller(first + kColumns, at_.state_size); group += 4) {
      Real drift[4], deviation[4], factor[4];
      SCIFUSE_UNROLL
      for (int e = 0, d = group; e < 4; ++e, ++d) {
        drift[e] = scratch_[at_.drift + d];
        deviation[e] = correlated ? 0 : scratch_[at_.deviation + d];
        factor[e] = dense ? 1 : scratch_[at_.A + d * (at_.pitch() + 1)];
      }
      Number z[4] = {};
      if (!correlated) noise.normals(group >> 2, z);
      SCIFUSE_UNROLL
      for (int e = 0; e < 4; ++e) {
        const int c = group - first + e;
        const Number rest = M::mul_add(M::splat(deviation[e]), z[e], M::splat(drift[e]));
        slabs.set(c, M::mul_add(M::splat(factor[e]), slabs.template get<kSlabLanes>(c), rest));
      }
    }
  }

  __device__ Number log_likelihood(const State& x) const {
    Number squares = M::splat(scratch_[Layout::kProcessFailure]);
    SCIFUSE_NO_UNROLL
    for (int first = 0; first < at_.observation_size; first += kColumns) {
      Product product(x.slabs(), at_.padded_observation - first);
      product.add(
          at_.state_size, [&](int run, int slab) { x.fetch(run, slab); },
          [&](int c) { return scratch_ + at_.C(first + c, 0); }, Layout::kPanel);
      product.leave_in_slabs();
      SCIFUSE_NO_UNROLL
      for (int c = 0; c < smaller(kColumns, at_.observation_size - first); c += Layout::kPanel) {
        const Real* known = scratch_ + at_.intercept(first + c);
        SCIFUSE_UNROLL
        for (int r = 0; r < Layout::kPanel; ++r) {
          const Number scaled = (M::splat(known[r]) + x.slabs().template get<kSlabLanes>(c + r)) *
                                M::splat(known[Layout::kPanel + r]);
          squares = M::mul_add(scaled, scaled, squares);
        }
      }
    }
    return squares * M::splat(-0.5);
  }
};

}  // namespace scifuse::smc::cuda
