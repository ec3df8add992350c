// Hopper's fused backward pass: which calls it serves, and how its blocks share the work.
#pragma once

#include "opm/gradient_tiles.h"
#include "scifuse/opm.h"

namespace scifuse::opm {

// Strides count tiles.
struct TiledOperand {
  const void* data;
  int item, outer, inner;
};

// to[t, n, m] is the sum over p and q of (the sum over r of x[p, m, r] y[n, q, r]) z[p, q, t].
// A step takes two p and 32 q. Steps are counted over (item, 32 q, two p).
struct Contraction {
  TiledOperand x, y, z;
  int p_steps, q_chunks;
  int n_groups, m_chunks;  // of 8 and of 32
  float* to;               // [parts, items, t, n, m]; null if it is not wanted
  int parts;

  SCIFUSE_INLINE int steps_of_item() const { return p_steps * q_chunks; }
  SCIFUSE_INLINE int tasks(int items) const { return items * n_groups * m_chunks * parts; }
  SCIFUSE_INLINE int64_t size() const {
    return int64_t{n_groups} * gradient_tiles::kOuters * m_chunks * gradient_tiles::kInner *
           gradient_tiles::kLong;
  }
};

// The sides' tasks are dealt out in turn. Then each four blocks take a part of W's gradient, which
// is summed over the items too, and is as long as evens out their work.
struct FusedGradientsJob {
  static constexpr int kWeightGroups = kHidden / gradient_tiles::kOuters, kMostWeightParts = 40;

  Contraction side[2], weight;
  int items, blocks;
  int weight_steps[kMostWeightParts + 1];  // where each part begins
  bool accumulate;                         // adds to W's parts
};

// The greatest depth that it serves, or 0. Up to it, no outer product is worth keeping.
int fused_depth(const DeviceProperties& device, DType products, int64_t hidden,
                int64_t pair_channels, std::optional<Path> prefer);

// The sizes and the numbers of parts, for a whole round of padded sides. The caller gives it
// arrays, and then shares the weight's steps.
FusedGradientsJob plan_fused_gradients(const Problem& p, int multiprocessors);

// Sets `weight_steps`, for the job's `items`.
void share_weight_gradient(FusedGradientsJob& job);

}  // namespace scifuse::opm
