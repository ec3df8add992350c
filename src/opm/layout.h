// Lays out a plan's workspace, and describes the call to the paths.
#pragma once

#include "opm/problem.h"
#include "runtime/arena.h"
#include "scifuse/opm.h"

namespace scifuse::opm {

// What a CPU thread, or the GPU, needs for one block of pairs.
struct Scratch {
  void* intermediate;  // the outer products, or the side that W is folded into
  void* products;
  void* counts;
  void* cells;  // CPU: normalised rows of the alignment, then their projections
};

struct Types {
  DType operand;       // of the projections
  DType intermediate;  // of the outer products, and of W
  DType accumulator;

  explicit Types(const Plan& plan);
};

struct Call {
  const Plan& plan;
  Types types;
  int64_t batch_items;
  bool allow_tf32;
  Problem problem;
  PackJobs pack;
  void* tiled_weight;   // fused path
  void* library_space;  // general path on a GPU: kLibraryBytes for cuBLASLt
  Scratch first_scratch;
  int64_t scratch_pitch;  // bytes from one thread's scratch to the next

  Scratch scratch(int thread) const;

  // Calls round(problem) for each run of items that the workspace holds at once.
  template <class Round>
  void for_each_round(Round round) const {
    Problem part = problem;
    for (part.first_item = 0; part.first_item < batch_items; part.first_item += plan.block.items) {
      part.items = static_cast<int>(smaller(plan.block.items, batch_items - part.first_item));
      round(part);
    }
  }
};

inline constexpr int64_t kLibraryBytes = int64_t{4} << 20;
inline constexpr int kCellsPerTask =
    128;  // CPU: more amortise packing the weights; fewer stay in L1

inline bool on_cuda(const Plan& plan) { return plan.device.compute_capability > 0; }

// The sizes of Problem, which depend on the plan's path but not on its block.
Problem sizes_of(const Plan& plan, const Args& args);

Call lay_out(Arena& arena, const Plan& plan, const Args& args);

template <Isa>
void run_on_cpu(const Call& call);

void run_on_cuda(const Call& call, Device device, void* stream);

}  // namespace scifuse::opm
