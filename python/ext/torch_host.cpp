#include "torch_host.h"

#include <nanobind/stl/vector.h>

#include <utility>

#include "arrays.h"

namespace scifuse::python {
namespace {

bool is_true(const nb::object& answer) { return PyObject_IsTrue(answer.ptr()) == 1; }

}  // namespace

TorchHost::Property::Property(nb::handle type, const char* name)
    : descriptor(type.attr(name)),
      get(reinterpret_cast<descrgetfunc>(
          PyType_GetSlot(Py_TYPE(descriptor.ptr()), Py_tp_descr_get))) {}

nb::object TorchHost::Property::of(nb::handle tensor) const {
  PyObject* value = get(descriptor.ptr(), tensor.ptr(), tensor.type().ptr());
  if (!value) throw nb::python_error();
  return nb::steal(value);
}

TorchHost::TorchHost(nb::handle torch)
    : tensor_(torch.attr("Tensor")),
      parameter_(torch.attr("nn").attr("Parameter")),
      is_neg_(tensor_.attr("is_neg")),
      requires_grad_(tensor_, "requires_grad"),
      is_meta_(tensor_, "is_meta"),
      is_grad_enabled_(torch.attr("is_grad_enabled")),
      threads_(torch.attr("get_num_threads")),
      forward_ad_(torch.attr("autograd").attr("forward_ad")) {
  const nb::object native = torch.attr("_C"), guards = native.attr("_dynamo").attr("guards");
  watchers_ = {native.attr("_len_torch_dispatch_stack"), native.attr("_is_tracing"),
               native.attr("_are_functorch_transforms_active")};
  // A torch without CUDA lacks these.
  current_device_ = nb::getattr(native, "_cuda_getDevice", nb::none());
  current_stream_ = nb::getattr(native, "_cuda_getCurrentRawStream", nb::none());
  // What torch.compile's own code allocates with.
  empty_on_cpu_ = guards.attr("_empty_strided_cpu");
  empty_on_cuda_ = guards.attr("_empty_strided_cuda");
  for (int code = 0; code < kDTypes; ++code)
    dtypes_[code] = torch.attr(name_of(static_cast<DType>(code)));
}

bool TorchHost::is_plain(nb::handle tensor, bool by_autograd) const {
  return (tensor.type().is(tensor_) || tensor.type().is(parameter_)) && !is_true(is_neg_(tensor)) &&
         !(by_autograd && is_true(requires_grad_.of(tensor)));
}

bool TorchHost::is_anything_watching() const {
  return std::ranges::any_of(watchers_, [](const nb::object& ask) { return is_true(ask()); });
}

bool TorchHost::is_unwatched(std::span<const nb::handle> tensors, bool by_autograd) const {
  by_autograd = by_autograd && is_true(is_grad_enabled_());
  for (const nb::handle tensor : tensors) {
    if (!tensor.is_none() && !is_plain(tensor, by_autograd)) return false;
  }
  return (tensors[0].is_none() || !is_true(is_meta_.of(tensors[0]))) && !is_anything_watching();
}

bool TorchHost::has_forward_mode() const {
  return nb::cast<int>(forward_ad_.attr(forward_level_)) >= 0;
}

void* TorchHost::stream(Device device) const {
  return PyLong_AsVoidPtr(current_stream_(device.cuda_index).ptr());
}

int TorchHost::threads() const { return nb::cast<int>(threads_()); }

nb::object TorchHost::arguments_for(const Shape& shape, DType dtype) const {
  for (const Request& request : requests_) {
    if (request.arguments.is_valid() && request.dtype == dtype && request.shape == shape)
      return request.arguments;
  }
  Shape strides = shape;
  strides.size = Tensor::contiguous(nullptr, dtype, shape).stride;
  nb::object arguments =
      nb::make_tuple(to_tuple(shape), to_tuple(strides), dtypes_[std::to_underlying(dtype)]);
  requests_[oldest_++ % requests_.size()] = {shape, dtype, arguments};
  return arguments;
}

nb::object TorchHost::empty(nb::handle like, Device device, const Shape& shape, DType dtype) const {
  const nb::object arguments = arguments_for(shape, dtype);
  const bool elsewhere = device.is_cuda() && cuda_device_count() > 1 &&
                         nb::cast<int>(current_device_()) != device.cuda_index;
  if (elsewhere || !allocates_quickly)
    return like.attr("new_empty")(arguments[0], nb::arg("dtype") = arguments[2]);
  const nb::handle allocate = device.is_cuda() ? empty_on_cuda_ : empty_on_cpu_;
  PyObject* tensor = PyObject_Call(allocate.ptr(), arguments.ptr(), nullptr);
  if (!tensor) throw nb::python_error();
  return nb::steal(tensor);
}

void bind_torch_host(nb::module_& module) {
  nb::class_<TorchHost>(module, "TorchHost")
      .def(nb::init<nb::handle>())
      .def("is_unwatched", [](const TorchHost& self, const std::vector<nb::handle>& tensors,
                              bool by_autograd) { return self.is_unwatched(tensors, by_autograd); })
      .def_rw("allocates_quickly", &TorchHost::allocates_quickly);
}

}  // namespace scifuse::python
