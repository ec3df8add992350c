#include "program.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "gil.h"
#include "runtime/checks.h"
#include "runtime/cuda.h"
#include "runtime/nvrtc.h"

namespace scifuse::python {
namespace {

struct Roll {
  std::mutex mutex;
  std::map<int64_t, Program*> programs;
};

Roll& roll() {
  static auto& all = *new Roll;  // XLA's threads may outlive main()
  return all;
}

}  // namespace

Program::Program(nb::object compiler, smc::CustomModelArgs model, std::vector<std::string> names,
                 std::vector<int> ranks)
    : compiler_(std::move(compiler)),
      model_(std::move(model)),
      names_(std::move(names)),
      ranks_(std::move(ranks)) {
  model_.code = this;
  model_.counted = true;
}

int64_t Program::enrol(nb::handle program) {
  auto& self = nb::cast<Program&>(program);
  auto code = nb::cast<std::string>(self.compiler_.attr("source"));
  for (std::size_t k = 0; k < self.names_.size(); ++k)
    code += self.names_[k] + std::to_string(self.ranks_[k]);
  const auto identity = static_cast<int64_t>(std::hash<std::string>()(code));
  const std::scoped_lock lock(roll().mutex);
  if (roll().programs.emplace(identity, &self).second) program.inc_ref();
  return identity;
}

Program& Program::enrolled(int64_t identity) {
  const std::scoped_lock lock(roll().mutex);
  if (const auto found = roll().programs.find(identity); found != roll().programs.end())
    return *found->second;
  fail<ValueError>("this call was compiled in another process; trace its model in this one first");
}

// The lock is never held with the GIL's, so two threads may both compile. Either result serves.
template <class Compile>
const void* Program::remembered(const Variant& variant, Compile compile) {
  {
    const std::scoped_lock lock(mutex_);
    if (const auto found = code_.find(variant); found != code_.end()) return found->second;
  }
  const void* code = nullptr;
  {
    const WithGil held;
    code = compile();
  }
  const std::scoped_lock lock(mutex_);
  return code_.emplace(variant, code).first->second;
}

const void* Program::on_cpu(Isa isa, int width) {
  return remembered({0, std::to_underlying(isa), width, 0},
                    [&] { return PyLong_AsVoidPtr(compiler_.attr("on_cpu")(isa, width).ptr()); });
}

const void* Program::on_cuda(int compute_capability, smc::KernelKind kind, int width, int spread) {
  return remembered({compute_capability, std::to_underlying(kind), width, spread}, [&] {
    const auto binary =
        nb::cast<nb::bytes>(compiler_.attr("on_cuda")(compute_capability, kind, width, spread));
    const void* kernel = nullptr;
    if constexpr (kWithCuda) kernel = cuda::load_kernel({binary.c_str(), binary.size()});
    return kernel;
  });
}

void bind_program(nb::module_& module) {
  using smc::KernelKind;
  nb::enum_<KernelKind>(module, "KernelKind")
      .value("step", KernelKind::step)
      .value("step_packed", KernelKind::step_packed)
      .value("step_prepare", KernelKind::step_prepare)
      .value("step_spans", KernelKind::step_spans)
      .value("series_resident", KernelKind::series_resident)
      .value("series_compact", KernelKind::series_compact)
      .value("series_packed", KernelKind::series_packed)
      .value("series_tiled", KernelKind::series_tiled);
  nb::class_<Program>(module, "Program")
      .def("__init__",
           [](Program* self, nb::object compiler, std::string_view real, int state_size,
              int scratch_size, double operations, bool heavy, std::vector<std::string> names,
              std::vector<int> ranks) {
             new (self)
                 Program(std::move(compiler),
                         {nullptr, dtype_named(real), state_size, scratch_size, operations, heavy},
                         std::move(names), std::move(ranks));
           })
      .def_prop_ro("ranks", &Program::ranks);
  module.attr("MAX_COMPONENTS") = smc::kMaxComponents;
  module.attr("MAX_ENTRIES") = smc::kMaxEntries;
  if constexpr (kWithCuda) {
    module.def("nvrtc_version", &cuda::nvrtc_version);
    module.def("compile_kernel", [](const std::string& source, const std::string& kernel,
                                    const std::vector<std::string>& options) {
      std::string binary;
      {
        const WithoutGil released;
        binary = cuda::compile_kernel(source, kernel, options);
      }
      return nb::bytes(binary.data(), binary.size());
    });
  }
}

}  // namespace scifuse::python
