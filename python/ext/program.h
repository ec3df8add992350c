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
  template <class Caller>
  smc::CustomModelArgs bind(typename Caller::Viewer& view, const typename Caller::Tuple& values) {
    smc::CustomModelArgs model = model_;
    model.parameters.reserve(names_.size());
    for (std::size_t k = 0; k < names_.size(); ++k) {
      smc::Parameter& parameter =
          model.parameters.emplace_back(smc::Parameter{names_[k].c_str(), ranks_.at(k)});
      const auto value = Caller::item(values, k + 1);
      if (Caller::is_real(value)) {
        parameter.number = Caller::template as<double>(value);
      } else {
        parameter.array = view(parameter.name, value);
      }
    }
    return model;
  }
  const std::vector<int>& ranks() const { return ranks_; }

  // XLA knows a program by a hash of its code, which is the same in every process, so that XLA's
  // own cache on disk stays valid. An enrolled program is kept for good.
  static int64_t enrol(nb::handle program);
  static Program& enrolled(int64_t identity);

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
