// The checks that both operators make of their arguments.
#pragma once

#include <array>
#include <span>
#include <sstream>
#include <string_view>
#include <utility>

#include "scifuse/runtime.h"

namespace scifuse {

std::ostream& operator<<(std::ostream& out, const Shape& shape);
std::ostream& operator<<(std::ostream& out, DType type);
std::ostream& operator<<(std::ostream& out, Device device);

template <class Error, class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

// `names` are in the order of the enumerators.
template <class Enum, std::size_t N>
Enum choice(const char* what, std::string_view name, const std::array<const char*, N>& names) {
  for (std::size_t k = 0; k < N; ++k) {
    if (name == names[k]) return static_cast<Enum>(k);
  }
  std::string all;
  for (const char* known : names) all += std::string(all.empty() ? "'" : ", '") + known + "'";
  fail<ValueError>(what, " is '", name, "'; expected one of ", all);
}

struct Named {
  const char* name;
  const Tensor& tensor;
};

inline bool ends_in(const Shape& shape, std::span<const int64_t> own) {
  return std::cmp_greater_equal(shape.rank, own.size()) &&
         std::ranges::equal(own, std::span(shape.size).first(shape.rank).last(own.size()),
                            std::equal_to{});
}

// `axes` describes the shape to the user, as in "[..., P, D]".
void check_rank(Named given, int own_rank, std::string_view axes);
void check_own_shape(Named given, const Shape& own, std::string_view axes);  // batches allowed
void check_shape(Named given, const Shape& shape, std::string_view axes);
void check_size(const char* name, const char* what, int64_t size, int64_t limit);
void check_same_device(Named given, Named reference);
void check_same_dtype(Named given, Named reference);

// What run() checks, since the plan has not seen them. An empty array may be null.
void check_output(const char* name, const void* data, int64_t count);
// A GPU writes such arrays 16 bytes at a time, and a fault there would end its context.
void check_aligned(const char* name, const void* data, const DeviceProperties& planned);
void check_resources(const DeviceProperties& planned, std::size_t workspace_bytes, Named reference,
                     const Resources& resources);

}  // namespace scifuse
