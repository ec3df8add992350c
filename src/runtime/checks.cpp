#include "runtime/checks.h"

#include "scifuse/portable.h"

namespace scifuse {

const char* name_of(DType type) {
  static constexpr std::array kNames{"float16", "bfloat16", "float32", "float64", "uint8",
                                     "int8",    "int16",    "int32",   "int64"};
  return kNames.at(static_cast<std::size_t>(type));
}

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (int axis = 0; axis < shape.rank; ++axis) out << (axis > 0 ? ", " : "") << shape.size[axis];
  return out << ']';
}

std::ostream& operator<<(std::ostream& out, DType type) { return out << name_of(type); }

std::ostream& operator<<(std::ostream& out, Device device) {
  return device.is_cuda() ? out << "cuda:" << device.cuda_index : out << "cpu";
}

void check_rank(Named given, int own_rank, std::string_view axes) {
  if (given.tensor.shape.rank >= own_rank) return;
  fail<ValueError>(given.name, " has shape ", given.tensor.shape, "; expected ", axes);
}

void check_own_shape(Named given, const Shape& own, std::string_view axes) {
  const Shape& shape = given.tensor.shape;
  if (ends_in(shape, std::span(own.size).first(own.rank))) return;
  fail<ValueError>(given.name, " has shape ", shape, "; expected ", axes, ", ending in ", own);
}

void check_shape(Named given, const Shape& shape, std::string_view axes) {
  if (given.tensor.shape == shape) return;
  fail<ValueError>(given.name, " has shape ", given.tensor.shape, "; expected ", axes, " = ",
                   shape);
}

void check_size(const char* name, const char* what, int64_t size, int64_t limit) {
  if (size >= 1 && size <= limit) return;
  fail<ValueError>(name, " has ", size, " ", what, "; expected 1 to ", limit);
}

void check_same_device(Named given, Named reference) {
  if (given.tensor.device == reference.tensor.device) return;
  fail<ValueError>(given.name, " is on ", given.tensor.device, ", but ", reference.name, " is on ",
                   reference.tensor.device, "; expected one device");
}

void check_same_dtype(Named given, Named reference) {
  if (given.tensor.dtype == reference.tensor.dtype) return;
  fail<TypeError>(given.name, " has type ", given.tensor.dtype, ", but ", reference.name,
                  " has type ", reference.tensor.dtype, "; expected one type");
}

void check_output(const char* name, const void* data, int64_t count) {
  if (!data && count > 0) fail<ValueError>(name, " is null; expected room for ", count, " values");
}

void check_aligned(const char* name, const void* data, const DeviceProperties& planned) {
  if (planned.is_cuda() && !is_aligned(data, 16))
    fail<ValueError>(name, " is at ", data, "; expected an address that is a multiple of 16");
}

void check_resources(const DeviceProperties& planned, std::size_t workspace_bytes, Named reference,
                     const Resources& resources) {
  if (planned.is_cuda() != reference.tensor.device.is_cuda()) {
    fail<ValueError>(reference.name, " is on ", reference.tensor.device, ", but the plan is for ",
                     planned.is_cuda() ? "a GPU" : "the CPU", "; expected one device");
  }
  if (!resources.workspace && workspace_bytes > 0)
    fail<ValueError>("workspace is null; expected the plan's ", workspace_bytes, " bytes");
}

}  // namespace scifuse
