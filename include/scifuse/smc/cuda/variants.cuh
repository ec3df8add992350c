// Which variant of a model's kernels serves a launch. Only those that a plan can choose are built.
#pragma once

#include "scifuse/smc/cuda/packed.cuh"
#include "scifuse/smc/cuda/series_compact.cuh"
#include "scifuse/smc/cuda/series_resident.cuh"
#include "scifuse/smc/cuda/series_tiled.cuh"
#include "scifuse/smc/cuda/step.cuh"
#include "scifuse/smc/cuda/step_spans.cuh"
#include "scifuse/smc/model_code.h"

namespace scifuse::smc::cuda {

template <class Function>
const void* address_of(Function* kernel) {
  return reinterpret_cast<const void*>(kernel);
}

template <class M>
inline constexpr int kSpreadOf = M::kHeavy ? kMostSpread : 2;

template <class M>
const void* step_kernel_of(KernelKind kind, int spread) {
  if constexpr (M::kWidth == 0) {
    return kind == KernelKind::step_spans ? address_of(step_spans<M>) : address_of(step_prepare<M>);
  } else {
    if constexpr (shape_of<M>().narrow()) {
      if (kind == KernelKind::step_packed) return address_of(step_packed<M>);
    }
    if constexpr ((shape_of<M>().narrow() && !M::kHeavy) || shape_of<M>().steps_in_threes(1)) {
      if (spread == 1) return address_of(step<M, 1>);
    }
    return address_of(step<M, kSpreadOf<M>>);
  }
}

template <class M>
const void* series_kernel_of(KernelKind kind, int spread) {
  if constexpr (CompactShape::takes(shape_of<M>())) {
    if (kind == KernelKind::series_compact) return address_of(series_compact<M>);
  }
  if constexpr (shape_of<M>().narrow()) {
    if (kind == KernelKind::series_packed) return address_of(series_packed<M>);
  }
  if constexpr ((shape_of<M>().narrow() && !M::kHeavy) || shape_of<M>().updates_in_place(1)) {
    if (kind == KernelKind::series_resident && spread == 1)
      return address_of(series_resident<M, 1>);
  }
  if constexpr (M::kWidth > 0) {
    if (kind == KernelKind::series_resident) return address_of(series_resident<M, kSpreadOf<M>>);
  }
  return address_of(series_tiled<M>);
}

}  // namespace scifuse::smc::cuda
