#include "torch_host.h"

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
      dtype_(tensor_, "dtype"),
      is_grad_enabled_(torch.attr("is_grad_enabled")),
      threads_(torch.attr("get_num_threads")) {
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
         !(by_autograd && is_true(requires_grad_.of(tensor)) && is_true(is_grad_enabled_()));
}

// A call on the meta device is only for its shapes.
bool TorchHost::is_anything_watching(nb::handle tensor) const {
  return (!tensor.is_none() && is_true(is_meta_.of(tensor))) ||
         std::ranges::any_of(watchers_, [](const nb::object& ask) { return is_true(ask()); });
}

bool TorchHost::is_unwatched(const nb::tuple& tensors, bool by_autograd) const {
  for (const nb::handle tensor : tensors) {
    if (!tensor.is_none() && !is_plain(tensor, by_autograd)) return false;
  }
  return !is_anything_watching(tensors[0]);
}

bool TorchHost::are_ready(const nb::tuple& given, const nb::tuple& optional) const {
  nb::object common;
  const auto agrees = [&](nb::handle tensor) {
    if (!is_plain(tensor, true)) return false;
    if (common.is_valid()) return dtype_.of(tensor).is(common);
    common = dtype_.of(tensor);
    return common.is(dtypes_[std::to_underlying(DType::float32)]) ||
           common.is(dtypes_[std::to_underlying(DType::float64)]);
  };
  for (const nb::handle tensor : given) {
    if (!agrees(tensor)) return false;
  }
  for (const nb::handle tensor : optional) {
    if (!tensor.is_none() && !agrees(tensor)) return false;
  }
  return !is_anything_watching(given[0]);
}

void* TorchHost::stream(Device device) const {
  return device.is_cuda() ? PyLong_AsVoidPtr(current_stream_(device.cuda_index).ptr()) : nullptr;
}

int TorchHost::threads() const { return nb::cast<int>(threads_()); }

nb::object TorchHost::empty(nb::handle like, Device device, const Shape& shape, DType dtype) const {
  const nb::handle type = dtypes_[std::to_underlying(dtype)];
  if (!allocates_quickly ||
      (device.is_cuda() && nb::cast<int>(current_device_()) != device.cuda_index))
    return like.attr("new_empty")(to_tuple(shape), nb::arg("dtype") = type);
  Shape strides = shape;
  strides.size = Tensor::contiguous(nullptr, dtype, shape).stride;
  return (device.is_cuda() ? empty_on_cuda_ : empty_on_cpu_)(to_tuple(shape), to_tuple(strides),
                                                             type);
}

void bind_torch_host(nb::module_& module) {
  nb::class_<TorchHost>(module, "TorchHost")
      .def(nb::init<nb::handle>())
      .def("is_unwatched", &TorchHost::is_unwatched)
      .def("are_ready", &TorchHost::are_ready)
      .def_rw("allocates_quickly", &TorchHost::allocates_quickly);
}

}  // namespace scifuse::python
