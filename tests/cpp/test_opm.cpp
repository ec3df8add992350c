// What only a caller from C++ can ask of the outer-product mean.
#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "scifuse/opm.h"

namespace scifuse {
namespace {

TEST(OpmBackward, LeavesGradientsThatAreNotWanted) {
  std::vector<float> values(64);
  std::ranges::generate(values, [k = 0]() mutable { return static_cast<float>(++k * 5 % 7); });
  const auto array = [&](const Shape& shape) {
    return Tensor::contiguous(values.data(), DType::float32, shape);
  };
  const opm::Weights weights{array({4}),    array({4}), array({2, 4}), array({2}),
                             array({2, 4}), array({2}), array({3, 4}), array({3})};
  constexpr float kUntouched = 12345;
  for (std::size_t only = 0; only < 9; ++only) {
    opm::BackwardArgs args{{.msa = array({2, 3, 4}), .weights = weights}, array({3, 3, 3})};
    (only < 8 ? args.wanted.weights[only] : args.wanted.msa) = true;
    std::vector rooms(9, std::vector(24, kUntouched));
    opm::EachInput<void*> gradients{rooms[8].data()};
    for (std::size_t k = 0; k < 8; ++k) gradients.weights[k] = rooms[k].data();

    const opm::BackwardPlan plan = opm::plan(args, properties_of({}));
    std::vector<std::byte> workspace(plan.workspace_bytes);
    opm::run(plan, args, nullptr, gradients, {workspace.data()});
    for (std::size_t k = 0; k < 9; ++k) EXPECT_EQ(rooms[k][0] != kUntouched, k == only) << k;
  }
}

}  // namespace
}  // namespace scifuse
