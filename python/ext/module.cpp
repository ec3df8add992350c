#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "program.h"
#include "torch_stream.h"
#include "xla.h"

NB_MODULE(_core, module) {
  namespace nb = nanobind;
  using namespace scifuse;

  // Compiled models are kept for good, and nanobind would report them at exit.
  nb::set_leak_warnings(false);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const TypeError& error) {
      PyErr_SetString(PyExc_TypeError, error.what());
    }
  });

  nb::enum_<Isa>(module, "Isa")
      .value("baseline", Isa::baseline)
      .value("avx2", Isa::avx2)
      .value("avx512", Isa::avx512);
  nb::enum_<smc::Path>(module, "SmcPath")
      .value("resident", smc::Path::resident)
      .value("tiled", smc::Path::tiled);
  nb::enum_<opm::Path>(module, "OpmPath")
      .value("shallow", opm::Path::shallow)
      .value("fused", opm::Path::fused)
      .value("general", opm::Path::general);
  nb::class_<python::Preferences>(module, "Preferences")
      .def_rw("isa", &python::Preferences::isa, nb::for_setter(nb::arg().none()))
      .def_rw("smc", &python::Preferences::smc, nb::for_setter(nb::arg().none()))
      .def_rw("opm", &python::Preferences::opm, nb::for_setter(nb::arg().none()));
  module.def("preferences", &python::preferences, nb::rv_policy::reference);

  nb::class_<DeviceProperties>(module, "DeviceProperties")
      .def_ro("isa", &DeviceProperties::isa)
      .def_ro("threads", &DeviceProperties::threads)
      .def_ro("compute_capability", &DeviceProperties::compute_capability)
      .def_ro("multiprocessors", &DeviceProperties::multiprocessors);
  module.def("properties_of", [](int index) { return properties_of({index}); });
  module.def("cuda_device_name", [](int index) { return cuda_device_name({index}); });
  module.def("built_with_cuda", &built_with_cuda);
  module.def("cuda_device_count", &cuda_device_count);
  module.def("cpu_blas_name", &cpu_blas_name);

  python::bind_arrays(module);
  python::bind_xla(module);
  python::bind_opm(module);
  python::bind_program(module);
  python::bind_smc(module);
  python::bind_torch_host(module);
  python::bind_torch_step(module);
  python::bind_torch_stream(module);
}
