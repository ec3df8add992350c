// Python arrays as the core's views, and what a call needs from the caller's array library.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <optional>
#include <vector>

#include "gil.h"
#include "scifuse/opm.h"
#include "scifuse/smc.h"
#include "torch_host.h"

namespace scifuse::python {

namespace nb = nanobind;

// Set by tests and benchmarks.
struct Preferences {
  std::optional<Isa> isa;
  std::optional<smc::Path> smc;
  std::optional<opm::Path> opm;
};
Preferences& preferences();
DeviceProperties preferred_properties(Device device);

// With NumPy's rule. The result can only be read.
Tensor broadcast(const Tensor& tensor, const Shape& shape);

// Stands for one of XLA's buffers in a rehearsal.
struct Placeholder {
  Tensor tensor;
  int place;  // among the operands or, if negative, from the end of the results
};

// An array on a GPU, for callers whose own library has none.
class DeviceArray {
 public:
  DeviceArray(const Shape& shape, DType dtype, Device device);
  ~DeviceArray();
  DeviceArray(const DeviceArray&) = delete;
  DeviceArray& operator=(const DeviceArray&) = delete;

  void broadcast_to(const Shape& shape) { tensor_ = broadcast(tensor_, shape); }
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

template <class Array>
struct Output {
  Array array;
  void* data = nullptr;

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

// What a call has from its arrays' library: a TorchHost, or else empty(like, shape, dtype), with
// the default stream and threads. A rehearsal, which plans and allocates but does not run, has a
// tuple of that function and whether the device is the one that the call will run on.
class Host {
 public:
  Host(nb::handle library, nb::handle like, Device device);
  Host(const TorchHost& torch, nb::handle like, Device device);

  const DeviceProperties& properties() const { return properties_; }
  static std::optional<smc::Path> smc_path() { return preferences().smc; }
  void* stream() const { return stream_; }
  bool rehearses() const { return rehearses_; }
  bool knows_device() const { return knows_device_; }

  using Output = python::Output<nb::object>;
  Output allocate(const Shape& shape, DType dtype) const;

  // Calls run(resources) without the GIL.
  template <class Run>
  void run(std::size_t workspace_bytes, Run run) const {
    // Asking torch for a small one would take a microsecond, a tenth of the smallest step.
    if (torch_ && torch_->allocates_quickly && !device_.is_cuda() && workspace_bytes <= kStackBytes)
      return run_on_stack(run);
    const Output workspace = workspace_bytes > 0 || rehearses_
                                 ? allocate({static_cast<int64_t>(workspace_bytes)}, DType::uint8)
                                 : Output{};
    if (rehearses_) return;
    const WithoutGil released;
    run(Resources{workspace.data, stream_});
  }

 private:
  static constexpr std::size_t kStackBytes = 64 << 10;

  template <class Run>
  [[gnu::noinline]] static void run_on_stack(Run run) {
    std::byte workspace[kStackBytes];
    const WithoutGil released;
    run(Resources{workspace});
  }

  void use(const TorchHost& torch);

  const TorchHost* torch_ = nullptr;
  nb::handle empty_, like_;
  Device device_;
  bool rehearses_ = false, knows_device_ = true;
  void* stream_ = nullptr;
  DeviceProperties properties_;
};

// Each call is a template on its caller, which is this or Xla (xla.h).
struct Python {
  using Value = nb::handle;
  using Tuple = nb::tuple;
  using Viewer = python::Viewer;
  using Host = python::Host;
  using List = nb::list;

  static Value item(const Tuple& tuple, int index) {
    PyObject* found = PyTuple_GetItem(tuple.ptr(), index);
    if (!found) throw nb::python_error();
    return found;
  }
  static bool is_real(Value value) { return PyFloat_Check(value.ptr()); }
  template <class T>
  static T as(Value value) {
    return nb::cast<T>(value);
  }
  static nb::object same(Value array) { return nb::borrow(array); }
  // An output that was not allocated is None.
  static Tuple tuple(const auto&... arrays) {
    return nb::make_tuple((arrays.is_valid() ? nb::handle(arrays) : nb::handle(Py_None))...);
  }
};

nb::tuple to_tuple(const Shape& shape);
DType dtype_named(std::string_view name);

void bind_arrays(nb::module_& module);
void bind_opm(nb::module_& module);
void bind_smc(nb::module_& module);
void bind_torch_step(nb::module_& module);

}  // namespace scifuse::python
