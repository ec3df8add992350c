// What Hopper's kernels share: two warpgroups consume a ring of stages that a third one fills.
#pragma once

#include "opm/cuda/fused/hopper.cuh"
#include "opm/cuda/fused/tiles.cuh"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 900 && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#error "Hopper needs 90a-real in CMAKE_CUDA_ARCHITECTURES, in place of 90, native or all"
#endif

namespace scifuse::opm::fused {

using hopper::Barrier;

inline constexpr int kConsumerWarps = 8;
inline constexpr int kBlockThreads = 32 * kConsumerWarps + 128;

template <int Size>
struct Cursor {
  unsigned count = 0;

  __device__ unsigned slot() const { return count % Size; }
  __device__ unsigned phase() const { return count / Size % 2; }
};

template <int Size>
struct Ring {
  Barrier full[Size], empty[Size];

  __device__ void initialise(int producers, int consumers) {
    for (int slot = 0; slot < Size; ++slot) {
      full[slot].init(producers);
      empty[slot].init(consumers);
    }
  }

  // Waits until the cursor's slot is free, and returns its `full` barrier, which expects `bytes`.
  __device__ Barrier& claim(Cursor<Size> cursor, int bytes) {
    empty[cursor.slot()].wait(cursor.phase() ^ 1);
    full[cursor.slot()].arrive_and_expect_tx(bytes);
    return full[cursor.slot()];
  }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// A consumer warp's view of stages that both blocks of a cluster fill.
template <int Size, class Stage>
class ClusterStages {
 public:
  __device__ ClusterStages(Ring<Size>& ring, const Stage (&stages)[Size])
      : ring_(ring), first_(stages) {}

  __device__ hopper::Place acquire() {
    const unsigned slot = cursor_.slot();
    ring_.full[slot].wait(cursor_.phase());
    ++cursor_.count;
    return first_ + slot * sizeof(Stage);
  }

  // Frees the stage that was acquired `back` before the last.
  __device__ void release(int back) {
    ring_.empty[(cursor_.count - 1 - back) % Size].arrive(lane_index(),
                                                          lane_index() < kClusterTiles);
  }

  // Waits until only `Pending` stages' products are running, and frees the stage before those.
  template <int Pending>
  __device__ void retire() {
    cute::warpgroup_wait<Pending>();
    release(Pending);
  }

  // add(accumulate) acquires a stage and issues its products. The first stands apart so that the
  // compiler sees that their sums are dead until then.
  template <int StageDepth, class Add>
  __device__ void sum_over_depth(int depth, Add add) {
    add(false);
    SCIFUSE_NO_UNROLL
    for (int s = StageDepth; s < depth; s += StageDepth) {
      add(true);
      retire<1>();
    }
    retire<0>();
  }

 private:
  Ring<Size>& ring_;
  const hopper::Place first_;
  Cursor<Size> cursor_;
};

// Issues a stage's products in 16 bits, from the warpgroup's slab of a and all of b's.
template <class T, int Size>
__device__ void multiply_slabs(float (&outer)[Size], bool accumulate, hopper::Place a,
                               hopper::Place b) {
  using Product = std::conditional_t<Size == 128, hopper::WideProduct<T>, hopper::NarrowProduct<T>>;
  SCIFUSE_UNROLL
  for (int k = 0; k < 2; ++k) {
    hopper::issue<Product>(outer, accumulate || k > 0, hopper::describe(a + k * kSlab, 2 * kSlab),
                           hopper::describe(b + k * kSlab, 2 * kSlab));
  }
}

// Writes N sums to place(k), or adds them there. The loads all come first, so that they overlap.
template <int N, class Sum, class Place>
__device__ void write_sums(bool accumulate, Sum sum, Place place) {
  float values[N];
  SCIFUSE_UNROLL
  for (int k = 0; k < N; ++k) values[k] = sum(k) + (accumulate ? *place(k) : 0);
  SCIFUSE_UNROLL
  for (int k = 0; k < N; ++k) *place(k) = values[k];
}

// The body of a kernel. One thread runs initialise(), which sets up the barriers.
template <class Initialise, class Consume, class Produce>
__device__ void run_in_cluster(Initialise initialise, Consume consume, Produce produce) {
  if (threadIdx.x == 0) {
    initialise();
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
  await_previous_kernel();

  if (warp_index() < kConsumerWarps) {
    cutlass::arch::warpgroup_reg_alloc<232>();
    consume();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    produce();
    __syncwarp();
  }
  // The other block may still arrive on this one's barriers.
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
}

#endif

}  // namespace scifuse::opm::fused
