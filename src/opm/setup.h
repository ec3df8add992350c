// What the forward and backward passes both begin with: sizes, clean weights and projections.
#pragma once

#include "opm/problem.h"
#include "runtime/arena.h"
#include "scifuse/opm.h"

namespace scifuse::opm {

inline Shape batch_of(const Plan& plan) {
  Shape batch = plan.shape;
  batch.rank -= 3;
  return batch;
}

// As few pieces of at most `most` as cover `size`, and as equal as `multiple` allows.
inline int64_t even_piece(int64_t size, int64_t most, int64_t multiple = 1) {
  return round_up(ceil_div(size, ceil_div(size, larger(most / multiple * multiple, multiple))),
                  multiple);
}

struct Types {
  DType operand;  // of the projections
  DType outer;    // of the outer products that a library computes
  DType accumulator;

  explicit Types(const Plan& plan);
};

// cuBLASLt's workspace.
struct LibrarySpace {
  void* data;
  int64_t bytes;
};

// CPU: more amortise packing the weights; fewer stay in L1.
inline constexpr int kCellsPerTask = 128;

// An array for each CPU thread.
struct PerThread {
  void* first;
  int64_t pitch;

  static PerThread take(Arena& arena, const Plan& plan, int64_t bytes) {
    const int64_t pitch = round_up(bytes, 256);
    return {arena.take_bytes(plan.device.threads * pitch), pitch};
  }
  void* operator[](int thread) const { return static_cast<std::byte*>(first) + thread * pitch; }
};

struct Setup {
  const Plan& plan;  // the forward one
  Types types;
  int64_t batch_items;
  bool allow_tf32;
  Problem problem;  // of a whole round
  PackJobs pack;
  PerThread cells;  // CPU: [kCellsPerTask, c + H]
  LibrarySpace library;

  // Calls round(problem) for each run of items that the workspace holds at once.
  template <class Round>
  void for_each_round(Round round) const {
    Problem part = problem;
    for (part.first_item = 0; part.first_item < batch_items; part.first_item += problem.items) {
      part.items = static_cast<int>(smaller<int64_t>(problem.items, batch_items - part.first_item));
      round(part);
    }
  }
};

// The sizes of Problem, padded as `path` needs.
Problem sizes_of(const Plan& plan, const Args& args, Path path);

// How a pass wants W.
struct OutWeightForm {
  DType type;
  enum Layout : unsigned char { given, transposed, tiled } layout = given;
};

// Everything but the projections. A backward pass gives the result's gradient, and gets its
// strides.
Setup set_up(Arena& arena, const Plan& plan, const Args& args, const Problem& sizes,
             int64_t items_at_once, OutWeightForm out_weight, const Tensor* gradient = nullptr,
             Strided* gradient_strides = nullptr);

// Keeps room for a job, and returns where the kernels will find the weight.
const void* place_weight(Arena& arena, PackJob& job);

// Pads a side to whole groups, and takes room for its values and count terms.
void take_side(Arena& arena, Setup& setup, Side which, int64_t group, int64_t element_bytes);

enum class Axis : unsigned char { item, depth, group, residue, hidden };
using Order = std::array<Axis, 5>;  // outermost first

inline constexpr Order kHiddenLast{Axis::item, Axis::depth, Axis::group, Axis::residue,
                                   Axis::hidden};
inline constexpr Order kResidueLast{Axis::item, Axis::depth, Axis::group, Axis::hidden,
                                    Axis::residue};

// Sets a side's strides, for the items of `p`.
void arrange(Problem& p, Side which, const Order& order);

// Whether the last axis of every item is contiguous, 16-byte aligned and a multiple of 8 long.
bool in_vectors(const Tensor& tensor);

}  // namespace scifuse::opm
