#include "arrays.h"

#include <nanobind/stl/string_view.h>
#include <sys/mman.h>

#include <unordered_map>
#include <utility>

#include "runtime/checks.h"
#include "runtime/cuda.h"

namespace scifuse::python {
namespace {

using DLTensor = nb::dlpack::dltensor;

// DLPack's C exchange table, major version 1. Viewing a tensor through it takes nanoseconds, where
// `__dlpack__` takes microseconds.
struct ExchangeTable {
  uint32_t major, minor;
  const void* older;
  void *allocate, *export_managed, *import_managed;
  int (*view)(void* object, DLTensor* out);
};

const ExchangeTable* exchange_table(nb::handle array) {
  static auto& tables = *new std::unordered_map<PyObject*, const ExchangeTable*>;
  const nb::handle type = array.type();
  if (const auto found = tables.find(type.ptr()); found != tables.end()) return found->second;
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  const ExchangeTable* table = nullptr;
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) {
    table = static_cast<ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (table->major != 1 || !table->view) table = nullptr;
  }
  type.inc_ref();  // so that its address is never another type's
  return tables[type.ptr()] = table;
}

DType dtype_of(const char* name, nb::dlpack::dtype type, nb::handle array) {
  using Code = nb::dlpack::dtype_code;
  const auto code = static_cast<Code>(type.code);
  if (code == Code::Bool || (code == Code::UInt && type.bits == 8)) return DType::uint8;
  if (code == Code::Bfloat) return DType::bfloat16;
  for (const DType known : {DType::float32, DType::float16, DType::float64, DType::int64,
                            DType::int32, DType::int16, DType::int8}) {
    if (code == (is_floating(known) ? Code::Float : Code::Int) && type.bits == 8 * size_of(known)) {
      return known;
    }
  }
  fail<TypeError>(name, " has type ", nb::repr(array.attr("dtype")).c_str(),
                  ", which is not supported");
}

Tensor tensor_of(const char* name, const DLTensor& view, nb::handle array) {
  constexpr int kCudaHost = 3;
  const int kind = view.device.device_type;
  if (kind != nb::device::cpu::value && kind != nb::device::cuda::value && kind != kCudaHost) {
    fail<ValueError>(name, " is on a device that is not supported; expected the CPU or a CUDA GPU");
  }
  if (view.ndim > kMaxRank)
    fail<ValueError>(name, " has ", view.ndim, " axes; expected at most ", kMaxRank);
  Shape shape;
  shape.rank = view.ndim;
  std::copy_n(view.shape, view.ndim, shape.size.begin());
  if (!view.data && shape.count() > 0)
    fail<ValueError>(name,
                     " has no memory; expected an array that holds its values, such as a clone");
  Tensor tensor = Tensor::contiguous(
      static_cast<const char*>(view.data) + view.byte_offset, dtype_of(name, view.dtype, array),
      shape, {kind == nb::device::cuda::value ? view.device.device_id : -1});
  if (view.strides) std::copy_n(view.strides, view.ndim, tensor.stride.begin());
  return tensor;
}

// Faulting a fresh result in 4 KiB at a time can take longer than computing it.
void prefer_huge_pages(void* data, int64_t bytes) {
  constexpr int64_t kPage = 4096, kWorthwhile = 4 << 20;
  if (bytes < kWorthwhile) return;
  const auto skip = static_cast<int64_t>(-reinterpret_cast<uint64_t>(data) % kPage);
  madvise(static_cast<char*>(data) + skip, (bytes - skip) / kPage * kPage, MADV_HUGEPAGE);
}

Shape to_shape(const nb::tuple& sizes) {
  if (sizes.size() > kMaxRank)
    fail<ValueError>("an array has ", sizes.size(), " axes; expected at most ", kMaxRank);
  Shape shape;
  for (const nb::handle size : sizes) shape = shape.followed_by({nb::cast<int64_t>(size)});
  return shape;
}

void copy(const DeviceArray& array, const void* to, const void* from) {
  const WithoutGil released;
  if constexpr (kWithCuda)
    cuda::copy(array.tensor().device, const_cast<void*>(to), from, array.bytes());
}

}  // namespace

Preferences& preferences() {
  static Preferences current;
  return current;
}

DeviceProperties preferred_properties(Device device) {
  DeviceProperties properties = properties_of(device);
  properties.isa = smaller(properties.isa, preferences().isa.value_or(properties.isa));
  return properties;
}

Tensor broadcast(const Tensor& tensor, const Shape& shape) {
  Tensor wider{tensor.data, tensor.dtype, tensor.device, shape};
  for (int axis = 1; axis <= tensor.shape.rank; ++axis) {
    if (tensor.shape.from_end(axis) == shape.from_end(axis))
      wider.stride[shape.rank - axis] = tensor.stride[tensor.shape.rank - axis];
  }
  return wider;
}

DeviceArray::DeviceArray(const Shape& shape, DType dtype, Device device)
    : tensor_(Tensor::contiguous(nullptr, dtype, shape, device)) {
  properties_of(device);
  if constexpr (kWithCuda) tensor_.data = cuda::allocate(device, bytes());
}

DeviceArray::~DeviceArray() {
  if constexpr (kWithCuda) cuda::release(tensor_.device, const_cast<void*>(tensor_.data));
}

Tensor Viewer::operator()(const char* name, nb::handle array) {
  if (const ExchangeTable* table = exchange_table(array)) {
    DLTensor view;
    if (table->view(array.ptr(), &view) == 0) return tensor_of(name, view, array);
    PyErr_Clear();
  } else if (nb::isinstance<DeviceArray>(array)) {
    return nb::cast<const DeviceArray&>(array).tensor();
  } else if (nb::isinstance<nb::tuple>(array)) {
    // NumPy cannot export bfloat16, so its adapter passes (the same bits as int16,).
    Tensor tensor = (*this)(name, array[0]);
    tensor.dtype = DType::bfloat16;
    return tensor;
  } else if (nb::ndarray<nb::ro> imported;
             nb::try_cast(array, imported, false) && imported.is_valid()) {
    const DLTensor view{.data = const_cast<void*>(imported.data()),
                        .device = {imported.device_type(), imported.device_id()},
                        .ndim = static_cast<int32_t>(imported.ndim()),
                        .dtype = imported.dtype(),
                        .shape = const_cast<int64_t*>(imported.shape_ptr()),
                        .strides = const_cast<int64_t*>(imported.stride_ptr())};
    held_.push_back(std::move(imported));
    return tensor_of(name, view, array);
  } else if (nb::isinstance<Placeholder>(array)) {
    return nb::cast<const Placeholder&>(array).tensor;
  }
  fail<TypeError>(name, " is a ", nb::type_name(array.type()).c_str(),
                  " that cannot be read; expected a dense array of real numbers");
}

std::optional<Tensor> Viewer::optional(const char* name, nb::handle array) {
  if (array.is_none()) return {};
  return (*this)(name, array);
}

Host::Host(nb::handle library, nb::handle like, Device device)
    : empty_(library), like_(like), device_(device), properties_(preferred_properties(device)) {
  if (nb::isinstance<TorchHost>(library)) {
    use(nb::cast<const TorchHost&>(library));
  } else if (nb::isinstance<nb::tuple>(library)) {
    rehearses_ = true;
    empty_ = library[0];
    knows_device_ = nb::cast<bool>(library[1]);
  }
}

Host::Host(const TorchHost& torch, nb::handle like, Device device)
    : like_(like), device_(device), properties_(preferred_properties(device)) {
  use(torch);
}

void Host::use(const TorchHost& torch) {
  torch_ = &torch;
  if (device_.is_cuda()) {
    stream_ = torch.stream(device_);
  } else {
    properties_.threads = torch.threads();
  }
}

Host::Output Host::allocate(const Shape& shape, DType dtype) const {
  static const auto& names = *[] {
    auto* all = new std::vector<nb::str>;
    for (int code = 0; code < kDTypes; ++code) all->emplace_back(name_of(static_cast<DType>(code)));
    return all;
  }();
  nb::object array = torch_ ? torch_->empty(like_, device_, shape, dtype)
                            : empty_(like_, to_tuple(shape), names[std::to_underlying(dtype)]);
  const Tensor tensor = Viewer()("the result", array);
  void* data = const_cast<void*>(tensor.data);
  if (!tensor.device.is_cuda() && !rehearses_)
    prefer_huge_pages(data, shape.count() * size_of(dtype));
  return {std::move(array), data};
}

nb::tuple to_tuple(const Shape& shape) {
  auto tuple = nb::steal<nb::tuple>(PyTuple_New(shape.rank));
  for (int axis = 0; axis < shape.rank; ++axis) {
    PyTuple_SetItem(tuple.ptr(), axis, PyLong_FromLongLong(shape.size[axis]));
  }
  return tuple;
}

DType dtype_named(std::string_view name) {
  for (int code = 0; code < kDTypes; ++code) {
    if (name == name_of(static_cast<DType>(code))) return static_cast<DType>(code);
  }
  fail<TypeError>("there is no type '", name, "'");
}

void bind_arrays(nb::module_& module) {
  using Contiguous = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;
  nb::class_<DeviceArray>(module, "DeviceArray")
      .def("__init__",
           [](DeviceArray* self, const nb::tuple& sizes, std::string_view dtype, int index) {
             new (self) DeviceArray(to_shape(sizes), dtype_named(dtype), {index});
           })
      .def_prop_ro("shape", [](const DeviceArray& self) { return to_tuple(self.tensor().shape); })
      .def_prop_ro("dtype", [](const DeviceArray& self) { return name_of(self.tensor().dtype); })
      .def_prop_ro("index", [](const DeviceArray& self) { return self.tensor().device.cuda_index; })
      .def("broadcast_to",
           [](DeviceArray& self, const nb::tuple& sizes) { self.broadcast_to(to_shape(sizes)); })
      .def("upload", [](DeviceArray& self,
                        const Contiguous& from) { copy(self, self.tensor().data, from.data()); })
      .def("download", [](const DeviceArray& self, const Contiguous& to) {
        copy(self, to.data(), self.tensor().data);
      });
  nb::class_<Placeholder>(module, "Placeholder")
      .def("__init__", [](Placeholder* self, const nb::tuple& sizes, const nb::tuple& seen_as,
                          std::string_view dtype, int index, int place) {
        alignas(256) static const char kNeverRead = 0;
        const Tensor dense =
            Tensor::contiguous(&kNeverRead, dtype_named(dtype), to_shape(sizes), {index});
        new (self) Placeholder{broadcast(dense, to_shape(seen_as)), place};
      });
}

}  // namespace scifuse::python
