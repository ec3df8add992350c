#include "runtime/batch.h"

namespace scifuse {
namespace {

// Both count batch axes from the innermost, which is 1.
int64_t size_at(const Batched& array, int axis) {
  const bool has = array.tensor && array.own_rank + axis <= array.tensor->shape.rank;
  return has ? array.tensor->shape.from_end(array.own_rank + axis) : 1;
}

int64_t stride_at(const Batched& array, int axis) {
  if (size_at(array, axis) == 1) return 0;
  return array.tensor->stride[array.tensor->shape.rank - array.own_rank - axis];
}

// Calls keep(axis, size) for each run of axes that every array walks evenly, innermost first.
template <class Keep>
void merge_axes(const Shape& batch, std::span<const Batched> arrays, Keep keep) {
  int first = 0;
  int64_t size = 1;
  for (int axis = 1; axis <= batch.rank; ++axis) {
    if (batch.from_end(axis) == 1) continue;
    const bool continues = first > 0 && std::ranges::all_of(arrays, [&](const Batched& array) {
                             return stride_at(array, axis) == stride_at(array, first) * size;
                           });
    if (!continues) {
      if (first > 0) keep(first, size);
      first = axis;
      size = 1;
    }
    size *= batch.from_end(axis);
  }
  if (first > 0) keep(first, size);
}

}  // namespace

Shape broadcast_batch(std::span<const Batched> arrays) {
  Shape batch;
  for (const Batched& array : arrays) {
    if (array.tensor) batch.rank = larger(batch.rank, array.tensor->shape.rank - array.own_rank);
  }
  const char* name = arrays.front().name;
  double count = 1;
  for (int axis = 1; axis <= batch.rank; ++axis) {
    const Batched* setter = nullptr;
    int64_t size = 1;
    for (const Batched& array : arrays) {
      const int64_t own = size_at(array, axis);
      if (own == 1 || own == size) continue;
      if (setter) {
        fail<ValueError>(array.name, " has shape ", array.tensor->shape,
                         ", whose batch axes do not broadcast with those of ", setter->name, ", ",
                         setter->tensor->shape);
      }
      setter = &array;
      size = own;
    }
    batch.size[batch.rank - axis] = size;
    count *= static_cast<double>(size);
  }
  if (count > kMaxBatch || batch.rank > kMaxRank - 3) {
    fail<ValueError>(name, " and the other inputs make a batch of shape ", batch,
                     "; expected at most ", kMaxBatch, " items on ", kMaxRank - 3, " axes");
  }
  int runs = 0;
  if (batch.rank > kMaxBatchAxes) merge_axes(batch, arrays, [&](int, int64_t) { ++runs; });
  if (runs > kMaxBatchAxes) {
    fail<ValueError>(name, " and the other inputs broadcast or stride over ", runs,
                     " separate batch axes; expected at most ", kMaxBatchAxes);
  }
  return batch;
}

BatchShape stride_batch(const Shape& batch, std::span<const Batched> arrays,
                        std::span<Strided* const> strided) {
  for (std::size_t k = 0; k < arrays.size(); ++k) {
    const Tensor* tensor = arrays[k].tensor;
    *strided[k] = {};
    if (!tensor) continue;
    strided[k]->data = tensor->data;
    for (int axis = 0; axis < arrays[k].own_rank; ++axis) {
      strided[k]->stride[axis] = tensor->stride[tensor->shape.rank - arrays[k].own_rank + axis];
    }
  }
  BatchShape merged;
  merge_axes(batch, arrays, [&](int axis, int64_t size) {
    for (std::size_t k = 0; k < arrays.size(); ++k)
      strided[k]->batch_stride[merged.rank] = stride_at(arrays[k], axis);
    merged.size[merged.rank++] = size;
  });
  return merged;
}

}  // namespace scifuse
