// A stored value is a run of 64-bit words: its kind, and then
//   integer, real, program   the value, its bits, or the program's identity
//   text                     the length, and the characters
//   array                    its place among the call's buffers, its rank, and its shape
//   tuple                    the length, and how far each item lies from the tuple's first word
#include "xla.h"

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <xla/ffi/api/c_api.h>

#include <bit>
#include <cstring>

#include "program.h"
#include "runtime/checks.h"

namespace scifuse::python {
namespace xla {

struct Frame {
  const XLA_FFI_CallFrame& call;
  Device device;
  void* stream = nullptr;
  int64_t results_taken = 0;
};

namespace {

enum Kind : uint8_t { kNone, kInteger, kReal, kText, kArray, kProgram, kTuple };

void store(nb::handle value, std::vector<int64_t>& words) {
  const auto first = static_cast<int64_t>(words.size());
  const auto add = [&](std::initializer_list<int64_t> more) { words.insert(words.end(), more); };
  if (value.is_none()) {
    add({kNone});
  } else if (nb::isinstance<nb::tuple>(value)) {
    const auto length = static_cast<int64_t>(nb::len(value));
    add({kTuple, length});
    words.resize(words.size() + length);
    for (int64_t k = 0; k < length; ++k) {
      words[first + 2 + k] = static_cast<int64_t>(words.size()) - first;
      store(value[k], words);
    }
  } else if (nb::isinstance<nb::str>(value)) {
    const auto text = nb::cast<std::string_view>(value);
    add({kText, static_cast<int64_t>(text.size())});
    words.resize(words.size() + text.size() / sizeof(int64_t) + 1);
    std::memcpy(&words[first + 2], text.data(), text.size());
  } else if (nb::isinstance<Placeholder>(value)) {
    const auto& [tensor, place] = nb::cast<const Placeholder&>(value);
    add({kArray, place, tensor.shape.rank});
    words.insert(words.end(), &tensor.shape.size[0], &tensor.shape.size[0] + tensor.shape.rank);
  } else if (nb::isinstance<Program>(value)) {
    add({kProgram, Program::enrol(value)});
  } else if (PyLong_Check(value.ptr())) {
    add({kInteger, PyLong_AsLongLong(value.ptr())});
  } else {
    add({kReal, std::bit_cast<int64_t>(nb::cast<double>(value))});
  }
}

DType dtype_of(XLA_FFI_DataType type) {
  switch (type) {
    case XLA_FFI_DataType_F16:
      return DType::float16;
    case XLA_FFI_DataType_BF16:
      return DType::bfloat16;
    case XLA_FFI_DataType_F32:
      return DType::float32;
    case XLA_FFI_DataType_F64:
      return DType::float64;
    case XLA_FFI_DataType_PRED:
    case XLA_FFI_DataType_U8:
      return DType::uint8;
    case XLA_FFI_DataType_S8:
      return DType::int8;
    case XLA_FFI_DataType_S16:
      return DType::int16;
    case XLA_FFI_DataType_S32:
      return DType::int32;
    case XLA_FFI_DataType_S64:
      return DType::int64;
    default:
      fail<TypeError>("XLA's type ", static_cast<int>(type), " is not supported");
  }
}

Tensor tensor_of(const void* untyped, Device device) {
  const auto& buffer = *static_cast<const XLA_FFI_Buffer*>(untyped);
  Shape shape;
  for (int64_t axis = 0; axis < buffer.rank; ++axis) shape = shape.followed_by({buffer.dims[axis]});
  return Tensor::contiguous(buffer.data, dtype_of(buffer.dtype), shape, device);
}

// XLA refuses a handler that is newer than itself. All that is used here is as old as the oldest
// JAX that we support, so whichever headers built it, it may claim the running version.
void describe(const XLA_FFI_Api& api, XLA_FFI_Metadata& metadata) {
  metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                          std::min(XLA_FFI_API_MINOR, api.api_version.minor_version)};
  metadata.traits = 0;
  metadata.state_type_id = XLA_FFI_UNKNOWN_TYPE_ID;
}

XLA_FFI_Error* find_gpu(Frame& frame) {
  const XLA_FFI_Api& api = *frame.call.api;
  XLA_FFI_DeviceOrdinal_Get_Args device{XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, nullptr,
                                        frame.call.ctx};
  if (XLA_FFI_Error* error = api.XLA_FFI_DeviceOrdinal_Get(&device)) return error;
  XLA_FFI_Stream_Get_Args stream{XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame.call.ctx};
  if (XLA_FFI_Error* error = api.XLA_FFI_Stream_Get(&stream)) return error;
  frame.device = {device.device_ordinal};
  frame.stream = stream.stream;
  return nullptr;
}

XLA_FFI_Error* error_of(const XLA_FFI_Api& api, const char* message, XLA_FFI_Error_Code code) {
  XLA_FFI_Error_Create_Args error{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message, code};
  return api.XLA_FFI_Error_Create(&error);
}

}  // namespace

bool Value::is_none() const { return words_[0] == kNone; }
bool Value::is_real() const { return words_[0] == kReal; }
int64_t Value::integer() const { return words_[1]; }
double Value::real() const {
  return is_real() ? std::bit_cast<double>(words_[1]) : static_cast<double>(words_[1]);
}
std::string_view Value::text() const {
  return {reinterpret_cast<const char*>(words_ + 2), static_cast<std::size_t>(words_[1])};
}
Program* Value::program() const {
  return words_[0] == kProgram ? &Program::enrolled(words_[1]) : nullptr;
}
Value Value::operator[](std::size_t index) const { return {*frame_, words_ + words_[2 + index]}; }

Tensor Value::tensor() const {
  const XLA_FFI_CallFrame& call = frame_->call;
  const int64_t place = words_[1];
  Shape shape;
  shape.rank = static_cast<int>(words_[2]);
  std::copy_n(words_ + 3, shape.rank, shape.size.begin());
  const void* buffer = place < 0 ? call.rets.rets[call.rets.size + place] : call.args.args[place];
  return broadcast(tensor_of(buffer, frame_->device), shape);
}

// `host` holds whether this is a GPU, and the filter's preferred path.
Host::Host(const Value& host, const Value& /*like*/, Device device)
    : frame_(host.frame()), properties_(preferred_properties(device)) {
  if (!host[1].is_none()) smc_path_ = static_cast<smc::Path>(host[1].integer());
}

Host::Output Host::allocate(const Shape& shape, DType dtype) const {
  const Tensor result = tensor_of(frame_.call.rets.rets[frame_.results_taken++], frame_.device);
  if (result.shape.count() * size_of(result.dtype) < shape.count() * size_of(dtype)) {
    fail<ValueError>(
        "this call was compiled for another kind of device or number of threads, and "
        "has too little memory here; compile it again");
  }
  return {{}, const_cast<void*>(result.data)};
}

Resources Host::resources(std::size_t workspace_bytes) const {
  return {allocate({static_cast<int64_t>(workspace_bytes)}, DType::uint8).data, frame_.stream};
}

XLA_FFI_Error* serve(XLA_FFI_CallFrame* given, void (*call)(const Value&, const Value&)) {
  const XLA_FFI_Api& api = *given->api;
  if (auto* extension = given->extension_start;
      extension && extension->type == XLA_FFI_Extension_Metadata) {
    describe(api, *reinterpret_cast<XLA_FFI_Metadata_Extension*>(extension)->metadata);
    return nullptr;
  }
  Frame frame{*given};
  const auto* words = static_cast<const XLA_FFI_Array*>(given->attrs.attrs[0])->data;
  const Value stored(frame, static_cast<const int64_t*>(words));
  if (as<bool>(stored[0][0])) {
    if (XLA_FFI_Error* error = find_gpu(frame)) return error;
  }
  try {
    call(stored[0], stored[1]);
    return nullptr;
  } catch (const std::invalid_argument& error) {
    return error_of(api, error.what(), XLA_FFI_Error_Code_INVALID_ARGUMENT);
  } catch (const std::exception& error) {
    return error_of(api, error.what(), XLA_FFI_Error_Code_INTERNAL);
  }
}

}  // namespace xla

void bind_xla(nb::module_& module) {
  module.attr("XLA_HANDLERS") = nb::dict();
  module.def("store_for_xla", [](const nb::tuple& arguments, bool on_gpu) {
    const auto path = preferences().smc;
    const nb::object host =
        nb::make_tuple(on_gpu, path ? nb::cast(static_cast<int>(*path)) : nb::none());
    std::vector<int64_t> words;
    xla::store(nb::make_tuple(host, arguments), words);
    return words;
  });
}

}  // namespace scifuse::python
