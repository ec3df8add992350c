# Every dependency comes from a package that pip installs as a build requirement.

function(scifuse_package_path result package)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE path OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${path}" PARENT_SCOPE)
endfunction()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)
find_package(Threads REQUIRED)

scifuse_package_path(nanobind_ROOT nanobind)
find_package(nanobind CONFIG REQUIRED)

scifuse_package_path(XSIMD_INCLUDE pythran)
file(GLOB XSIMD_LICENSE "${XSIMD_INCLUDE}-*.dist-info/licenses/LICENSE")

scifuse_package_path(OPENBLAS_ROOT scipy_openblas32)
file(GLOB OPENBLAS_FILES "${OPENBLAS_ROOT}/lib/*.so*")
file(GLOB OPENBLAS_LICENSE "${OPENBLAS_ROOT}-*.dist-info/licenses/LICENSE.txt")
add_library(openblas SHARED IMPORTED)
set_target_properties(openblas PROPERTIES
  IMPORTED_LOCATION "${OPENBLAS_ROOT}/lib/libscipy_openblas.so"
  INTERFACE_INCLUDE_DIRECTORIES "${OPENBLAS_ROOT}/include")

if(SCIFUSE_CUDA)
  find_package(CUDAToolkit REQUIRED)
  scifuse_package_path(CUTLASS_ROOT cutlass_library)
endif()
