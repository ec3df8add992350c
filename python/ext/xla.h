// The same calls, made by XLA. JAX rehearses a call with placeholders, and stores its arguments in
// the compiled program. A handler reads them back, and so runs without Python and keeps no state.
#pragma once

#include <tuple>

#include "arrays.h"

struct XLA_FFI_CallFrame;
struct XLA_FFI_Error;

namespace scifuse::python {

class Program;

namespace xla {

struct Frame;

// A stored argument: None, a number, a string, an array, a Program, or a tuple of these.
class Value {
 public:
  Value(Frame& frame, const int64_t* words) : frame_(&frame), words_(words) {}

  Frame& frame() const { return *frame_; }
  bool is_none() const;
  bool is_real() const;
  int64_t integer() const;
  double real() const;
  std::string_view text() const;
  Tensor tensor() const;
  Program* program() const;  // null if it is not one
  Value operator[](std::size_t index) const;

 private:
  Frame* frame_;
  const int64_t* words_;
};

template <class T>
T as(const Value& value) {
  if constexpr (std::is_same_v<T, Value>) {
    return value;
  } else if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(value.integer());
  } else if constexpr (std::is_floating_point_v<T>) {
    return value.real();
  } else if constexpr (std::is_same_v<T, std::string_view>) {
    return value.text();
  } else if constexpr (requires(T maybe) { maybe.has_value(); }) {
    return value.is_none() ? T{} : T{as<typename T::value_type>(value)};
  } else {
    return [&]<std::size_t... k>(std::index_sequence<k...>) {
      return T{as<std::tuple_element_t<k, T>>(value[k])...};
    }(std::make_index_sequence<std::tuple_size_v<T>>());
  }
}

struct Viewer {
  Tensor operator()(const char* /*name*/, const Value& array) const { return array.tensor(); }
  std::optional<Tensor> optional(const char* /*name*/, const Value& array) const {
    return array.is_none() ? std::nullopt : std::optional(array.tensor());
  }
};

// Hands out the results that XLA has allocated, in the rehearsal's order.
class Host {
 public:
  Host(const Value& host, const Value& like, Device device);

  const DeviceProperties& properties() const { return properties_; }
  std::optional<smc::Path> smc_path() const { return smc_path_; }

  using Output = python::Output<std::monostate>;
  Output allocate(const Shape& shape, DType dtype) const;

  template <class Run>
  void run(std::size_t workspace_bytes, Run run) const {
    run(resources(workspace_bytes));
  }

 private:
  Resources resources(std::size_t workspace_bytes) const;

  Frame& frame_;
  DeviceProperties properties_;
  std::optional<smc::Path> smc_path_;
};

// `call` is given the host, and a tuple of the other arguments.
XLA_FFI_Error* serve(XLA_FFI_CallFrame* frame, void (*call)(const Value&, const Value&));

template <class Result, class... Arguments>
void apply(Result (*function)(const Value&, Arguments...), const Value& host, const Value& stored) {
  std::apply([&](const auto&... each) { function(host, each...); },
             as<std::tuple<std::remove_cvref_t<Arguments>...>>(stored));
}

template <auto Function>
XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  return serve(frame,
               [](const Value& host, const Value& stored) { apply(Function, host, stored); });
}

}  // namespace xla

// What a call's template needs of its caller; as Python in arrays.h.
struct Xla {
  using Value = xla::Value;
  using Tuple = xla::Value;
  using Viewer = xla::Viewer;
  using Host = xla::Host;
  struct List {
    void append(std::monostate /*array*/) const {}
  };

  static Value item(const Tuple& tuple, int index) { return tuple[index]; }
  static bool is_real(const Value& value) { return value.is_real(); }
  template <class T>
  static T as(const Value& value) {
    return xla::as<T>(value);
  }
  static std::monostate same(const Value& /*array*/) { return {}; }
  static void tuple(auto... /*arrays*/) {}
};

// Lists Function's handler in the module's XLA_HANDLERS.
template <auto Function>
void bind_handler(nb::module_& module, const char* name) {
  const void* const handler = reinterpret_cast<void*>(&xla::handler<Function>);
  module.attr("XLA_HANDLERS")[name] = nb::capsule(handler);
}

void bind_xla(nb::module_& module);

}  // namespace scifuse::python
