// The backward pass is one algorithm for both devices (backward.cpp), over this description of the
// call and a few steps that each device provides.
#pragma once

#include "opm/backward_jobs.h"
#include "opm/fused_gradients.h"
#include "opm/gemm.h"
#include "opm/setup.h"

namespace scifuse::opm {

// Arrays that are added up at the end, in the accumulator's type. Several let a product whose
// result is small use the whole device.
struct Parts {
  void* data;  // null if what they add up to is not wanted
  int count;
  int64_t size;
};

struct BackwardCall : Setup {
  Path path;
  Block block;
  bool fuses_weight;
  EachInput<void*> gradients;
  std::array<DType, 8> weight_types;
  const void* kept;
  bool kept_blocked;  // by the fused path
  int outer_hidden;   // the padded H of the outer products that meet the gradient

  bool needs_side[2];
  void* side_gradient[2];   // where they are not written over the projections
  ScaleJob scale;           // but for its block
  SingleRowJob single_row;  // but for its scale
  FusedGradientsJob fused;  // for a whole round
  CellJob cell;             // but for its cells, and its sides
  int64_t cells_at_once;
  void* intermediate;  // a block's outer products or folded side, and then its gradient
  void* joined;        // general: the same as one row (joins_rows()), or null
  void* b_parts;       // shallow: [H, cells of the block, H]

  Parts out_weight, out_bias, moments;
  void* summed_moments;
};

BackwardCall lay_out(Arena& arena, const BackwardPlan& plan, const BackwardArgs& args,
                     void* msa_gradient = nullptr);

class BackwardSteps {
 public:
  virtual ~BackwardSteps() = default;

  virtual void pack() = 0;
  virtual void project(const Problem& p) = 0;
  virtual void multiply(const Gemm& gemm) = 0;
  virtual void scale(const Problem& p, const ScaleJob& job) = 0;
  virtual void single_row(const Problem& /*p*/, const SingleRowJob& /*job*/) {}  // a GPU's only
  virtual void fuse(const FusedGradientsJob& /*job*/) {}                         // likewise
  virtual void fuse_weight(const Problem& /*p*/, const WeightGradientJob& /*job*/) {}  // likewise
  virtual void cells(const Problem& p, const CellJob& job) = 0;
  virtual void sum(const SumJobs& jobs) = 0;
  virtual void derive(const DeriveJob& job) = 0;
};

void differentiate(const BackwardCall& call, BackwardSteps& steps);

template <Isa>
void run_on_cpu(const BackwardCall& call);

void run_on_cuda(const BackwardCall& call, Device device, void* stream);

}  // namespace scifuse::opm
