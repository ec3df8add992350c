// The errors that cpu/simd.h states for its polynomials.
#include <gtest/gtest.h>

#include <numbers>

#include "scifuse/smc/cpu/simd.h"

namespace scifuse::smc {
namespace {

using V = xsimd::batch<float>;
using M = Math<V>;

template <class Error>
double worst(double from, double to, Error error) {
  constexpr int kPoints = 200'000;
  double largest = 0;
  for (int k = 0; k <= kPoints; ++k)
    largest = std::max(largest, error(static_cast<float>(from + (to - from) * k / kPoints)));
  return largest;
}

double ulps(const V& found, double exact) {
  return std::abs(found.get(0) - exact) / std::ldexp(1, std::ilogb(exact) - 23);
}

TEST(Simd, Exp2) {
  EXPECT_LE(worst(-100, 1, [](float x) { return ulps(M::exp2(V(x)), std::exp2(double{x})); }), 2);
}

TEST(Simd, AbsLog2) {
  const auto error = [](float x) { return ulps(M::abs_log2(V(x)), -std::log2(double{x})); };
  EXPECT_LE(worst(0x1p-32, 1 - 0x1p-24, error), 3);
  EXPECT_EQ(M::abs_log2(V(1)).get(0), 0);
}

TEST(Simd, SineAndCosine) {
  const auto error = [](float turns) {
    V sin, cos;
    M::sincos_turns(V(turns), 1, sin, cos);
    const double angle = 2 * std::numbers::pi * turns;
    return std::max(std::abs(sin.get(0) - std::sin(angle)), std::abs(cos.get(0) - std::cos(angle)));
  };
  EXPECT_LE(worst(-0.5, 0.5, error), 2.5e-7);
}

template <class T>
class Elementary : public testing::Test {};
using Reals = testing::Types<float, double>;
TYPED_TEST_SUITE(Elementary, Reals);

TYPED_TEST(Elementary, AgainstLongDouble) {
  using T = TypeParam;
  using Batch = xsimd::batch<T>;
  const auto error = [](const Batch& found, long double exact) {
    return std::abs(found.get(0) - exact) /
           std::ldexp(1.0L, std::ilogb(exact) + 1 - std::numeric_limits<T>::digits);
  };
  constexpr int kPoints = 100'001;
  for (int k = 0; k <= kPoints; ++k) {
    const auto turns = static_cast<T>(k / double{kPoints} - 0.5), x = 170 * turns,
               y = std::exp(x * turns * turns * 4);
    ASSERT_LE(error(Math<Batch>::exp(Batch(x)), std::exp(x * 1.0L)), 2) << x;
    ASSERT_LE(error(Math<Batch>::exp2(Batch(-std::abs(x))), std::exp2(-std::abs(x) * 1.0L)), 2)
        << x;
    if (y != 1) {
      ASSERT_LE(error(Math<Batch>::log(Batch(y)), std::log(y * 1.0L)), 3) << y;
    }
    Batch sin, cos;
    Math<Batch>::sincos_turns(Batch(turns), 1, sin, cos);
    const long double angle = 2 * std::numbers::pi_v<long double> * turns;
    ASSERT_LE(
        std::max(std::abs(sin.get(0) - std::sin(angle)), std::abs(cos.get(0) - std::cos(angle))),
        sizeof(T) == 4 ? 2.5e-7 : 1e-15)
        << turns;
  }
}

}  // namespace
}  // namespace scifuse::smc
