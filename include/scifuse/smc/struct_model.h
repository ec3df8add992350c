// A user's model as a plain struct, which scifuse_add_model() compiles into the filter.
//
// The struct's members are its parameters. Its methods describe a particle, whose state is x[0] to
// x[kStateSize - 1]. V is Real on a GPU, and a SIMD batch of Real on the CPU.
//
//   void initial(V* x, Rng& rng) const
//   void transition(V* x, const Now& now, Rng& rng) const
//   V log_likelihood(const V* x, const Now& now) const
//   V proposal(V* x, const Now& now, Rng& rng) const     if kGuided
//   void prepare(const Now& now)                         optional
#pragma once

#include <concepts>
#include <type_traits>

#include "scifuse/smc.h"
#include "scifuse/smc/special.h"

// Goes before each of the struct's methods.
#ifdef __CUDACC__
#define SCIFUSE_METHOD __device__ __forceinline__
#else
#define SCIFUSE_METHOD SCIFUSE_INLINE
#endif

namespace scifuse::smc {

template <class M>
concept StructModel =
    std::is_trivially_copyable_v<M> && alignof(M) <= 16 &&
    sizeof(M) <= kMaxParameters * sizeof(double) &&
    (std::same_as<typename M::Real, float> || std::same_as<typename M::Real, double>) &&
    M::kStateSize > 0 && M::kStateSize <= kMaxComponents&& M::kObservationSize > 0;

// What a struct may leave out.
template <class M>
struct StructTraits {
  static constexpr int kInputSize = [] {
    if constexpr (requires { M::kInputSize; }) return int{M::kInputSize};
    return 0;
  }();
  static constexpr bool kHeavy = requires { requires M::kHeavy; };
  static constexpr bool kStartsBeforeData = requires { requires M::kStartsBeforeData; };
};

// What all of a filter's particles have in common at one step.
template <class M>
struct Now {
  double t;
  typename M::Real y[M::kObservationSize];  // NaN where it is missing
  typename M::Real u[larger(StructTraits<M>::kInputSize, 1)];
};

// One struct travels by value, as the bits of this many numbers.
template <class M>
inline constexpr int kStructWords = ceil_div(sizeof(M), sizeof(double));

// A filter's scratch, as traced.h wants it.
template <class M>
struct alignas(16) StructShared {
  M model;
  Now<M> now;
  typename M::Real starts, observed;
};

// A program in which these are undefined lacks a call of scifuse_add_model().
template <class M, Isa>
const void* struct_functions();
template <class M>
const void* struct_kernel(KernelKind kind, int width, int spread);

template <class M>
struct StructCode final : ModelCode {
  const void* on_cpu(Isa isa, int) override {
    const void* functions = nullptr;
    with_isa(isa, [&]<Isa kIsa>() { functions = struct_functions<M, kIsa>(); });
    return functions;
  }
  const void* on_cuda(int, KernelKind kind, int width, int spread) override {
    return struct_kernel<M>(kind, width, spread);
  }
};

template <StructModel M>
CustomModelArgs struct_args(const std::vector<Parameter>& parameters) {
  using Real = typename M::Real;
  using Traits = StructTraits<M>;
  static constinit StructCode<M> code;  // NOLINT(bugprone-dynamic-static-initializers)
  return {.code = &code,
          .dtype = sizeof(Real) == 4 ? DType::float32 : DType::float64,
          .state_size = M::kStateSize,
          .scratch_size = sizeof(StructShared<M>) / sizeof(Real),
          .operations = (Traits::kHeavy ? 1200.0 : 60.0) * M::kStateSize,
          .heavy = Traits::kHeavy,
          .parameters = parameters,
          .starts_before_data = Traits::kStartsBeforeData,
          .observation_size = M::kObservationSize,
          .input_size = Traits::kInputSize};
}

// One model for every filter, on any device. It is copied.
template <StructModel M>
CustomModelArgs model_args(const M& model) {
  std::array<double, kStructWords<M>> words{};
  std::memcpy(words.data(), &model, sizeof(M));
  std::vector<Parameter> parameters;
  parameters.reserve(words.size());
  for (const double word : words) parameters.push_back({"model", 0, std::nullopt, word});
  return struct_args<M>(parameters);
}

// A contiguous batch of models on `device`, which is read when the call runs.
template <StructModel M>
  requires(sizeof(M) % sizeof(float) == 0)
CustomModelArgs model_args(const M* models, const Shape& batch, Device device = {}) {
  const Shape shape = batch.followed_by({sizeof(M) / sizeof(float)});
  return struct_args<M>(
      {{"models", 1, Tensor::contiguous(models, DType::float32, shape, device), 0}});
}

namespace fn {

// Calls `scalar` for each particle in turn, for what SIMD cannot say: a branch, a table, lgamma.
template <class Scalar, class V, std::same_as<V>... More>
SCIFUSE_INLINE V each_lane(const Scalar& scalar, const V& x, const More&... more) {
  if constexpr (kIsScalar<V>) {
    return static_cast<V>(scalar(x, more...));
  } else {
    using Real = typename V::value_type;
    Real lanes[V::size];
    for (std::size_t k = 0; k < V::size; ++k)
      lanes[k] = static_cast<Real>(scalar(x.get(k), more.get(k)...));
    return V::load_unaligned(lanes);
  }
}

}  // namespace fn
}  // namespace scifuse::smc
