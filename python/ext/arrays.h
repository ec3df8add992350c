// Python arrays as the core's views, and what a call needs from the caller's array library.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <optional>
#include <vector>

#include "scifuse/opm.h"
#include "scifuse/smc.h"

namespace scifuse::python {

namespace nb = nanobind;

// Set by tests and benchmarks.
struct Preferences {
  std::optional<Isa> isa;
  std::optional<smc::Path> smc;
  std::optional<opm::Path> opm;
};
Preferences& preferences();

// An array on a GPU, for callers whose own library has none.
class DeviceArray {
 public:
  DeviceArray(const Shape& shape, DType dtype, Device device);
  ~DeviceArray();
  DeviceArray(const DeviceArray&) = delete;
  DeviceArray& operator=(const DeviceArray&) = delete;

  void broadcast_to(const Shape& shape);  // of the same rank; it can then only be read
  const Tensor& tensor() const { return tensor_; }
  std::size_t bytes() const { return tensor_.shape.count() * size_of(tensor_.dtype); }

 private:
  Tensor tensor_;
};

// Keeps what it has viewed alive.
class Viewer {
 public:
  Tensor operator()(const char* name, nb::handle array);
  std::optional<Tensor> optional(const char* name, nb::handle array);

 private:
  std::vector<nb::ndarray<nb::ro>> held_;
};

// What a call has from the adapter of its arrays' library: a tuple of empty(like, shape, strides,
// dtype), the stream, and the number of threads (0 for the default).
class Host {
 public:
  Host(const nb::tuple& host, nb::handle like, Device device);

  const DeviceProperties& properties() const { return properties_; }
  void* stream() const { return stream_; }

  struct Output {
    nb::object array = nb::none();
    void* data = nullptr;

    template <class T>
    T* as() const {
      return static_cast<T*>(data);
    }
  };
  Output allocate(const Shape& shape, DType dtype) const;

  // Calls run(resources) without the GIL.
  template <class Run>
  void run(std::size_t workspace_bytes, Run run) const {
    const Output workspace = workspace_bytes > 0
                                 ? allocate({static_cast<int64_t>(workspace_bytes)}, DType::uint8)
                                 : Output{};
    const nb::gil_scoped_release released;
    run(Resources{workspace.data, stream_});
  }

 private:
  nb::handle empty_, like_;
  void* stream_;
  DeviceProperties properties_;
};

nb::tuple to_tuple(const Shape& shape);
DType dtype_named(std::string_view name);

void bind_arrays(nb::module_& module);
void bind_opm(nb::module_& module);
void bind_smc(nb::module_& module);

}  // namespace scifuse::python
