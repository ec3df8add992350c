// What every call on tensors asks of torch. Asked from Python, it takes longer than a small kernel.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <span>

#include "scifuse/tensor.h"

namespace scifuse::python {

namespace nb = nanobind;

inline constexpr int kDTypes = static_cast<int>(DType::int64) + 1;

class TorchHost {
 public:
  explicit TorchHost(nb::handle torch);

  // Whether no tracer, transform, subclass, lazy sign or meta device needs the dispatcher, nor
  // autograd if that counts. `tensors` may hold None.
  bool is_unwatched(std::span<const nb::handle> tensors, bool by_autograd) const;
  bool has_forward_mode() const;

  void* stream(Device device) const;
  int threads() const;
  // `like` is on `device`.
  nb::object empty(nb::handle like, Device device, const Shape& shape, DType dtype) const;

  // False to allocate everything, even a workspace that would fit the stack, as `new_empty` does.
  // torch's deterministic mode then fills it with NaN.
  bool allocates_quickly = true;

 private:
  // An attribute of plain tensors, already looked up.
  struct Property {
    nb::object descriptor;
    descrgetfunc get;

    Property(nb::handle type, const char* name);
    nb::object of(nb::handle tensor) const;
  };

  nb::object arguments_for(const Shape& shape, DType dtype) const;
  bool is_plain(nb::handle tensor, bool by_autograd) const;
  bool is_anything_watching() const;

  nb::object tensor_, parameter_, is_neg_;
  Property requires_grad_, is_meta_;
  nb::object is_grad_enabled_, threads_, forward_ad_;
  nb::str forward_level_{"_current_level"};
  std::array<nb::object, 3> watchers_;  // each says whether one is active
  nb::object current_device_, current_stream_, empty_on_cpu_, empty_on_cuda_;
  std::array<nb::object, kDTypes> dtypes_;

  // The last few results' arguments. Building them takes a quarter of an allocation.
  struct Request {
    Shape shape;
    DType dtype;
    nb::object arguments;
  };
  mutable std::array<Request, 8> requests_{};
  mutable unsigned oldest_ = 0;
};

void bind_torch_host(nb::module_& module);

}  // namespace scifuse::python
