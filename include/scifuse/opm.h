// The outer-product mean and its gradients. Fill in the arguments, plan(), allocate what the plan
// names, run().
#pragma once

#include <optional>
#include <string_view>

#include "scifuse/opm_convention.h"
#include "scifuse/runtime.h"

namespace scifuse::opm {

inline constexpr int64_t kMaxDepth = int64_t{1} << 24;  // counts stay exact in float32
inline constexpr int64_t kMaxResidues = int64_t{1} << 20;
inline constexpr int64_t kMaxChannels = int64_t{1} << 16;
inline constexpr int64_t kMaxHidden = 1024;

// Matrices have the layout of torch.nn.Linear.
struct Weights {
  Tensor norm_weight;               // [c]
  std::optional<Tensor> norm_bias;  // [c]
  Tensor a_weight;                  // [H, c]
  std::optional<Tensor> a_bias;     // [H]
  Tensor b_weight;                  // [H, c]
  std::optional<Tensor> b_bias;     // [H]
  Tensor out_weight;                // [c_z, H * H]
  std::optional<Tensor> out_bias;   // [c_z]
};

struct Range {
  int64_t begin = 0;
  int64_t end = 0;
};

struct Args {
  Tensor msa;                  // [..., S, N, c]
  std::optional<Tensor> mask;  // [..., S, N], of any type; batch axes broadcast
  Weights weights;
  Convention convention = Convention::alphafold;
  double norm_eps = 1e-5;
  double count_eps = 1e-3;  // the `alphafold` convention's
  // Mixed precision: the 16-bit type of the products and the result. The weights may then have any
  // floating type, and `msa` may be float32. Without it all must have the type of `msa`.
  std::optional<DType> autocast;
  bool allow_tf32 = false;
  std::optional<Range> rows;     // the residues i to compute; all by default
  std::optional<Range> columns;  // the residues j
  // Added to the result, whose shape it has and whose type it sets: that of the products or, if
  // they have 16 bits, float32. It is contiguous and 16-byte aligned, and may be the result itself.
  std::optional<Tensor> residual;
  bool allow_int8 = false;  // for the sum over the depth; the products must have 16 bits
  int64_t keep_bytes = 0;   // the most that may be kept for a backward pass
};

enum class Path : unsigned char {
  shallow,  // the last weight is folded into one side first
  fused,    // Hopper: one persistent kernel that keeps the outer product in registers
  general,  // library products over blocks of pairs
};

// How much of the result one round of a path covers.
struct Block {
  int64_t items = 1;
  int64_t rows = 1;
  int64_t columns = 1;
};

struct Plan {
  Path path = Path::general;
  DeviceProperties device;
  DType product_dtype = DType::float32;
  DType dtype = DType::float32;  // of the result
  Shape shape;                   // of the result: [..., rows, columns, c_z]
  Block block;
  bool int8 = false;
  std::size_t workspace_bytes = 0;
  std::size_t kept_bytes = 0;  // of the outer product; 0 if a backward pass would compute it again
};

// The weights are in the order of Weights.
template <class T>
struct EachInput {
  T msa{};
  std::array<T, 8> weights{};
};

struct BackwardArgs {
  Args forward;     // as they were, but for the residual, whose gradient is the result's
  Tensor gradient;  // of the result; it has the products' type, or float32
  EachInput<bool> wanted;
};

struct BackwardPlan {
  Plan forward;
  Path path = Path::general;
  bool fuses_weight = false;  // on the general path, W's gradient stores no outer product
  Shape msa_shape;            // of its gradient, which has every batch axis of the result
  Block block;
  std::size_t workspace_bytes = 0;
};

SCIFUSE_API Convention convention_named(std::string_view name);

// Throws ValueError or TypeError. `prefer` is taken if that path can serve the call.
SCIFUSE_API Plan plan(const Args& args, const DeviceProperties& device,
                      std::optional<Path> prefer = {});

// `result` is contiguous and 16-byte aligned, and is overwritten. So is `kept`, of `kept_bytes`.
SCIFUSE_API void run(const Plan& plan, const Args& args, void* result, void* kept,
                     const Resources& resources);

// `prefer` must be what the forward pass was given.
SCIFUSE_API BackwardPlan plan(const BackwardArgs& args, const DeviceProperties& device,
                              std::optional<Path> prefer = {});

// Overwrites each wanted gradient, which is contiguous, 16-byte aligned, and of its input's type.
// The other pointers are ignored.
SCIFUSE_API void run(const BackwardPlan& plan, const BackwardArgs& args, const void* kept,
                     const EachInput<void*>& gradients, const Resources& resources);

}  // namespace scifuse::opm
