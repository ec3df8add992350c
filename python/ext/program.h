// A user's traced model, whose code the Python side compiles when it is first needed.
#pragma once

#include <map>
#include <mutex>

#include "arrays.h"

namespace scifuse::python {

class Program final : public smc::ModelCode {
 public:
  // `compiler` has on_cpu(isa, width), which gives an address, and on_cuda(compute capability,
  // kernel, width, spread), which gives a binary.
  Program(nb::object compiler, smc::CustomModelArgs model, std::vector<std::string> names,
          std::vector<int> ranks);

  // `values` holds this program, and then an array or a float for each parameter.
  smc::CustomModelArgs bind(Viewer& view, const nb::tuple& values);

  const void* on_cpu(Isa isa, int width) override;
  const void* on_cuda(int compute_capability, smc::KernelKind kind, int width, int spread) override;

 private:
  using Variant = std::array<int, 4>;
  template <class Compile>
  const void* remembered(const Variant& variant, Compile compile);

  nb::object compiler_;
  smc::CustomModelArgs model_;
  std::vector<std::string> names_;
  std::vector<int> ranks_;
  std::mutex mutex_;
  std::map<Variant, const void*> code_;
};

void bind_program(nb::module_& module);

}  // namespace scifuse::python
